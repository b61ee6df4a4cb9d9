//! The views: each draws a part of the model, and changes nothing.

mod attention;
mod chrome;
mod form;
mod graph;
mod heat;
mod jobs;
mod log;
mod nodes;
mod overlay;
mod overview;
mod serving;
mod steps;
mod stores;
mod training;
mod widgets;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};

pub use self::attention::findings;
pub use self::jobs::shares;
pub use self::log::log_length;
pub use self::nodes::nodes;
pub use self::overview::runs;
pub use self::steps::members;
pub use self::stores::stores;
pub use self::widgets::fit;
use super::model::{Model, Tab};
use super::theme::Tone;
use crate::show;

/// Those that a view can be sorted by.
pub fn columns(tab: Tab) -> Vec<&'static str> {
    let headings = |columns: &[(&'static str, usize)]| columns.iter().map(|c| c.0).collect();
    match tab {
        Tab::Overview => headings(&overview::COLUMNS),
        Tab::Steps => headings(&steps::COLUMNS),
        Tab::Jobs => headings(&jobs::COLUMNS),
        Tab::Nodes => show::NODE_COLUMNS.into(),
        Tab::Stores => show::STORE_COLUMNS.into(),
        _ => Vec::new(),
    }
}

pub fn draw(frame: &mut Frame, model: &Model) {
    let line = Constraint::Length(1);
    let [header, tabs, body, footer] =
        Layout::vertical([line, line, Constraint::Fill(1), line]).areas(frame.area());
    chrome::header(frame, header, model);
    chrome::tabs(frame, tabs, model);
    match (&model.cluster_state, model.tab) {
        (_, Tab::Log) => log::draw(frame, body, model),
        (Some(cluster_state), Tab::Overview) => overview::draw(frame, body, model, cluster_state),
        (Some(_), Tab::Steps) => steps::draw(frame, body, model),
        (Some(cluster_state), Tab::Nodes) => nodes::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Training) => training::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Graph) => graph::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Serving) => serving::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Jobs) => jobs::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Stores) => stores::draw(frame, body, model, cluster_state),
        (Some(cluster_state), Tab::Heat) => heat::draw(frame, body, model, cluster_state),
        (None, _) => {
            let inside = widgets::panel(frame, body, model.theme, "Connecting");
            let text = model.lost.as_deref().unwrap_or("Looking for an agent.");
            widgets::prose(
                frame,
                inside,
                model.theme,
                &[(text.to_owned(), Tone::Plain)],
            );
        }
    }
    chrome::arrangement(frame, body, model);
    if model.desk.form.is_open {
        form::draw(frame, body, model);
    }
    if let Some(overlay) = &model.overlay {
        overlay::draw(frame, body, model, overlay);
    }
    chrome::footer(frame, footer, model);
}
