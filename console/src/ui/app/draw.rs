//! Lays out the screen, and draws what surrounds every view: the header, the tabs and the bottom
//! line.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Clear;
use tui_input::Input;
use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::ClusterState;

use super::App;
use crate::theme::{Theme, Tone, fit};
use crate::ui::playback::{self, Playback};
use crate::ui::shared::Shared;
use crate::ui::tabs::{Tab, Tabs};
use crate::ui::view::KeyHint;
use crate::ui::widgets::{Text, lines, plain, severity_mark, text_field};

/// The hints that follow a view's own hints on the bottom line, however narrow the screen is.
const GLOBAL_KEY_HINTS: &[KeyHint] = &[(":", "command"), ("?", "help"), ("q", "quit")];

impl App {
    /// Draws the whole screen: the header, the tabs, the shown view, any overlay, and the bottom
    /// line.
    pub fn draw(&mut self, frame: &mut Frame) {
        let one_line = Constraint::Length(1);
        let [header, tabs, body, footer] =
            Layout::vertical([one_line, one_line, Constraint::Fill(1), one_line])
                .areas(frame.area());
        let shared = &self.shared;
        // The home view lists the findings itself.
        draw_header(frame, header, shared, !self.tabs.is_home_shown());
        draw_tabs(frame, tabs, &self.tabs);
        let tab = self.tabs.shown_mut();
        let (view, context) = tab.split(shared);
        match &shared.cluster_state {
            Some(cluster_state) => view.draw(frame, body, &context, cluster_state),
            None => view.draw_unconnected(frame, body, &context),
        }
        draw_filter_label(frame, body, shared.theme, tab);
        tab.view.draw_popup(frame, body, &tab.context(shared));
        if let Some(overlay) = &mut self.overlay {
            overlay.draw(frame, body, shared);
        }
        self.draw_footer(frame, footer);
    }

    /// Draws the bottom line: what is being typed, or else a notice, or why the agent is lost, or
    /// the keys.
    fn draw_footer(&self, frame: &mut Frame, area: Rect) {
        let theme = self.shared.theme;
        if let Some(input) = &self.prompt.input {
            draw_choices(frame, area, theme, &self.prompt.choices);
            draw_input(frame, area, theme, ':', input);
        } else if self.is_typing_filter {
            draw_input(frame, area, theme, '/', &self.tabs.shown().filter.words);
        } else if let Some(notice) = &self.notice {
            let text = format!(" {}", notice.text);
            lines(frame, area, theme, &[(text, notice.tone)]);
        } else if let Some(cause) = &self.shared.lost {
            lines(frame, area, theme, &[(format!(" {cause}"), Tone::Bad)]);
        } else {
            frame.render_widget(self.key_hints(area.width.into()), area);
        }
    }

    /// As many hints for the present keys as fit in `width`.
    fn key_hints(&self, width: usize) -> Line<'static> {
        let tab = self.tabs.shown();
        let of_view = tab.view.key_hints(&tab.context(&self.shared));
        let (optional, always): (_, &[KeyHint]) = match &self.overlay {
            _ if tab.view.is_typing() => (of_view, &[]),
            Some(overlay) => (overlay.key_hints(), &[]),
            None if self.shared.playback.is_some() => (playback::KEY_HINTS, GLOBAL_KEY_HINTS),
            None => (of_view, GLOBAL_KEY_HINTS),
        };
        let hint_width = |(key, label): &KeyHint| key.len() + label.len() + 3;
        let mut used = always.iter().map(hint_width).sum::<usize>().max(4);
        let fitting = optional.iter().take_while(|hint| {
            used += hint_width(hint);
            used <= width
        });
        let key_style = self.shared.theme.style(Tone::Busy).bold();
        let spans = |(key, label): &KeyHint| {
            [
                Span::styled(format!(" {key} "), key_style),
                Span::raw(format!("{label} ")),
            ]
        };
        fitting.chain(always).flat_map(spans).collect()
    }
}

/// Draws the top line: the cluster, the state of the connection, and the clock.
fn draw_header(frame: &mut Frame, area: Rect, shared: &Shared, counts_findings: bool) {
    let theme = shared.theme;
    let mut items = Vec::new();
    let mut right = format!("{} ", shared.clock);
    if let Some(cluster_state) = &shared.cluster_state {
        items.push(plain(fit(&cluster_state.cluster, 16, theme)));
        items.push(connection_state(shared, cluster_state));
        if let Some(playback) = &shared.playback {
            items.push((playback_state(playback), Tone::Busy));
        } else if shared.lost.is_none() {
            items.push(plain(shared.permission));
            let via = fit(cluster_state.via.as_str(), 12, theme);
            right = format!("via {via}   {right}");
        }
        if counts_findings && let Some(worst) = shared.serious_findings().next() {
            let number = count(shared.serious_findings().count(), "finding");
            items.push(severity_mark(worst.severity, &number));
        }
    }
    let mut left = Line::from(Span::raw(" zwerm  ").bold());
    for (text, tone) in items {
        left.push_span(Span::styled(text + "   ", theme.style(tone)));
    }
    let right_width = Constraint::Length(right.len() as u16);
    let [left_area, right_area] =
        Layout::horizontal([Constraint::Fill(1), right_width]).areas(area);
    frame.render_widget(Line::raw(right), right_area);
    frame.render_widget(left, left_area);
}

