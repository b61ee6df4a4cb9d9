//! The "Needs attention" panel at the top of the Overview: the findings, a page at a time.

use std::ops::Range;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use zwerm_core::cluster::{Role, RunName};
use zwerm_core::diagnosis::{Finding, FindingKind};

use crate::operation::Permission;
use crate::show;
use crate::show::FindingPart;
use crate::theme::{Theme, Tone, fit};
use crate::ui::shared::Shared;
use crate::ui::view::ViewContext;
use crate::ui::widgets::{Text, edge_note, panel, severity_mark, wrap_toned};

/// The most lines of one finding's text. The rest is in its details.
const MAX_LINES: usize = 3;

/// The findings that the Overview's filter lets through.
pub fn shown_findings<'a>(context: &ViewContext<'a>) -> Vec<&'a Finding> {
    let is_shown = |finding: &&Finding| {
        let (_, tone) = severity_mark(finding.severity, "");
        !context.filter.hides_rows() || context.filter.admits(&[(finding.text.clone(), tone)])
    };
    context.shared.findings.iter().filter(is_shown).collect()
}

/// The page that holds the selected finding, laid out as lines.
pub struct Attention {
    lines: Vec<Text>,
    /// The index of the selected finding's first line.
    selected_line: Option<usize>,
    /// The indices of the findings on this page.
    page: Range<usize>,
    total: usize,
}

impl Attention {
    /// Lays out the page that has the `selected` finding, in at most `max_height` lines.
    /// `run_to_trigger` is the run that the key `t` would act on now.
    pub fn new(
        context: &ViewContext,
        selected: Option<&Finding>,
        run_to_trigger: Option<RunName>,
        width: usize,
        max_height: usize,
    ) -> Self {
        let findings = shown_findings(context);
        let selected = selected.and_then(|selected| {
            findings
                .iter()
                .position(|finding| finding.id == selected.id)
        });
        let mut panel = Self {
            lines: Vec::new(),
            selected_line: None,
            page: 0..0,
            total: findings.len(),
        };
        if findings.is_empty() {
            panel.lines.push(why_empty(context));
            return panel;
        }
        // Each finding takes at least a line, so the selected finding's page cannot start earlier.
        let first = selected.unwrap_or(0) / max_height * max_height;
        for (index, finding) in findings.iter().enumerate().skip(first) {
            let is_selected = selected == Some(index);
            let lines = describe(
                context,
                finding,
                is_selected,
                run_to_trigger.as_ref(),
                width,
            );
            let is_page_full =
                !panel.lines.is_empty() && panel.lines.len() + lines.len() > max_height;
            if is_page_full {
                if Some(index) > selected {
                    break;
                }
                panel.lines.clear();
            }
            if panel.lines.is_empty() {
                panel.page.start = index;
            }
            panel.page.end = index + 1;
            if is_selected {
                panel.selected_line = Some(panel.lines.len());
            }
            panel.lines.extend(lines);
        }
        panel.lines.truncate(max_height);
        panel
    }

    pub fn height(&self) -> usize {
        self.lines.len().max(2)
    }

    pub fn draw(&self, frame: &mut Frame, area: Rect, theme: Theme) {
        let inside = panel(frame, area, theme, "Needs attention");
        let line = |(index, (text, tone)): (usize, &Text)| {
            let line = Line::styled(fit(text, inside.width.into(), theme), theme.style(*tone));
            match Some(index) == self.selected_line {
                true => line.reversed(),
                false => line,
            }
        };
        let lines: Vec<_> = self.lines.iter().enumerate().map(line).collect();
        frame.render_widget(Paragraph::new(lines), inside);
        edge_note(frame, inside, self.page.clone(), self.total);
    }
}

fn why_empty(shared: &Shared) -> Text {
    let (text, tone) = if shared.lost.is_some() {
        ("Unknown: this console has lost its agent.", Tone::Bad)
    } else if shared.findings.is_empty() {
        (
            "Nothing: every node is up, and nobody is kept waiting.",
            Tone::Good,
        )
    } else {
        ("The filter hides them all.", Tone::Faint)
    };
    (text.to_owned(), tone)
}

/// A finding's lines. To save room, only the selected finding shows its effects and its remedy.
fn describe(
    shared: &Shared,
    finding: &Finding,
    is_selected: bool,
    run_to_trigger: Option<&RunName>,
    width: usize,
) -> Vec<Text> {
    let wrapped = |text: Text| wrap_toned([text], width, "  ").into_iter().take(MAX_LINES);
    let (headline, tone) = severity_mark(finding.severity, &finding.text);
    let mut lines: Vec<_> = wrapped((headline, tone)).collect();
    if is_selected {
        let effects = show::finding_parts(finding)
            .into_iter()
            .filter(|(part, _)| *part == FindingPart::Effect);
        lines.extend(effects.take(2).map(|(_, text)| (format!("  {text}"), tone)));
    }
    let may_command = matches!(
        shared.permission,
        Permission::Role(Role::Operator) | Permission::OwnNode
    );
    if let Some(run) = &finding.run
        && finding.kind == FindingKind::AwaitingTrigger
        && may_command
    {
        let how = match run_to_trigger == Some(run) {
            true => "Press",
            false => "Select it and press",
        };
        let advice = format!("  {how} t to trigger run {run}.");
        lines.extend(wrapped((advice, Tone::Busy)));
    } else if is_selected {
        lines.extend(wrapped((format!("  {}", finding.remedy), Tone::Faint)));
    }
    lines
}
