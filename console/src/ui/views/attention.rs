//! The findings at the top of the Overview.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use zwerm_core::cluster::Role;
use zwerm_core::diagnosis::{Finding, FindingKind, Severity};

use super::widgets::{Text, edge_note, fit, panel, wrap};
use crate::orders::Reach;
use crate::show::{self, Clause};
use crate::ui::model::Model;
use crate::ui::theme::Tone;

/// Of one finding's text. The rest is in its details.
const MOST_LINES: usize = 3;

pub fn mark(severity: Severity) -> (char, Tone) {
    match severity {
        Severity::Grave => ('!', Tone::Bad),
        Severity::Warning => ('~', Tone::Warning),
        Severity::Note => ('-', Tone::Plain),
    }
}

pub fn findings(model: &Model) -> Vec<&Finding> {
    let own = model.arrangement();
    let admits =
        |f: &&Finding| !own.hides_rows() || own.admits(&[(f.text.clone(), mark(f.severity).1)]);
    model.findings.iter().filter(admits).collect()
}

/// The findings that there is room for, from a page that has the selected one.
pub struct Attention {
    /// Each says whether it starts the selected finding.
    lines: Vec<(Text, bool)>,
    shown: std::ops::Range<usize>,
    total: usize,
}

impl Attention {
    pub fn new(model: &Model, width: usize, room: usize) -> Self {
        let all = findings(model);
        let chosen = all
            .iter()
            .position(|f| Some(&f.id) == model.finding.as_ref());
        let (mut lines, mut shown) = (Vec::new(), 0..0);
        // One line each at least, so earlier ones cannot be on the same page.
        let first = chosen.unwrap_or(0) / room.max(1) * room.max(1);
        for (index, finding) in all.iter().enumerate().skip(first) {
            let own = describe(model, finding, width, chosen == Some(index));
            if lines.len() + own.len() > room && !lines.is_empty() {
                if Some(index) > chosen {
                    break;
                }
                lines.clear();
            }
            shown = if lines.is_empty() { index } else { shown.start }..index + 1;
            let marked = own.into_iter().zip(0..);
            lines.extend(marked.map(|(text, line)| (text, line == 0 && chosen == Some(index))));
        }
        lines.truncate(room);
        let (text, tone) = match &model.lost {
            _ if !all.is_empty() => {
                return Self {
                    lines,
                    shown,
                    total: all.len(),
                };
            }
            Some(_) => ("Unknown: this console has lost its agent.", Tone::Bad),
            None if !model.findings.is_empty() => ("The filter hides them all.", Tone::Faint),
            None => (
                "Nothing: every node is up, and nobody is kept waiting.",
                Tone::Good,
            ),
        };
        let lines = vec![((text.to_owned(), tone), false)];
        Self {
            lines,
            shown,
            total: 0,
        }
    }

    pub fn height(&self) -> usize {
        self.lines.len().max(2)
    }

    pub fn draw(&self, frame: &mut Frame, area: Rect, model: &Model) {
        let (inside, theme) = (
            panel(frame, area, model.theme, "Needs attention"),
            model.theme,
        );
        let line = |((text, tone), is_chosen): &(Text, bool)| {
            let line = Line::styled(fit(text, inside.width.into(), theme), theme.style(*tone));
            if *is_chosen { line.reversed() } else { line }
        };
        let lines: Vec<_> = self.lines.iter().map(line).collect();
        frame.render_widget(Paragraph::new(lines), inside);
        edge_note(frame, inside, self.shown.clone(), self.total);
    }
}

/// Only the selected one has its effects and its remedy, so that more fit.
fn describe(model: &Model, finding: &Finding, width: usize, is_chosen: bool) -> Vec<Text> {
    let (sign, tone) = mark(finding.severity);
    let wrapped = |text: String, tone| {
        let lines = wrap(&text, width, "  ").into_iter().take(MOST_LINES);
        lines.map(move |line| (line, tone))
    };
    let mut lines: Vec<_> = wrapped(format!("{sign} {}", finding.text), tone).collect();
    let effects = show::clauses(finding).into_iter();
    let effects = effects.filter(|(clause, _)| is_chosen && *clause == Clause::Effect);
    lines.extend(effects.take(2).map(|(_, text)| (format!("  {text}"), tone)));
    let may_command = matches!(model.reach, Reach::Role(Role::Operator) | Reach::OwnNode);
    match &finding.run {
        Some(run) if finding.kind == FindingKind::AwaitingTrigger && may_command => {
            let how = match model.run_to_trigger().as_ref() == Some(run) {
                true => "Press",
                false => "Select it and press",
            };
            lines.extend(wrapped(
                format!("  {how} t to trigger run {run}."),
                Tone::Busy,
            ));
        }
        _ if is_chosen => lines.extend(wrapped(format!("  {}", finding.remedy), Tone::Faint)),
        _ => {}
    }
    lines
}
