//! The form that starts a job. It makes a command line, so it takes whatever the shell does.

use clap::Parser;
use crossterm::event::{KeyCode, KeyEvent};
use tui_input::Input;
use zwerm_core::cluster::{NodeName, shell_word};
use zwerm_proto::command::Action;
use zwerm_proto::data::{Answer, Query};
use zwerm_proto::{Failure, FailureKind};

use crate::cli::{DataJob, complaint};
use crate::orders::Operation;
use crate::show::size;
use crate::ui::model::Model;
use crate::ui::prompt::type_into;
use crate::ui::theme::Tone;
use crate::ui::update::{Effect, tell};

const KINDS: [&str; 6] = [
    "shuffle", "convert", "scatter", "merge", "compact", "verify",
];
const SOURCE: usize = 0;
const TARGET: usize = 1;
const NODES: usize = 2;
const OPTIONS: usize = 3;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Line {
    #[command(subcommand)]
    job: DataJob,
}

#[derive(Default)]
pub struct Form {
    pub is_open: bool,
    kind: usize,
    inputs: [Input; 4],
    /// `None` is the kind of job.
    pub field: Option<usize>,
    /// Completions, a dry run's result or an error.
    pub remark: Option<(String, Tone)>,
    pub(super) question: Option<(NodeName, Query)>,
    /// The selection that it was filled in from.
    about: (Option<NodeName>, Option<String>),
}

impl Form {
    /// What was typed stays for as long as the selection does.
    pub(super) fn open(&mut self, node: Option<&NodeName>, dataset: Option<&str>) {
        let about = (node.cloned(), dataset.map(str::to_owned));
        if self.about != about {
            self.inputs[SOURCE] = dataset.unwrap_or_default().into();
            self.inputs[TARGET] = dataset
                .map(|path| format!("{path}-shuffled"))
                .unwrap_or_default()
                .into();
            self.inputs[NODES] = node.map_or("all", NodeName::as_str).into();
        }
        (self.is_open, self.about, self.field, self.remark) = (true, about, Some(SOURCE), None);
    }

    pub fn kind(&self) -> &'static str {
        KINDS[self.kind]
    }

    /// Those that this kind of job has: each one's number, label and text.
    pub fn fields(&self) -> Vec<(usize, &'static str, &Input)> {
        let labels = match self.kind() {
            "scatter" => ["Source", "Target", "To nodes", "Options"],
            "compact" | "verify" => ["Dataset", "", "Nodes", "Options"],
            _ => ["Source", "Target", "Nodes", "Options"],
        };
        let fields = labels.into_iter().zip(&self.inputs).enumerate();
        fields
            .map(|(index, (label, input))| (index, label, input))
            .filter(|field| !field.1.is_empty())
            .collect()
    }

    /// After `zwerm data`.
    fn words(&self) -> Vec<String> {
        let text = |index: usize| self.inputs[index].value();
        let (from, nodes) = (
            self.about.0.as_ref().map_or("", NodeName::as_str),
            text(NODES).replace(' ', ""),
        );
        let (paths, place) = match self.kind() {
            "scatter" => (vec![SOURCE, TARGET], vec!["--from", from, "--to", &nodes]),
            "merge" => (vec![TARGET, SOURCE], vec!["--node", &nodes]),
            "compact" | "verify" => (vec![SOURCE], vec!["--node", &nodes]),
            _ => (vec![SOURCE, TARGET], vec!["--node", &nodes]),
        };
        let as_path = |index| {
            if text(index).starts_with('-') {
                format!("./{}", text(index))
            } else {
                text(index).to_owned()
            }
        };
        let rest = place
            .into_iter()
            .chain(text(OPTIONS).split_whitespace())
            .map(str::to_owned);
        [self.kind().to_owned()]
            .into_iter()
            .chain(paths.into_iter().map(as_path))
            .chain(rest)
            .collect()
    }

    pub fn shell_line(&self) -> String {
        let words: Vec<_> = self
            .words()
            .iter()
            .map(|word| shell_word(word).to_string())
            .collect();
        format!("zwerm data {}", words.join(" "))
    }

    fn step(&mut self, by: isize) {
        let rows: Vec<_> = [None]
            .into_iter()
            .chain(self.fields().iter().map(|field| Some(field.0)))
            .collect();
        let now = rows.iter().position(|row| *row == self.field).unwrap_or(0);
        self.field = rows[(now as isize + by).rem_euclid(rows.len() as isize) as usize];
    }

    pub(super) fn hear(&mut self, result: Result<Answer, String>) {
        self.remark = Some(match (result, self.field) {
            (Ok(Answer::Paths { paths }), Some(field)) => {
                let (Some(first), Some(last)) = (paths.first(), paths.last()) else {
                    return self.remark = Some(("No path starts so.".to_owned(), Tone::Warning));
                };
                let common = first
                    .chars()
                    .zip(last.chars())
                    .map_while(|(a, b)| (a == b).then_some(a));
                self.inputs[field] = common.collect::<String>().into();
                let name = |path: &String| {
                    path.split_inclusive('/')
                        .next_back()
                        .unwrap_or_default()
                        .to_owned()
                };
                let names: Vec<_> = paths.iter().filter(|_| paths.len() > 1).map(name).collect();
                (names.join("  "), Tone::Plain)
            }
            (Ok(Answer::Report(report)), _) => {
                let needs = report.space.iter().map(|space| {
                    format!(
                        "; it needs about {} in {}",
                        size(space.needed),
                        space.folder
                    )
                });
                (report.text + &needs.collect::<String>(), Tone::Good)
            }
            (Ok(_), _) => return,
            (Err(cause), _) => (cause, Tone::Bad),
        });
    }
}

