//! The Serving view: a model's heatmap, its requests, and a prompt to try it with.

mod heatmap;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::diagnosis::{ClusterState, ServedModel};
use zwerm_core::serving::Request;

use super::widgets::{Table, Text, fit, input, lines, panel, prose, wrap_toned};
use crate::show;
use crate::ui::model::Model;
use crate::ui::talk::State;
use crate::ui::theme::{Theme, Tone};

const HOW_TO: &str = "No model is served. Start one with: zwerm serve start MODEL";
/// The heatmap's lines that are not servers', with its frame.
const HEATMAP_EXTRA: usize = 7;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let theme = model.theme;
    let Some(served) = model.served.as_ref().map(|name| cluster_state.model(name)) else {
        let inside = panel(frame, area, theme, "Serving");
        return prose(frame, inside, theme, &[(HOW_TO.to_owned(), Tone::Faint)]);
    };
    let height = usize::from(area.height);
    let map =
        (served.servers.len() + HEATMAP_EXTRA).min(height.saturating_sub(7).max(HEATMAP_EXTRA + 1));
    let requests = (served.requests.len().max(1) + 3).min((height.saturating_sub(map) / 2).max(4));
    let heights = [map, requests].map(|height| Constraint::Length(height as u16));
    let [top, middle, bottom] =
        Layout::vertical([heights[0], heights[1], Constraint::Fill(1)]).areas(area);
    let inside = panel(
        frame,
        top,
        theme,
        &title(cluster_state, &served, area, theme),
    );
    heatmap::draw(frame, inside, theme, &served, model.server.as_ref());

    let rate = format!("Requests: {} tokens/s now", show::figure(served.rate));
    let inside = panel(frame, middle, theme, &rate);
    let table = Table {
        columns: [
            ("REQUEST", 8),
            ("TOKENS", 6),
            ("TOK/S", 5),
            ("ROUTE, AND TIME BY HOP", 0),
        ],
        items: &served.requests,
        selected: None,
    };
    table.draw(frame, inside, theme, |request| row(request));
    let inside = panel(frame, bottom, theme, "Prompt");
    talk(frame, inside, model);
}

fn title(cluster_state: &ClusterState, served: &ServedModel, area: Rect, theme: Theme) -> String {
    let models = cluster_state.models();
    let others = match models.iter().position(|other| other.name == served.name) {
        Some(index) if models.len() > 1 => format!(" (model {} of {})", index + 1, models.len()),
        _ => String::new(),
    };
    let room = usize::from(area.width).saturating_sub(others.len() + 6);
    fit(served.name.as_str(), room, theme) + &others
}

fn row(request: &Request) -> [Text; 4] {
    let tone = match request.ending.as_deref() {
        None if request.wait.is_some() => Tone::Warning,
        None => Tone::Busy,
        Some("done") => Tone::Faint,
        Some(_) => Tone::Warning,
    };
    let rate = show::or_dash(request.rate.map(show::figure));
    [
        request.id.to_string(),
        show::request_tokens(request),
        rate,
        show::request_route(request),
    ]
    .map(|text| (text, tone))
}

/// The answer's last lines, under the prompt.
fn talk(frame: &mut Frame, area: Rect, model: &Model) {
    let (talk, theme, width) = (&model.talk, model.theme, usize::from(area.width));
    let mut texts = vec![match (talk.is_typing, &talk.state) {
        (false, None) => ("Press g to type a prompt.".to_owned(), Tone::Faint),
        _ => (">".to_owned(), Tone::Busy),
    }];
    let paragraphs = talk
        .answer
        .lines()
        .map(|line| (line.to_owned(), Tone::Plain));
    let remark = match &talk.state {
        Some(State::Running(Some(wait))) => Some((format!("waiting for {wait}"), Tone::Warning)),
        Some(State::Failed(cause)) => Some((format!("error: {cause}"), Tone::Bad)),
        Some(State::CutOff) => Some(("(cut off at the token limit)".to_owned(), Tone::Warning)),
        Some(State::Done) if talk.answer.trim().is_empty() => {
            Some(("(an empty answer)".to_owned(), Tone::Faint))
        }
        _ => None,
    };
    let all = wrap_toned(paragraphs.chain(remark), width, "");
    // With one line only, it is the answer's once there is one.
    texts.truncate(usize::from(
        area.height > 1 || talk.is_typing || all.is_empty(),
    ));
    let has_prompt = !texts.is_empty() && (talk.is_typing || talk.state.is_some());
    let skipped = (all.len() + texts.len()).saturating_sub(area.height.into());
    texts.extend(all.into_iter().skip(skipped));
    lines(frame, area, theme, &texts);
    if let Some(row) = area.rows().next().filter(|_| has_prompt) {
        let [_, typed] =
            Layout::horizontal([Constraint::Length(2), Constraint::Fill(1)]).areas(row);
        input(frame, typed, theme, &talk.input, talk.is_typing);
    }
}
