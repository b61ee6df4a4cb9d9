//! The lines round every view: the header, the tabs and the keys.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Clear;
use tui_input::Input;
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::Severity;

use super::widgets::{fit, input, lines};
use crate::heat::Kind;
use crate::ui::model::{Model, Overlay, Tab};
use crate::ui::theme::Tone;

pub fn header(frame: &mut Frame, area: Rect, model: &Model) {
    let theme = model.theme;
    let mut left = vec![Span::raw(" zwerm  ").bold()];
    let mut right = format!("{} ", model.clock);
    let mut add = |text: String, tone| left.push(Span::styled(text + "   ", theme.style(tone)));
    if let Some(cluster_state) = &model.cluster_state {
        add(fit(&cluster_state.cluster, 16, theme), Tone::Plain);
        let (up, total) = (cluster_state.up().count(), cluster_state.nodes.len());
        match (&model.lost, &model.playback) {
            (Some(_), None) => {
                let age = model.now - model.cluster_state_at;
                add(format!("NO AGENT: this picture is {age} old"), Tone::Bad);
            }
            (Some(_), Some(_)) => add("NO AGENT".to_owned(), Tone::Bad),
            (None, _) => add(
                format!("{up}/{total} up"),
                if up == total { Tone::Good } else { Tone::Bad },
            ),
        }
        if let Some(playback) = &model.playback {
            let state = match playback.is_playing() {
                true => format!("x{}", playback.speed),
                false if playback.is_paused => "paused".to_owned(),
                false => "ended".to_owned(),
            };
            let [at, length] = [playback.at, playback.length].map(whole_seconds);
            add(format!("REPLAY {at} of {length}, {state}"), Tone::Busy);
        } else if model.lost.is_none() {
            add(model.reach.to_string(), Tone::Plain);
            right = format!(
                "via {}   {right}",
                fit(cluster_state.via.as_str(), 12, theme)
            );
        }
        // The other views must not let a fault go unseen.
        let serious = model
            .findings
            .iter()
            .filter(|f| f.severity != Severity::Note);
        if let (Some(first), false) = (serious.clone().next(), model.tab == Tab::Overview) {
            let (sign, tone) = super::attention::mark(first.severity);
            add(
                format!("{sign} {}", count(serious.count(), "finding")),
                tone,
            );
        }
    }
    let width = Constraint::Length(right.len() as u16);
    let [for_left, for_right] = Layout::horizontal([Constraint::Fill(1), width]).areas(area);
    frame.render_widget(Line::raw(right), for_right);
    frame.render_widget(Line::from(left), for_left);
}

fn whole_seconds(span: zwerm_core::cluster::Duration) -> zwerm_core::cluster::Duration {
    span.as_secs_f64().floor().into()
}

pub fn tabs(frame: &mut Frame, area: Rect, model: &Model) {
    let line = |margin: &str, is_short: bool| -> Line {
        let label = |(tab, number): (Tab, u8)| {
            let name = match tab {
                Tab::Training if is_short => "Train".to_owned(),
                Tab::Serving if is_short => "Serve".to_owned(),
                _ => format!("{tab:?}"),
            };
            let label = Span::raw(format!("{margin}{} {name}{margin}", number % 10));
            let gap = Span::raw(if margin.is_empty() { " " } else { "" });
            [
                gap,
                if tab == model.tab {
                    label.reversed().bold()
                } else {
                    label
                },
            ]
        };
        Tab::ALL.into_iter().zip(1..).flat_map(label).collect()
    };
    let mut roomy = [line(" ", false), line("", false)].into_iter();
    let fitting = roomy.find(|line| line.width() <= area.width.into());
    frame.render_widget(fitting.unwrap_or_else(|| line("", true)), area);
}

/// On the top edge of the view: what hides or orders its rows.
pub fn arrangement(frame: &mut Frame, body: Rect, model: &Model) {
    let (own, columns) = (model.arrangement(), super::columns(model.tab));
    let order = own.order.and_then(|(column, is_falling)| {
        let way = if is_falling { "falling" } else { "rising" };
        Some(format!("by {}, {way}", columns.get(column)?))
    });
    let filter = Some(own.filter.value()).filter(|text| !text.is_empty());
    let faults = own.only_faults.then(|| "only faults".to_owned());
    let parts = [filter.map(|text| format!("/{text}")), faults, order];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if !parts.is_empty() && body.height > 0 {
        let text = fit(
            &format!(" {} ", parts.join("; ")),
            usize::from(body.width) / 2,
            model.theme,
        );
        let edge = Rect {
            height: 1,
            width: body.width.saturating_sub(2),
            ..body
        };
        let text = Span::styled(text, model.theme.style(Tone::Busy)).not_dim();
        frame.render_widget(Line::from(text).right_aligned(), edge);
    }
}

