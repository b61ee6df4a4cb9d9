//! The Serving view: which server holds which of a model's blocks, its requests, and a prompt to
//! try it with.
//!
//! Start at `ServingView::draw`, which stacks the `block_map`, the requests and the `chat`.

mod block_map;
mod chat;
#[cfg(test)]
mod tests;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::diagnosis::{ClusterState, FindingKind};
use zwerm_core::serving::Request;

use self::chat::Chat;
use crate::commands::serve::Rebalance;
use crate::show;
use crate::theme::{Theme, Tone, fit};
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{
    KeyHint, KeyResult, Outcome, Reply, StreamChange, Subject, View, ViewContext,
};
use crate::ui::widgets::{Column, Table, Text, panel, paragraph};

const HOW_TO_START: &str = "No model is served. Start one with: zwerm serve start MODEL";
/// The block map's height beyond one line for each server, with its frame.
const BLOCK_MAP_OVERHEAD: usize = 7;
const REQUEST_COLUMNS: [Column; 4] = [
    ("REQUEST", 8),
    ("TOKENS", 6),
    ("TOK/S", 5),
    ("ROUTE, AND TIME BY HOP", 0),
];

#[derive(Default)]
pub struct ServingView {
    model: Option<ModelName>,
    server: Option<ServerId>,
    chat: Chat,
}

impl ServingView {
    fn next_model(&mut self, shared: &Shared) {
        let models: Vec<_> = shared
            .cluster_state
            .iter()
            .flat_map(ClusterState::models)
            .collect();
        let next = models
            .iter()
            .find(|other| Some(other.name) > self.model.as_ref());
        self.model = next.or(models.first()).map(|next| next.name.clone());
    }

    fn rebalance(&self, shared: &Shared) -> KeyResult {
        let model = self.model.clone();
        let model = model.ok_or_else(|| actions::cannot("no model is served"))?;
        Ok(Outcome::Send(shared.plan(&Rebalance::new(model))?))
    }
}

impl View for ServingView {
    fn title(&self) -> &'static str {
        "Serving"
    }

    fn short_title(&self) -> &'static str {
        "Serve"
    }

    fn help(&self) -> &'static [&'static str] {
        &["g prompt, c cut it off, n the next model, r rebalance"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        match self.is_typing() {
            true => &[("Enter", "send"), ("Esc", "leave")],
            false => &[
                ("g", "prompt"),
                ("c", "cut off"),
                ("n", "next model"),
                ("r", "rebalance"),
                ("j/k", "select"),
            ],
        }
    }

    fn move_selection(&mut self, by: isize, _: &ViewContext, cluster_state: &ClusterState) {
        let models = cluster_state.models();
        move_selection(&mut self.model, models.iter().map(|model| model.name), 0);
        let servers = models
            .iter()
            .filter(|model| Some(model.name) == self.model.as_ref())
            .flat_map(|model| &model.servers);
        move_selection(&mut self.server, servers.map(|server| &server.id), by);
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        use FindingKind::{
            BlocksMissing, EndpointClosed, RequestWaiting, RequestsFailing, ServerFailed,
        };
        let Subject::Finding(finding) = subject else {
            return false;
        };
        matches!(
            finding.kind,
            ServerFailed | BlocksMissing | RequestsFailing | EndpointClosed | RequestWaiting
        )
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Char('g') | KeyCode::Enter if self.model.is_some() => {
                self.chat.start_typing(context)
            }
            KeyCode::Char('c') => self.chat.cut_off(),
            KeyCode::Char('n') => self.next_model(context),
            KeyCode::Char('r') => return self.rebalance(context),
            _ => return Ok(Outcome::Ignored),
        }
        Ok(Outcome::Handled)
    }

    fn is_typing(&self) -> bool {
        self.chat.is_typing
    }

    fn on_typed_key(&mut self, key: KeyEvent, context: &ViewContext) -> KeyResult {
        self.chat.on_typed_key(key, self.model.as_ref(), context);
        Ok(Outcome::Handled)
    }

    fn poll_stream(&mut self, _is_shown: bool, _: &ViewContext) -> Option<StreamChange> {
        self.chat.stream_change.take()
    }

    fn on_reply(&mut self, reply: Reply, _: &ViewContext) {
        self.chat.on_reply(reply);
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let Some(name) = &self.model else {
            let inside = panel(frame, area, theme, "Serving");
            return paragraph(frame, inside, theme, HOW_TO_START, Tone::Faint);
        };
        let model = cluster_state.model(name);
        let height = usize::from(area.height);
        let max_map_height = height.saturating_sub(7).max(BLOCK_MAP_OVERHEAD + 1);
        let map_height = (model.servers.len() + BLOCK_MAP_OVERHEAD).min(max_map_height);
        let max_requests_height = (height.saturating_sub(map_height) / 2).max(4);
        let requests_height = (model.requests.len().max(1) + 3).min(max_requests_height);
        let [top, middle, bottom] = Layout::vertical([
            Constraint::Length(map_height as u16),
            Constraint::Length(requests_height as u16),
            Constraint::Fill(1),
        ])
        .areas(area);
        let inside = panel(
            frame,
            top,
            theme,
            &title(cluster_state, name, area.width, theme),
        );
        block_map::draw(frame, inside, theme, &model, self.server.as_ref());
        let title = format!("Requests: {} tokens/s now", show::figure(model.rate));
        let inside = panel(frame, middle, theme, &title);
        let table = Table {
            columns: REQUEST_COLUMNS,
            items: &model.requests,
            selected: None,
        };
        table.draw(frame, inside, theme, |request| request_row(request));
        let inside = panel(frame, bottom, theme, "Prompt");
        self.chat.draw(frame, inside, theme);
    }
}

fn title(cluster_state: &ClusterState, name: &ModelName, width: u16, theme: Theme) -> String {
    let models = cluster_state.models();
    let position = match models.iter().position(|model| model.name == name) {
        Some(index) if models.len() > 1 => format!(" (model {} of {})", index + 1, models.len()),
        _ => String::new(),
    };
    let room = usize::from(width).saturating_sub(position.len() + 6);
    fit(name.as_str(), room, theme) + &position
}

fn request_row(request: &Request) -> [Text; 4] {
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
