//! Arguments that several subcommands of `zwerm data` share.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use zwerm_core::cluster::NodeName;
use zwerm_proto::Failure;
use zwerm_proto::data::{Existing, Serializer, Task};

#[derive(Args, Debug, Default, PartialEq, Serialize)]
pub struct Nodes {
    /// On these nodes, or all, with paths under their data.roots; {node} stands for each one's name
    #[arg(
        long = "node",
        alias = "nodes",
        value_name = "NODE",
        value_delimiter = ','
    )]
    pub named: Vec<NodeName>,
}

impl Nodes {
    /// The nodes to run on. `None` means this process, and an empty list all nodes.
    pub fn chosen(&self) -> Option<Vec<NodeName>> {
        match &self.named[..] {
            [] => None,
            named if means_all(named) => Some(Vec::new()),
            named => Some(named.to_vec()),
        }
    }
}

/// Whether `all` is among the names.
pub fn means_all(nodes: &[NodeName]) -> bool {
    nodes.iter().any(|node| node.as_str() == "all")
}

#[derive(Args, Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct JobMode {
    /// Print the job's id and return; `zwerm job wait ID` follows it
    #[arg(long, conflicts_with = "dry_run")]
    pub detach: bool,
    /// Only check, and say what would be done and how much space it needs
    #[arg(long)]
    pub dry_run: bool,
}

// Where and how a job runs.
#[derive(Args, Debug, Default, PartialEq, Serialize)]
pub struct JobOptions {
    #[command(flatten)]
    #[serde(flatten)]
    pub nodes: Nodes,
    #[command(flatten)]
    #[serde(flatten)]
    pub mode: JobMode,
}

impl JobOptions {
    /// Combines these options with a task. Fails for `--detach` without `--node`.
    pub fn with_task(&self, task: Task) -> Result<Job, Failure> {
        let nodes = self.nodes.chosen();
        if nodes.is_none() && self.mode.detach {
            return Err(Failure::usage(
                "--detach needs --node: only an agent keeps a job",
            ));
        }
        Ok(Job {
            task,
            nodes,
            mode: self.mode,
        })
    }
}

/// A dataset job as parsed from the arguments of any subcommand: what to do, where, and how.
pub struct Job {
    pub task: Task,
    /// `None` means this process, and an empty list means all nodes.
    pub nodes: Option<Vec<NodeName>>,
    pub mode: JobMode,
}

/// What to do with a target that exists, by `--append` and `--replace`.
pub fn if_target_exists(append: bool, replace: bool) -> Existing {
    match (append, replace) {
        (true, _) => Existing::Append,
        (_, true) => Existing::Replace,
        _ => Existing::Refuse,
    }
}

/// A value parser for `--serializer`, which accepts only `names`.
pub fn serializer_parser(
    names: &'static [&'static str],
) -> impl TypedValueParser<Value = Serializer> {
    PossibleValuesParser::new(names).map(|name| match name.as_str() {
        "pickle" => Serializer::Pickle,
        "json" => Serializer::Json,
        _ => Serializer::Raw,
    })
}
