//! The form that starts a dataset job. It builds a `zwerm data` command line and parses that, so it
//! takes every option that the shell does.
//!
//! Start at `Form::on_key`. Enter leads to `submit`.

use clap::Parser;
use crossterm::event::{KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::widgets::Clear;
use tui_input::Input;
use zwerm_core::cluster::{JobId, NodeName, shell_word};
use zwerm_proto::Failure;
use zwerm_proto::data::{Answer, Query};

use super::query_cache::{NodeQuery, QueryResult};
use crate::commands::data::{JobCommand, dry_run_query, plan_job};
use crate::commands::parsing::clap_error_line;
use crate::operation::AgentRequest;
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::shared::{Plan, Shared};
use crate::ui::widgets::{Text, common_prefix, lines, panel, plain, prose, text_field, type_into};

const WIDTH: u16 = 76;
const HEIGHT: u16 = 15;
const LABEL_WIDTH: u16 = 12;
/// The subcommands of `zwerm data` that the form offers.
const KINDS: [&str; 6] = [
    "shuffle", "convert", "scatter", "merge", "compact", "verify",
];

#[derive(Parser)]
#[command(no_binary_name = true)]
struct CommandLine {
    #[command(subcommand)]
    job: JobCommand,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Source,
    Target,
    Nodes,
    Options,
}

#[derive(Default)]
pub struct Form {
    pub is_open: bool,
    /// An index into `KINDS`.
    kind: usize,
    /// The text of each `Field`, indexed by its discriminant.
    inputs: [Input; 4],
    /// With `None`, the focus is on the kind of job.
    focus: Option<Field>,
    /// Under the fields: completions, a dry run's result, or an error.
    remark: Option<Text>,
    /// What the form wants to ask a node: a path's completions, or a dry run.
    pub query: Option<NodeQuery>,
    /// The node and the dataset that were selected when the fields were filled in.
    node: Option<NodeName>,
    dataset: Option<String>,
}

/// A job that is ready to be sent.
pub struct Submitted {
    pub id: JobId,
    pub plan: Plan,
}

impl Form {
    /// Opens the form, and fills its fields in from the selection. If that is the same as last
    /// time, they keep what was typed.
    pub fn open(&mut self, node: Option<&NodeName>, dataset: Option<&str>) {
        if node != self.node.as_ref() || dataset != self.dataset.as_deref() {
            let target = dataset.map(|path| format!("{path}-shuffled"));
            *self.input_mut(Field::Source) = dataset.unwrap_or_default().into();
            *self.input_mut(Field::Target) = target.unwrap_or_default().into();
            *self.input_mut(Field::Nodes) = node.map_or("all", NodeName::as_str).into();
            self.node = node.cloned();
            self.dataset = dataset.map(str::to_owned);
        }
        self.is_open = true;
        self.focus = Some(Field::Source);
        self.remark = None;
    }

    /// Handles a key in the open form. Returns the job if the key was Enter and the form is valid.
    /// A dry run is asked of `browsed_node` if that takes part.
    pub fn on_key(
        &mut self,
        key: KeyEvent,
        browsed_node: Option<&NodeName>,
        shared: &Shared,
    ) -> Option<Submitted> {
        self.remark = None;
        self.query = None;
        match (key.code, self.focus) {
            (KeyCode::Esc, _) => self.is_open = false,
            (KeyCode::Enter, _) => match self.submit(browsed_node, shared) {
                Ok(submitted) => return submitted,
                Err(failure) => self.remark = Some((failure.message, Tone::Bad)),
            },
            (KeyCode::Tab, Some(field @ (Field::Source | Field::Target))) => {
                let prefix = self.text(field).to_owned();
                let query = Query::Paths { prefix };
                self.query = self.node.clone().map(|node| NodeQuery { node, query });
            }
            (KeyCode::Down | KeyCode::Tab, _) => self.move_focus(1),
            (KeyCode::Up | KeyCode::BackTab, _) => self.move_focus(-1),
            (KeyCode::Right | KeyCode::Char(' '), None) => {
                self.kind = (self.kind + 1) % KINDS.len()
            }
            (KeyCode::Left, None) => self.kind = (self.kind + KINDS.len() - 1) % KINDS.len(),
            (_, Some(field)) => type_into(self.input_mut(field), key),
            (_, None) => {}
        }
        None
    }

    /// Takes the answer to `self.query`.
    pub fn on_answer(&mut self, result: QueryResult) {
        self.query = None;
        match (result, self.focus) {
            (Ok(Answer::Paths { paths }), Some(field)) => self.complete_path(field, &paths),
            (Ok(Answer::Report(report)), _) => {
                let mut text = report.text;
                for space in &report.space {
                    let needed = show::size(space.needed);
                    text += &format!("; it needs about {needed} in {}", space.folder);
                }
                self.remark = Some((text, Tone::Good));
            }
            (Ok(_), _) => {}
            (Err(cause), _) => self.remark = Some((cause, Tone::Bad)),
        }
    }

    pub fn draw(&self, frame: &mut Frame, area: Rect, theme: Theme) {
        let area = area.centered(Constraint::Length(WIDTH), Constraint::Length(HEIGHT));
        frame.render_widget(Clear, area);
        let inside = panel(frame, area, theme, "Start a job");
        let [top, bottom] =
            Layout::vertical([Constraint::Length(6), Constraint::Fill(1)]).areas(inside);
        let [labels_area, values_area] =
            Layout::horizontal([Constraint::Length(LABEL_WIDTH), Constraint::Fill(1)]).areas(top);
        let label = |field, text: &str| match field == self.focus {
            true => (format!("> {text}"), Tone::Busy),
            false => (format!("  {text}"), Tone::Plain),
        };
        let mut labels = vec![label(None, "Job")];
        labels.extend(
            self.fields()
                .iter()
                .map(|&(field, text)| label(Some(field), text)),
        );
        lines(frame, labels_area, theme, &labels);
        let kind = plain(format!("< {} >", self.kind()));
        lines(frame, values_area, theme, &[kind]);
        for (&(field, _), row) in self.fields().iter().zip(values_area.rows().skip(1)) {
            let input = &self.inputs[field as usize];
            text_field(frame, row, theme, input, self.focus == Some(field));
        }
        let advice = "Options are those of the shell, such as --seed 1 or --dry-run.";
        let remark = self
            .remark
            .clone()
            .unwrap_or((advice.to_owned(), Tone::Faint));
        let shell_line = (format!("In a shell: {}", self.shell_line()), Tone::Faint);
        prose(frame, bottom, theme, &[shell_line, plain(""), remark]);
    }

    fn kind(&self) -> &'static str {
        KINDS[self.kind]
    }

    /// The fields that this kind of job has, with their labels.
    fn fields(&self) -> &'static [(Field, &'static str)] {
        use Field::{Nodes, Options, Source, Target};
        match self.kind() {
            "scatter" => &[
                (Source, "Source"),
                (Target, "Target"),
                (Nodes, "To nodes"),
                (Options, "Options"),
            ],
            "compact" | "verify" => &[(Source, "Dataset"), (Nodes, "Nodes"), (Options, "Options")],
            _ => &[
                (Source, "Source"),
                (Target, "Target"),
                (Nodes, "Nodes"),
                (Options, "Options"),
            ],
        }
    }

    fn text(&self, field: Field) -> &str {
        self.inputs[field as usize].value()
    }

    fn input_mut(&mut self, field: Field) -> &mut Input {
        &mut self.inputs[field as usize]
    }

    /// Moves down by that many rows, and wraps round at the ends.
    fn move_focus(&mut self, by: isize) {
        let mut rows = vec![None];
        rows.extend(self.fields().iter().map(|&(field, _)| Some(field)));
        let index = rows.iter().position(|row| *row == self.focus).unwrap_or(0);
        self.focus = rows[(index as isize + by).rem_euclid(rows.len() as isize) as usize];
    }

    /// Completes the field as far as `paths` agree, and lists the choices. They are the sorted
    /// paths that start with the field's text.
    fn complete_path(&mut self, field: Field, paths: &[String]) {
        let (Some(first), Some(last)) = (paths.first(), paths.last()) else {
            self.remark = Some(("No path starts so.".to_owned(), Tone::Warning));
            return;
        };
        *self.input_mut(field) = common_prefix(first, last).into();
        let mut choices = Vec::new();
        if paths.len() > 1 {
            choices.extend(
                paths
                    .iter()
                    .map(|path| path.split_inclusive('/').next_back().unwrap_or_default()),
            );
        }
        self.remark = Some(plain(choices.join("  ")));
    }

    /// The command line's words after `zwerm data`.
    fn words(&self) -> Vec<String> {
        // A path that starts with a dash must not be taken for an option.
        let [source, target] = [Field::Source, Field::Target].map(|field| match self.text(field) {
            path if path.starts_with('-') => format!("./{path}"),
            path => path.to_owned(),
        });
        let from = self.node.as_ref().map_or("", NodeName::as_str);
        let nodes = self.text(Field::Nodes).replace(' ', "");
        let mut words = match self.kind() {
            kind @ "scatter" => vec![kind, &source, &target, "--from", from, "--to", &nodes],
            kind @ "merge" => vec![kind, &target, &source, "--node", &nodes],
            kind @ ("compact" | "verify") => vec![kind, &source, "--node", &nodes],
            kind => vec![kind, &source, &target, "--node", &nodes],
        };
        words.extend(self.text(Field::Options).split_whitespace());
        words.into_iter().map(str::to_owned).collect()
    }

    fn shell_line(&self) -> String {
        let words: Vec<_> = self.words().iter().map(|word| shell_word(word)).collect();
        format!("zwerm data {}", words.join(" "))
    }

    /// Closes the form and returns the job. With `--dry-run` the form stays open, and asks a node
    /// what the job would do.
    fn submit(
        &mut self,
        browsed_node: Option<&NodeName>,
        shared: &Shared,
    ) -> Result<Option<Submitted>, Failure> {
        for &(field, label) in self.fields() {
            if field != Field::Options && self.text(field).is_empty() {
                return Err(Failure::usage(format!("\"{label}\" is empty")));
            }
        }
        let line = CommandLine::try_parse_from(self.words())
            .map_err(|error| Failure::usage(clap_error_line(&error)))?;
        let job = line.job.into_job()?;
        let (id, requests) =
            plan_job(&shared.planner()?, job.task, &job.nodes.unwrap_or_default())?;
        if job.mode.dry_run {
            let is_browsed = |request: &&AgentRequest| Some(&request.target.name) == browsed_node;
            let request = requests.iter().find(is_browsed).or(requests.first());
            self.query = request.and_then(|request| {
                Some(NodeQuery {
                    node: request.target.name.clone(),
                    query: dry_run_query(request)?,
                })
            });
            return Ok(None);
        }
        self.is_open = false;
        let plan = Plan {
            requests,
            shell_line: self.shell_line(),
        };
        Ok(Some(Submitted { id, plan }))
    }
}
