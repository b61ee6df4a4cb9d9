//! The views: each draws a part of the model, and changes nothing.

mod chrome;
mod form;
mod graph;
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

use super::model::{Model, Tab};
use super::theme::Tone;

pub fn draw(frame: &mut Frame, model: &Model) {
    let line = Constraint::Length(1);
    let [header, tabs, body, footer] =
        Layout::vertical([line, line, Constraint::Fill(1), line]).areas(frame.area());
    chrome::header(frame, header, model);
    chrome::tabs(frame, tabs, model);
    chrome::footer(frame, footer, model);
    match (&model.picture, model.tab) {
        (_, Tab::Log) => log::draw(frame, body, model),
        (Some(picture), Tab::Overview) => overview::draw(frame, body, model, picture),
        (Some(_), Tab::Steps) => steps::draw(frame, body, model),
        (Some(picture), Tab::Nodes) => nodes::draw(frame, body, model, picture),
        (Some(picture), Tab::Training) => training::draw(frame, body, model, picture),
        (Some(picture), Tab::Graph) => graph::draw(frame, body, model, picture),
        (Some(picture), Tab::Serving) => serving::draw(frame, body, model, picture),
        (Some(picture), Tab::Jobs) => jobs::draw(frame, body, model, picture),
        (Some(picture), Tab::Stores) => stores::draw(frame, body, model, picture),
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
    if model.desk.form.is_open {
        form::draw(frame, body, model);
    }
    if let Some(overlay) = &model.overlay {
        overlay::draw(frame, body, model, overlay);
    }
}
