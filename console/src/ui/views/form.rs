//! The form that starts a job.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::widgets::Clear;

use super::widgets::{input, lines, panel, prose};
use crate::ui::model::Model;
use crate::ui::theme::Tone;

const WIDTH: u16 = 76;
const HEIGHT: u16 = 15;
const LABEL: u16 = 12;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model) {
    let (form, theme) = (&model.desk.form, model.theme);
    let area = area.centered(Constraint::Length(WIDTH), Constraint::Length(HEIGHT));
    frame.render_widget(Clear, area);
    let inside = panel(frame, area, theme, "Start a job");
    let [top, below] = Layout::vertical([Constraint::Length(6), Constraint::Fill(1)]).areas(inside);
    let [labels, values] =
        Layout::horizontal([Constraint::Length(LABEL), Constraint::Fill(1)]).areas(top);
    let label = |field, text: &str| match field == form.field {
        true => (format!("> {text}"), Tone::Busy),
        false => (format!("  {text}"), Tone::Plain),
    };
    let fields = form.fields();
    let others = fields
        .iter()
        .map(|(index, text, _)| label(Some(*index), text));
    lines(
        frame,
        labels,
        theme,
        &[label(None, "Job")]
            .into_iter()
            .chain(others)
            .collect::<Vec<_>>(),
    );
    lines(
        frame,
        values,
        theme,
        &[(format!("< {} >", form.kind()), Tone::Plain)],
    );
    for ((index, _, text), row) in fields.iter().zip(values.rows().skip(1)) {
        input(frame, row, theme, text, form.field == Some(*index));
    }
    let shell = (format!("In a shell: {}", form.shell_line()), Tone::Faint);
    let options = (
        "Options are those of the shell, such as --seed 1 or --dry-run.".to_owned(),
        Tone::Faint,
    );
    prose(
        frame,
        below,
        theme,
        &[
            shell,
            (String::new(), Tone::Plain),
            form.remark.clone().unwrap_or(options),
        ],
    );
}
