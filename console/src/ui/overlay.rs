//! The box that opens over a view: the help, a finding, a command's output, or a question.

use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::widgets::Clear;
use zwerm_core::diagnosis::Finding;

use super::prompt::CommandOutput;
use super::shared::{Plan, Shared};
use super::view::KeyHint;
use super::widgets::{Text, edge_note, lines, panel, plain, severity_mark, wrap_toned};
use crate::show;
use crate::show::FindingPart;
use crate::theme::Tone;

const WIDTH: u16 = 78;
const HELP_WIDTH: u16 = 80;
const ANSWERS: &str = "y: yes     any other key: No";

/// What an overlay shows.
pub enum Content {
    /// The lines of the help.
    Help(Vec<String>),
    /// The finding as it was when it was opened, in case it clears.
    Finding(Box<Finding>),
    Output(CommandOutput),
    /// A question's lines, and the plan that a yes sends. The plan was made when the overlay
    /// opened, so a yes affects only what the question names, and nothing that has started since.
    Confirm(Vec<String>, Plan),
}

/// An open box, and how far it is scrolled.
pub struct Overlay {
    pub content: Content,
    /// Whether the user has scrolled. Until then, output that is being written follows its end.
    has_scrolled: bool,
    /// The first line that is shown, and its upper limit. Drawing sets both.
    top: usize,
    max_top: usize,
}

impl Overlay {
    pub fn new(content: Content) -> Self {
        Self {
            content,
            has_scrolled: false,
            top: 0,
            max_top: 0,
        }
    }

    pub fn scroll(&mut self, by: isize) {
        self.top = self.top.saturating_add_signed(by).min(self.max_top);
        self.has_scrolled = true;
    }

    pub fn key_hints(&self) -> &'static [KeyHint] {
        match self.content {
            Content::Confirm(..) => &[("y", "yes"), ("Esc", "no")],
            Content::Finding(_) => &[
                ("Enter", "go there"),
                ("x", "remedy"),
                ("j/k", "scroll"),
                ("Esc", "back"),
            ],
            Content::Help(_) | Content::Output(_) => {
                &[("j/k", "scroll"), (":", "command"), ("Esc", "close")]
            }
        }
    }

    /// Draws in the middle of `body`, the view's area.
    pub fn draw(&mut self, frame: &mut Frame, body: Rect, shared: &Shared) {
        let (title, width, texts) = match &self.content {
            Content::Help(help) => (
                "Keys".to_owned(),
                HELP_WIDTH,
                help.iter().map(plain).collect(),
            ),
            Content::Confirm(question, plan) => {
                ("Confirm".to_owned(), WIDTH, confirmation(question, plan))
            }
            Content::Finding(opened) => {
                let (title, finding) = match shared.findings.iter().find(|now| now.id == opened.id)
                {
                    Some(now) => ("Finding", now),
                    None => ("Finding (it has cleared)", &**opened),
                };
                (title.to_owned(), WIDTH, finding_details(finding))
            }
            Content::Output(output) => (
                format!("zwerm {}", output.command),
                body.width,
                output_lines(output),
            ),
        };
        let width = width.min(body.width);
        let texts = wrap_toned(texts, width.saturating_sub(4).into(), "    ");
        let height = (texts.len().min(1_000) as u16 + 2).min(body.height);
        let area = body.centered(Constraint::Length(width), Constraint::Length(height));
        let whole_rows = Rect {
            x: body.x,
            width: body.width,
            ..area
        };
        frame.render_widget(Clear, whole_rows);
        let inside = panel(frame, area, shared.theme, &title);
        self.max_top = texts.len().saturating_sub(inside.height.into());
        self.top = match &self.content {
            Content::Output(output) if output.question.is_some() => self.max_top,
            _ if self.has_scrolled => self.top.min(self.max_top),
            Content::Output(output) if output.result != Some(Ok(())) => self.max_top,
            _ => 0,
        };
        let shown = self.top..texts.len().min(self.top + usize::from(inside.height));
        lines(frame, inside, shared.theme, &texts[shown.clone()]);
        edge_note(frame, inside, shown, texts.len());
    }
}

fn confirmation(question: &[String], plan: &Plan) -> Vec<Text> {
    let asked = question.iter().map(|line| (line.clone(), Tone::Warning));
    let shell_line = (format!("In a shell: {}", plan.shell_line), Tone::Faint);
    asked
        .chain([shell_line, plain(""), plain(ANSWERS)])
        .collect()
}

fn finding_details(finding: &Finding) -> Vec<Text> {
    let (headline, severity_tone) = severity_mark(finding.severity, &finding.text);
    let mut texts = vec![(headline, severity_tone)];
    // The effects follow the headline with no heading of their own.
    let mut section = FindingPart::Effect;
    for (part, text) in show::finding_parts(finding) {
        let (heading, tone) = match part {
            FindingPart::Effect => ("", severity_tone),
            FindingPart::Evidence => ("Evidence", Tone::Plain),
            FindingPart::Remedy => ("Remedy", Tone::Busy),
            FindingPart::Action => (
                "Actions, the least harmful first; x takes that one",
                Tone::Plain,
            ),
        };
        if part != section {
            texts.extend([plain(""), (heading.to_owned(), Tone::Faint)]);
            section = part;
        }
        texts.push((format!("  {text}"), tone));
    }
    texts
}

fn output_lines(output: &CommandOutput) -> Vec<Text> {
    let toned = |bytes: &Vec<u8>| {
        let text = String::from_utf8_lossy(bytes).into_owned();
        match text.starts_with("error: ") {
            true => (text, Tone::Bad),
            false => (text, Tone::Plain),
        }
    };
    let mut texts: Vec<_> = output.lines.iter().map(toned).collect();
    texts.pop_if(|(text, _)| text.is_empty());
    match (&output.question, &output.result) {
        (Some(question), _) => texts.extend([(question.clone(), Tone::Warning), plain(ANSWERS)]),
        (_, None) => texts.push(("Running. Esc stops following it.".to_owned(), Tone::Busy)),
        (_, Some(Ok(()))) => texts.push(("Done.".to_owned(), Tone::Good)),
        (_, Some(Err(cause))) => texts.push((format!("Failed ({cause})."), Tone::Bad)),
    }
    texts
}