/// A key while the form is open.
pub fn edit(model: &mut Model, key: KeyEvent) -> Effect {
    let form = &mut model.desk.form;
    (form.remark, form.question) = (None, None);
    match (key.code, form.field) {
        (KeyCode::Esc, _) => form.is_open = false,
        (KeyCode::Enter, _) => match submit(model) {
            Ok(effect) => return effect,
            Err(failure) => model.desk.form.remark = Some((failure.message, Tone::Bad)),
        },
        (KeyCode::Tab, Some(field @ (SOURCE | TARGET))) => {
            let prefix = form.inputs[field].value().to_owned();
            form.question = form
                .about
                .0
                .clone()
                .map(|node| (node, Query::Paths { prefix }));
        }
        (KeyCode::Down | KeyCode::Tab, _) => form.step(1),
        (KeyCode::Up | KeyCode::BackTab, _) => form.step(-1),
        (KeyCode::Right | KeyCode::Char(' '), None) => form.kind = (form.kind + 1) % KINDS.len(),
        (KeyCode::Left, None) => form.kind = (form.kind + KINDS.len() - 1) % KINDS.len(),
        (_, Some(field)) => type_into(&mut form.inputs[field], key),
        (_, None) => {}
    }
    Effect::None
}

fn submit(model: &mut Model) -> Result<Effect, Failure> {
    let (nonce, form) = (model.next_nonce(), &model.desk.form);
    let fields = form.fields();
    if let Some((_, label, _)) = fields
        .iter()
        .find(|field| field.0 != OPTIONS && field.2.value().is_empty())
    {
        return Err(FailureKind::Usage.because(format!("\"{label}\" is empty")));
    }
    let line = Line::try_parse_from(form.words())
        .map_err(|error| FailureKind::Usage.because(complaint(&error)))?;
    let (task, nodes, manner) = line.job.into_task(nonce)?;
    let (id, operation) = Operation::data(task, nodes.unwrap_or_default(), nonce);
    let (orders, shown) = (
        operation.orders(model.live_cluster_state()?, model.reach)?,
        form.shell_line(),
    );
    let desk = &mut model.desk;
    let first = orders
        .iter()
        .find(|order| Some(&order.target.name) == desk.node.as_ref())
        .or(orders.first());
    match first.map(|order| (order.target.name.clone(), &order.action)) {
        Some((node, Action::Data(job))) if manner.dry_run => {
            desk.form.question = Some((
                node,
                Query::DryRun {
                    task: job.task.clone().into(),
                },
            ));
            Ok(Effect::None)
        }
        _ => {
            (desk.form.is_open, desk.pane, desk.started) = (false, super::Pane::Jobs, Some(id));
            tell(model, Tone::Busy, &shown);
            Ok(Effect::Send(orders))
        }
    }
}
