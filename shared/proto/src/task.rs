//! The messages about tasks: launching one, with the files of its working folder, and steering it.
//!
//! Start at [`TaskAction`].

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::{MemberName, NodeName, RunName, TaskName, list, shell_word};
use zwerm_core::tasks::{LaunchId, RestartPolicy, StopCounts};

use crate::Failure;
use crate::manifest::{FileHash, Manifest};

/// The most bytes of a task's command, setup and environment together. Linux starts no program
/// with an argument or a variable over 128 KiB.
pub const MAX_SPEC_BYTES: usize = 100_000;
/// Shorter values, such as `1` or `off`, are no secrets, and would match all over a text.
const SHORTEST_SECRET: usize = 4;

/// What an operator asks of one node about a task. All are answered in parts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TaskAction {
    /// Check that the node could launch it. The answer lists the files that the node lacks.
    Prepare(Box<Launch>),
    /// Store parts of those files.
    Upload {
        name: TaskName,
        chunks: Vec<Chunk>,
    },
    Launch(Box<Launch>),
    /// `generation` and `stops` are beyond and at the highest that any node has announced.
    Restart {
        name: TaskName,
        generation: u32,
        stops: StopCounts,
    },
    /// `stops` has the raised counts if the task is stopped on all its nodes.
    Stop {
        name: TaskName,
        stops: StopCounts,
    },
    /// Delete a task that has ended, with its folder and its logs.
    Remove {
        name: TaskName,
    },
    Logs {
        name: TaskName,
        start: LogStart,
        /// Go on until the task has ended.
        follow: bool,
    },
    /// Take the stacks of all the task's processes.
    Stacks {
        name: TaskName,
    },
}

impl fmt::Display for TaskAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prepare(launch) | Self::Launch(launch) => launch.fmt(f),
            Self::Upload { name, .. } => write!(f, "send files for task {name}"),
            Self::Restart { name, .. } => write!(f, "restart task {name}"),
            Self::Stop { name, .. } => write!(f, "stop task {name}"),
            Self::Remove { name } => write!(f, "delete task {name} and its folder"),
            Self::Logs { name, .. } => write!(f, "read the output of task {name}"),
            Self::Stacks { name } => write!(f, "take the stacks of task {name}"),
        }
    }
}

/// All that a node needs to start a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub spec: TaskSpec,
    pub environment: Environment,
    pub manifest: Manifest,
}

impl Launch {
    /// Fails if no process could be started from it.
    pub fn check(&self) -> Result<(), Failure> {
        let Self {
            spec, environment, ..
        } = self;
        if spec.command.first().is_none_or(String::is_empty) {
            return Err(Failure::usage("the task has no command"));
        }
        let variables = environment.0.iter().flat_map(|(name, value)| [name, value]);
        let texts: Vec<_> = spec
            .command
            .iter()
            .chain(&spec.setup)
            .chain(variables)
            .collect();
        if texts.iter().any(|text| text.contains('\0')) {
            return Err(Failure::usage(
                "the command or a variable holds a NUL character",
            ));
        }
        if texts.iter().map(|text| text.len()).sum::<usize>() > MAX_SPEC_BYTES {
            let text = format!("the command and its variables have over {MAX_SPEC_BYTES} bytes");
            return Err(
                Failure::usage(text).hint("put the long ones in a file of the working folder")
            );
        }
        self.manifest.check()
    }

    /// The command as a shell line, without the values of the environment.
    pub fn shown_command(&self) -> String {
        self.environment.mask_words(&self.spec.command)
    }
}

/// The words for the audit trail.
impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "launch task {}: {}",
            self.spec.name,
            self.shown_command()
        )?;
        if let Some(setup) = &self.spec.setup {
            write!(
                f,
                ", after the setup {}",
                shell_word(&self.environment.mask(setup))
            )?;
        }
        if !self.environment.0.is_empty() {
            write!(f, ", with {} set", list(self.environment.0.keys()))?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub name: TaskName,
    pub launch: LaunchId,
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// A shell line that runs once, before the command.
    pub setup: Option<String>,
    pub restart: RestartPolicy,
    /// How many GPUs to lease. `None` means all that are free.
    pub gpus: Option<u32>,
    /// All nodes of the launch, in the order of their ranks.
    pub nodes: Vec<NodeName>,
}

/// The variables of `--env`. Their values are secrets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    /// Replaces each value in `text` with its name, as in `$HF_TOKEN`.
    pub fn mask(&self, text: &str) -> String {
        let forms = self
            .0
            .iter()
            .flat_map(|(name, value)| printed_forms(value).map(move |form| (name, form)));
        let mut secrets: Vec<_> = forms.collect();
        secrets.retain(|(_, value)| value.len() >= SHORTEST_SECRET);
        // One value may begin with another.
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        let mut masked = String::new();
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            let length = match secrets.iter().find(|(_, value)| rest.starts_with(value)) {
                Some((name, value)) => {
                    masked.extend(["$", name]);
                    value.len()
                }
                None => {
                    masked.push(next);
                    next.len_utf8()
                }
            };
            rest = &rest[length..];
        }
        masked
    }

    /// The words as a shell line. They are masked first, since quoting may change a value.
    pub fn mask_words(&self, words: &[String]) -> String {
        let words: Vec<_> = words
            .iter()
            .map(|word| shell_word(&self.mask(word)))
            .collect();
        words.join(" ")
    }
}

/// How a value may stand in one line of a message: whole or a line of it, and as it is or as
/// Python's `repr` and JSON escape it.
fn printed_forms(value: &str) -> impl Iterator<Item = String> {
    let parts = std::iter::once(value).chain(value.lines().map(str::trim));
    parts.flat_map(|part| {
        let escaped = part.replace('\\', r"\\").replace('\t', r"\t");
        let quoted = [escaped.replace('\'', r"\'"), escaped.replace('"', "\\\"")];
        [part.to_owned(), escaped].into_iter().chain(quoted)
    })
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Some bytes of a file. A file's chunks come in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub file: FileHash,
    pub offset: u64,
    pub bytes: ByteBuf,
}

/// Where to start reading a task's log.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogStart {
    /// At this many bytes from the first that was ever written.
    Offset(u64),
    LastLines(usize),
}

/// Some lines of a task's log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogLines {
    pub lines: Vec<String>,
    /// The bytes before these lines that were dropped before they could be read.
    pub skipped: u64,
    /// The offset at which to go on reading.
    pub next: u64,
}

/// The stacks of one process's threads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessStack {
    pub pid: u32,
    pub command: String,
    /// The member that the process is, or is a rank of.
    pub member: Option<MemberName>,
    pub text: String,
}

/// Asks for the stacks of some members of a run, or with none named of all on the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackQuery {
    pub run: RunName,
    pub members: Vec<MemberName>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_masked_whole_and_only_once() {
        let pairs = [
            ("A", "it's"),
            ("KEY", "it's a key"),
            ("N", "1"),
            ("B", "$KEY"),
        ];
        let environment = Environment(pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).into());
        assert_eq!(environment.mask("1: it's a key, é it's"), "1: $KEY, é $A");
        assert_eq!(environment.mask_words(&["it's a key".to_owned()]), "'$KEY'");
        assert!(!format!("{environment:?}").contains("it's"));
    }

    #[test]
    fn a_value_is_masked_by_lines_and_as_python_quotes_it() {
        let environment =
            Environment([("A".to_owned(), "one \"'\\ line\n second\n".to_owned())].into());
        assert_eq!(
            environment.mask(r#"'one "\'\\ line\n second\n'"#),
            r"'$A\n $A\n'"
        );
    }
}
