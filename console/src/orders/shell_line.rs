//! An operation as the line of a shell that does the same. It is whole for those that a key makes.

use std::fmt;

use zwerm_core::cluster::{StepId, list, shell_word};
use zwerm_core::diagnosis::Remedy;
use zwerm_proto::command::Source;
use zwerm_proto::data::Task;

use super::{Operation, Selection};
use crate::show;

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Trigger(which) => write!(f, "zwerm step trigger {which}"),
            Self::Cancel(which) => write!(f, "zwerm step cancel {which}"),
            Self::Set(step, _) => write!(f, "zwerm step set {step}"),
            Self::Request(run) => write!(f, "zwerm allreduce --run {}", shell_word(run.as_str())),
            Self::Evict(run, members) => {
                write!(
                    f,
                    "zwerm {}",
                    Remedy::Evict(run.clone(), members.clone()).line()
                )
            }
            Self::Allreduce {
                source: Source::Probe { bytes },
                ..
            } => {
                write!(
                    f,
                    "zwerm allreduce --probe {}",
                    show::size(*bytes).replace(' ', "")
                )
            }
            Self::Allreduce { .. } => f.write_str("zwerm allreduce --file"),
            Self::StartTraining(job, _) => write!(
                f,
                "zwerm train start --run {}",
                shell_word(job.run.as_str())
            ),
            Self::SetGraph(run, wiring) => {
                let deed = if wiring.is_some() { "set" } else { "clear" };
                write!(f, "zwerm graph {deed} --run {}", shell_word(run.as_str()))
            }
            Self::Serve(deed, _) => {
                let words = deed
                    .words()
                    .map(|(verb, model)| format!("{verb} {}", shell_word(model.as_str())));
                write!(f, "zwerm serve {}", words.unwrap_or_default())
            }
            Self::Generate(generation, _) => {
                write!(
                    f,
                    "zwerm generate {}",
                    shell_word(generation.model.as_str())
                )
            }
            Self::Data(job) => match &job.task {
                Task::Mask { folder, file, .. } => {
                    let (verb, folder) = (job.task.verb(), folder.display().to_string());
                    let (folder, file, nodes) =
                        (shell_word(&folder), shell_word(file), list(&job.nodes));
                    write!(f, "zwerm data {verb} {folder} {file} --node {nodes}")
                }
                task => write!(f, "zwerm data {}", task.verb()),
            },
            Self::Store(deed) => deed.words().map_or(Ok(()), |(verb, name)| {
                write!(f, "zwerm store {verb} {name}")
            }),
            Self::AskStore(question) => write!(f, "zwerm store show {}", question.name),
            Self::Node(deed, node) => write!(f, "zwerm node {} {node}", deed.as_str()),
            Self::ProbeLinks(_) => f.write_str("zwerm heat links --probe"),
            Self::Ask(..) => f.write_str("zwerm data info"),
            Self::CancelJob(id) => write!(f, "zwerm job cancel {id}"),
            Self::ForgetRun {
                run,
                only_set_aside,
            } => {
                let flag = if *only_set_aside { " --set-aside" } else { "" };
                write!(f, "zwerm train forget {}{flag}", shell_word(run.as_str()))
            }
            Self::TakeCheckpoint(..) | Self::SaveModel(..) => f.write_str("zwerm train save"),
            Self::StopTraining(run, _) => {
                write!(f, "zwerm train stop --run {}", shell_word(run.as_str()))
            }
        }
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(ids) => f.write_str(
                &ids.iter()
                    .map(StepId::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
            ),
            Self::Run(run) => write!(f, "--run {}", shell_word(run.as_str())),
        }
    }
}
