//! What opens over a view: the help, and the question before something is destroyed.

use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::widgets::Clear;

use super::widgets::{Text, panel, prose, wrap};
use crate::ui::model::{Model, Overlay};
use crate::ui::theme::Tone;

const WIDTH: u16 = 72;
const HELP: [&str; 16] = [
    "1-9, Tab    change the view",
    "j k, arrows select a row; PgUp, PgDn, Home and End go further",
    "Enter, Esc  go to the selected run's steps, and back",
    "n, m        in Graph: the next run; the matrix or the drawing",
    "g, c, n, r  in Serving: prompt; cut it off; next model; rebalance",
    "s, m, u, c  in Jobs: start a job; mask or unmask a file; cancel",
    "Enter, n, r in Jobs: the next list; the next node; look again",
    "r           in Stores: reset the selected store",
    "",
    "t           trigger the run that is waiting for it",
    "c           cancel the selected step, or the selected run's steps",
    "a           ask the selected run to average now; with none, as p",
    "p           probe the network with a checked all-reduce",
    "q           quit",
    "",
    "Any key closes this.",
];

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, overlay: &Overlay) {
    let (title, texts): (_, Vec<Text>) = match overlay {
        Overlay::Help => (
            "Keys",
            HELP.map(|line| (line.to_owned(), Tone::Plain)).into(),
        ),
        Overlay::Confirm {
            question,
            operation,
            ..
        } => (
            "Confirm",
            vec![
                (question.clone(), Tone::Warning),
                (format!("In a shell: {operation}"), Tone::Faint),
                (String::new(), Tone::Plain),
                ("y: yes     any other key: No".to_owned(), Tone::Plain),
            ],
        ),
    };
    let width = WIDTH.min(area.width);
    let height: usize = texts
        .iter()
        .map(|(text, _)| wrap(text, width.saturating_sub(4).into(), "").len())
        .sum();
    let area = area.centered(
        Constraint::Length(width),
        Constraint::Length(height as u16 + 2),
    );
    frame.render_widget(Clear, area);
    let inside = panel(frame, area, model.theme, title);
    prose(frame, inside, model.theme, &texts);
}