/// How many nodes are up, or that this console has lost its agent.
fn connection_state(shared: &Shared, cluster_state: &ClusterState) -> Text {
    if shared.lost.is_some() {
        let age = shared.now - shared.updated_at;
        return match shared.playback {
            Some(_) => ("NO AGENT".to_owned(), Tone::Bad),
            None => (format!("NO AGENT: this state is {age} old"), Tone::Bad),
        };
    }
    let up = cluster_state.up().count();
    let total = cluster_state.nodes.len();
    let tone = if up == total { Tone::Good } else { Tone::Bad };
    (format!("{up}/{total} up"), tone)
}

fn playback_state(playback: &Playback) -> String {
    let state = match playback.is_playing() {
        true => format!("x{}", playback.speed),
        false if playback.is_paused => "paused".to_owned(),
        false => "ended".to_owned(),
    };
    let whole_seconds = |time: Duration| Duration::from(time.as_secs_f64().floor());
    let [at, length] = [playback.at, playback.length].map(whole_seconds);
    format!("REPLAY {at} of {length}, {state}")
}

/// Draws the row of tabs in the first form that fits: with margins, without, or with short titles
/// that follow their digits at once.
fn draw_tabs(frame: &mut Frame, area: Rect, tabs: &Tabs) {
    let tab_line = |has_margins: bool, is_short: bool| {
        let mut line = Line::default();
        for (index, Tab { view, .. }) in tabs.all.iter().enumerate() {
            let title = if is_short {
                view.short_title()
            } else {
                view.title()
            };
            // Only the first ten tabs have a digit. The key of Tasks is its initial.
            let mut label = match index {
                0..10 if is_short => format!("{}{title}", (index + 1) % 10),
                0..10 => format!("{} {title}", (index + 1) % 10),
                _ => title.to_owned(),
            };
            if has_margins {
                label = format!(" {label} ");
            } else {
                line.push_span(" ");
            }
            line.push_span(match index == tabs.shown_index() {
                true => Span::raw(label).reversed().bold(),
                false => Span::raw(label),
            });
        }
        line
    };
    let fitting = [tab_line(true, false), tab_line(false, false)]
        .into_iter()
        .find(|line| line.width() <= area.width.into());
    frame.render_widget(fitting.unwrap_or_else(|| tab_line(false, true)), area);
}

/// Says on the view's top edge how its rows are filtered and sorted.
fn draw_filter_label(frame: &mut Frame, body: Rect, theme: Theme, tab: &Tab) {
    let filter = &tab.filter;
    let mut parts = Vec::new();
    if !filter.words.value().is_empty() {
        parts.push(format!("/{}", filter.words.value()));
    }
    if filter.only_faults {
        parts.push("only faults".to_owned());
    }
    if let Some(sort) = filter.sort
        && let Some(column) = tab.view.sort_columns().get(sort.column)
    {
        let direction = if sort.is_descending {
            "falling"
        } else {
            "rising"
        };
        parts.push(format!("by {column}, {direction}"));
    }
    if parts.is_empty() || body.height == 0 {
        return;
    }
    let text = format!(" {} ", parts.join("; "));
    let text = fit(&text, usize::from(body.width) / 2, theme);
    let label = Span::styled(text, theme.style(Tone::Busy)).not_dim();
    let top_edge = Rect {
        height: 1,
        width: body.width.saturating_sub(2),
        ..body
    };
    frame.render_widget(Line::from(label).right_aligned(), top_edge);
}

/// Lists the prompt's completions on the line above it.
fn draw_choices(frame: &mut Frame, prompt: Rect, theme: Theme, choices: &[String]) {
    if choices.is_empty() || prompt.y == 0 {
        return;
    }
    let above = Rect {
        y: prompt.y - 1,
        ..prompt
    };
    let words = choices.iter().take(64).map(|word| format!("  {word}"));
    frame.render_widget(Clear, above);
    lines(frame, above, theme, &[(words.collect(), Tone::Plain)]);
}

fn draw_input(frame: &mut Frame, area: Rect, theme: Theme, sign: char, input: &Input) {
    let [sign_area, field] =
        Layout::horizontal([Constraint::Length(2), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Line::raw(format!(" {sign}")).bold(), sign_area);
    text_field(frame, field, theme, input, true);
}
