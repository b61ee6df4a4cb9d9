//! The lines round every view: the header, the tabs and the keys.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::widgets::fit;
use crate::ui::model::{Model, Tab};
use crate::ui::theme::Tone;

pub fn header(frame: &mut Frame, area: Rect, model: &Model) {
    let theme = model.theme;
    let mut left = vec![Span::raw(" zwerm  ").bold()];
    let mut right = format!("{} ", model.clock);
    if let Some(picture) = &model.picture {
        let (up, total) = (picture.up().count(), picture.nodes.len());
        let (state, tone) = match model.lost {
            Some(_) => (
                format!(
                    "NO AGENT: this picture is {} old",
                    model.now - model.picture_at
                ),
                Tone::Bad,
            ),
            None => (
                format!("{up}/{total} up"),
                if up == total { Tone::Good } else { Tone::Bad },
            ),
        };
        left.push(Span::raw(format!(
            "{}   ",
            fit(&picture.cluster, 20, theme)
        )));
        left.push(Span::styled(state, theme.style(tone)));
        if model.lost.is_none() {
            left.push(Span::raw(format!("   {}", model.reach)));
            right = format!("via {}   {right}", fit(picture.via.as_str(), 16, theme));
        }
    }
    frame.render_widget(Line::raw(right).right_aligned(), area);
    frame.render_widget(Line::from(left), area);
}

pub fn tabs(frame: &mut Frame, area: Rect, model: &Model) {
    let line = |margin: &str, gap: &'static str| {
        let label = |(tab, number): (Tab, u8)| {
            let label = Span::raw(format!("{margin}{number} {tab:?}{margin}"));
            [
                Span::raw(gap),
                if tab == model.tab {
                    label.reversed().bold()
                } else {
                    label
                },
            ]
        };
        Tab::ALL
            .into_iter()
            .zip(1..)
            .flat_map(label)
            .collect::<Line>()
    };
    let roomy = line(" ", "");
    frame.render_widget(
        if roomy.width() <= area.width.into() {
            roomy
        } else {
            line("", " ")
        },
        area,
    );
}

pub fn footer(frame: &mut Frame, area: Rect, model: &Model) {
    let theme = model.theme;
    let notice = model
        .notice
        .as_ref()
        .map(|notice| (&notice.text, notice.tone));
    if let Some((text, tone)) = notice.or(model.lost.as_ref().map(|lost| (lost, Tone::Bad))) {
        let text = fit(&format!(" {text}"), area.width.into(), theme);
        return frame.render_widget(Line::styled(text, theme.style(tone)), area);
    }
    if model.talk.is_typing {
        return frame.render_widget(
            Line::raw(" Enter sends the prompt, and Esc leaves it"),
            area,
        );
    }
    if model.desk.form.is_open {
        let keys = " Enter starts the job, Tab completes a path, Up and Down move, and Esc leaves";
        return frame.render_widget(Line::raw(keys), area);
    }
    let keys: &[_] = match model.tab {
        Tab::Jobs => &[
            ("s", "start"),
            ("c", "cancel"),
            ("m/u", "mask"),
            ("n", "node"),
            ("Enter", "list"),
        ],
        Tab::Stores => &[("r", "reset")],
        Tab::Serving => &[
            ("g", "prompt"),
            ("c", "cut off"),
            ("n", "next model"),
            ("r", "rebalance"),
        ],
        Tab::Graph => &[
            ("n", "next run"),
            ("m", "matrix"),
            ("c", "cancel"),
            ("a", "mix now"),
        ],
        _ => &[
            ("t", "trigger"),
            ("c", "cancel"),
            ("a", "all-reduce"),
            ("p", "probe"),
        ],
    };
    let keys = keys
        .iter()
        .copied()
        .chain([("j/k", "select"), ("?", "help"), ("q", "quit")]);
    let pair = |(key, deed)| {
        [
            Span::styled(format!(" {key} "), theme.style(Tone::Busy)).bold(),
            Span::raw(format!("{deed} ")),
        ]
    };
    frame.render_widget(keys.flat_map(pair).collect::<Line>(), area);
}
