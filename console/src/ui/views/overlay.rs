//! What opens over a view: the help, a finding's details, a command's output, or a question.

use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::widgets::Clear;
use zwerm_core::diagnosis::Finding;

use super::attention::mark;
use super::widgets::{Text, edge_note, lines, panel, wrap_toned};
use crate::show::{self, Clause};
use crate::ui::model::{Model, Overlay};
use crate::ui::prompt::Output;
use crate::ui::theme::Tone;

const WIDTH: u16 = 78;
const ANSWERS: &str = "y: yes     any other key: No";
const HELP: &str = "\
1-0, Tab     change the view; j, k, arrows, PgUp, PgDn, Home, End select
Enter, Esc   go into what is selected, and back
:            any command of the shell, with Tab to complete and Up to recall
/, f         show only rows with these words (!word: without), or faults
o, O         sort by the next column; the other way round
t, c         trigger the run that waits; cancel the selected run or step
a, p, s      ask the run to average; test with an all-reduce; shuffle
q            quit

Overview     x puts the selected finding's remedy at the prompt
Nodes        d drains or resumes, X forgets, Enter follows the agent's log
Log          n the next agent's log, l its level
Graph        n the next run, m the matrix or the drawing
Serving      g prompt, c cut it off, n the next model, r rebalance
Jobs         s start, c cancel, m and u mask, n the next node, r look again
Stores       r resets the selected store, Enter the next list to scroll
Heat         m the next map, p probe all pairs, h j k l move the cursor;
             for rounds, n the next run and v the next part of the time
Replay       Space pauses, , and . seek, < and > further, - and + speed";

pub fn draw(frame: &mut Frame, body: Rect, model: &Model, overlay: &Overlay) {
    let plain = |line: &str| (line.to_owned(), Tone::Plain);
    let (title, width, texts): (_, _, Vec<Text>) = match overlay {
        Overlay::Help => ("Keys".to_owned(), 80, HELP.lines().map(plain).collect()),
        Overlay::Confirm {
            question,
            operation,
            ..
        } => {
            let asked = question.iter().map(|line| (line.clone(), Tone::Warning));
            let shell = (format!("In a shell: {operation}"), Tone::Faint);
            let texts = asked.chain([shell, plain(""), plain(ANSWERS)]).collect();
            ("Confirm".to_owned(), WIDTH, texts)
        }
        Overlay::Finding(opened) => {
            let now = model.findings.iter().find(|own| own.id == opened.id);
            let title = if now.is_some() {
                "Finding"
            } else {
                "Finding (it has cleared)"
            };
            (title.to_owned(), WIDTH, details(now.unwrap_or(opened)))
        }
        Overlay::Output(output) => (
            format!("zwerm {}", output.line),
            body.width,
            printed(output),
        ),
    };
    let width = width.min(body.width);
    let texts = wrap_toned(texts, width.saturating_sub(4).into(), "    ");
    let height = Constraint::Length((texts.len().min(1_000) as u16 + 2).min(body.height));
    let area = body.centered(Constraint::Length(width), height);
    frame.render_widget(
        Clear,
        Rect {
            x: body.x,
            width: body.width,
            ..area
        },
    );
    let inside = panel(frame, area, model.theme, &title);

    // What is still being written, or asks something, is read from its end.
    let last = texts.len().saturating_sub(inside.height.into());
    let top = match (overlay, model.scroll) {
        (Overlay::Output(output), _) if output.question.is_some() => last,
        (Overlay::Output(output), None) if output.end != Some(None) => last,
        (_, scroll) => scroll.unwrap_or(0).min(last),
    };
    model.scrolled.set((top, last));
    let shown = &texts[top..texts.len().min(top + usize::from(inside.height))];
    lines(frame, inside, model.theme, shown);
    edge_note(frame, inside, top..top + shown.len(), texts.len());
}

fn details(finding: &Finding) -> Vec<Text> {
    let (sign, tone) = mark(finding.severity);
    let mut texts = vec![(format!("{sign} {}", finding.text), tone)];
    let mut before = Clause::Effect;
    for (clause, text) in show::clauses(finding) {
        let (heading, tone) = match clause {
            Clause::Effect => ("", tone),
            Clause::Evidence => ("Evidence", Tone::Plain),
            Clause::Remedy => ("Remedy", Tone::Busy),
            Clause::Action => (
                "Actions, the least harmful first; x takes that one",
                Tone::Plain,
            ),
        };
        if std::mem::replace(&mut before, clause) != clause {
            texts.extend([
                (String::new(), Tone::Plain),
                (heading.to_owned(), Tone::Faint),
            ]);
        }
        texts.push((format!("  {text}"), tone));
    }
    texts
}

fn printed(output: &Output) -> Vec<Text> {
    let line = |bytes: &Vec<u8>| {
        let text = String::from_utf8_lossy(bytes).into_owned();
        let tone = if text.starts_with("error: ") {
            Tone::Bad
        } else {
            Tone::Plain
        };
        (text, tone)
    };
    let mut texts: Vec<_> = output.lines.iter().map(line).collect();
    texts.pop_if(|(text, _)| text.is_empty());
    match (&output.question, &output.end) {
        (Some(question), _) => texts.extend([
            (question.clone(), Tone::Warning),
            (ANSWERS.to_owned(), Tone::Plain),
        ]),
        (_, None) => texts.push(("Running. Esc stops following it.".to_owned(), Tone::Busy)),
        (_, Some(None)) => texts.push(("Done.".to_owned(), Tone::Good)),
        (_, Some(Some(failure))) => texts.push((format!("Failed ({failure})."), Tone::Bad)),
    }
    texts
}