pub fn footer(frame: &mut Frame, area: Rect, model: &Model) {
    let theme = model.theme;
    let notice = model.notice.as_ref().map(|own| (&own.text, own.tone));
    if let Some(typed) = &model.prompt.input {
        if !model.prompt.choices.is_empty() && area.y > 0 {
            let above = Rect {
                y: area.y - 1,
                ..area
            };
            frame.render_widget(Clear, above);
            let choices = model
                .prompt
                .choices
                .iter()
                .take(64)
                .map(|word| format!("  {word}"));
            lines(frame, above, theme, &[(choices.collect(), Tone::Plain)]);
        }
        typing(frame, area, model, ":", typed);
    } else if model.is_filtering {
        typing(frame, area, model, "/", &model.arrangement().filter);
    } else if let Some((text, tone)) = notice.or(model.lost.as_ref().map(|l| (l, Tone::Bad))) {
        lines(frame, area, theme, &[(format!(" {text}"), tone)]);
    } else {
        frame.render_widget(keys(model, area.width.into()), area);
    }
}

fn typing(frame: &mut Frame, area: Rect, model: &Model, sign: &str, typed: &Input) {
    let [start, rest] =
        Layout::horizontal([Constraint::Length(2), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Line::raw(format!(" {sign}")).bold(), start);
    input(frame, rest, model.theme, typed, true);
}

/// Those that matter most come first, and the last give way on a narrow screen.
fn keys(model: &Model, width: usize) -> Line<'static> {
    let (own, always): (&str, &str) = match (&model.overlay, model.tab) {
        _ if model.talk.is_typing => ("Enter send|Esc leave", ""),
        _ if model.desk.form.is_open => ("Enter start|Tab complete|Up/Down move|Esc leave", ""),
        (Some(Overlay::Confirm { .. }), _) => ("y yes|Esc no", ""),
        (Some(Overlay::Finding(_)), _) => ("Enter go there|x remedy|j/k scroll|Esc back", ""),
        (Some(_), _) => ("j/k scroll|: command|Esc close", ""),
        (None, tab) => (
            match tab {
                _ if model.playback.is_some() => {
                    "Space pause|,/. 5s|</> further|-/+ speed|/ filter"
                }
                Tab::Overview if model.absence.is_some() => {
                    "Enter details|t trigger|K kill a node|c cancel|a all-reduce|x remedy"
                }
                Tab::Overview => {
                    "Enter details|t trigger|c cancel|a all-reduce|x remedy|s shuffle|/ filter"
                }
                Tab::Steps => "t trigger|c cancel|a all-reduce|/ filter|o sort|Enter node",
                Tab::Nodes => "Enter log|d drain|X forget|/ filter|o sort|f faults|p probe",
                Tab::Log => "n next log|l level|/ filter|f faults|j/k scroll",
                Tab::Training => "a average now|c cancel|Enter rounds|j/k select",
                Tab::Graph => "n next run|m matrix|c cancel|a mix now|j/k select",
                Tab::Serving => "g prompt|c cut off|n next model|r rebalance|j/k select",
                Tab::Jobs => "s start|c cancel|m/u mask|n node|Enter list|/ filter|o sort",
                Tab::Stores => "r reset|Enter list|/ filter|o sort|j/k select",
                Tab::Heat if model.lens.kind == Kind::Rounds => {
                    "m map|v part|n next run|hjkl cursor|Enter node|/ filter"
                }
                Tab::Heat => "m map|p probe|hjkl cursor|Enter node|/ filter",
            },
            ": command|? help|q quit",
        ),
    };
    let mut room = width.saturating_sub(always.len() + 4);
    let fitting = own.split('|').take_while(|pair| {
        let left = room.checked_sub(pair.len() + 2);
        left.map(|left| room = left).is_some()
    });
    let pairs = fitting
        .chain(always.split('|'))
        .filter_map(|pair| pair.split_once(' '));
    let style = model.theme.style(Tone::Busy).bold();
    let spans = |(key, deed)| {
        [
            Span::styled(format!(" {key} "), style),
            Span::raw(format!("{deed} ")),
        ]
    };
    pairs.flat_map(spans).collect()
}
