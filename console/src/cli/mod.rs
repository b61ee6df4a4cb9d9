//! The command line: its global options and its commands. Their arguments are in a file a topic.

mod averaging;
mod cluster;
mod data;
mod graph;
mod serve;
mod store;
#[cfg(test)]
mod tests;
mod train;
mod watching;

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use zwerm_core::cluster::{Duration, RunName};
use zwerm_proto::units::{parse_address, parse_span};

pub use self::averaging::{Allreduce, Evict, StepCommand, Steps};
pub use self::cluster::{ClusterCommand, LocalCommand};
pub use self::data::{DataCommand, DataJob, JobCommand, Manner};
pub use self::graph::{GraphCommand, GraphFormat, GraphSet};
pub use self::serve::{Generate, ServeCommand, ServeStart, Servers};
pub use self::store::{StoreCommand, StoreEnd, StoreOpen};
pub use self::train::{SaveModel, TrainCommand};
pub use self::watching::{
    Alarm, Condition, Events, Heat, Logs, Named, NodeCommand, Replay, Snapshot,
};
use crate::link::Kept;
use crate::ui::Palette;

/// Watch and steer a zwerm cluster. With no command, this opens the terminal UI.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Exit status: 0 done, 1 failed, 2 wrong usage, 3 unhealthy, 4 denied, 5 timed out, 6 unreachable.

New here? Try `zwerm demo`."
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The cluster and who you are in it [env: ZWERM_CONTEXT; default: ~/.config/zwerm/context.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub context: Option<PathBuf>,
    /// Use this agent's socket instead: it shows the cluster, and commands that node [env: ZWERM_AGENT]
    #[arg(long, global = true, value_name = "SOCKET", conflicts_with = "context")]
    pub agent: Option<PathBuf>,
    /// Dial only this address, such as the near end of `ssh -L`
    #[arg(long, global = true, value_name = "HOST:PORT", conflicts_with = "agent", value_parser = parse_address)]
    pub connect: Option<String>,
    /// Print one JSON document, or one a line for a stream
    #[arg(long, global = true)]
    pub json: bool,
    /// Answer yes to any question
    #[arg(long, short, global = true)]
    pub yes: bool,
    /// Refuse whatever would change anything
    #[arg(long, global = true, env = "ZWERM_READ_ONLY", hide_env_values = true, value_parser = clap::builder::FalseyValueParser::new())]
    pub read_only: bool,
    /// Colours for the terminal's background [default: by NO_COLOR and COLORFGBG, or dark]
    #[arg(long, global = true, env = "ZWERM_THEME", hide_env_values = true)]
    pub theme: Option<Palette>,
    /// Draw in ASCII [default: unless the locale is UTF-8]
    #[arg(long, global = true)]
    pub ascii: bool,
    #[arg(skip)]
    pub kept: Option<Kept>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a local cluster that trains and serves a small model, with the console on top
    #[command(after_help = "Example:\n  zwerm demo --nodes 4")]
    Demo {
        #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..=32))]
        nodes: u16,
        /// Print the results and exit
        #[arg(long)]
        headless: bool,
    },
    /// Say whether the cluster is healthy; exits 3 if it is not
    #[command(after_help = "Example:\n  zwerm status --json")]
    Status,
    /// Say what is wrong, and whom the cluster is waiting for
    #[command(after_help = "Example:\n  zwerm why")]
    Why,
    /// Test the ways between nodes, and their clocks, versions, limits and libtorch; exits 3 if one fails
    #[command(after_help = "Example:\n  zwerm doctor")]
    Doctor,
    /// List the nodes
    #[command(after_help = "Example:\n  zwerm nodes --json")]
    Nodes,
    /// Show, drain, resume or forget a node
    #[command(subcommand)]
    Node(NodeCommand),
    /// Print heatmaps of links, traffic and rounds
    Heat(Heat),
    /// List the members of runs, with their links and their share of the work
    #[command(after_help = "Example:\n  zwerm members --run gpt")]
    Members {
        /// Only those of this run
        #[arg(long, value_name = "R")]
        run: Option<RunName>,
    },
    /// Show the timeline: what happened on every node, and who gave which command
    Events(Events),
    /// Show an agent's own log
    Logs(Logs),
    /// List, trigger, cancel or change steps
    #[command(subcommand)]
    Step(StepCommand),
    /// Have a run go on without a member whose trainer hangs
    Evict(Evict),
    /// Start an all-reduce: of a run, of files, or as a network test
    Allreduce(Allreduce),
    /// Show or set the graph on which a run's members mix with their neighbours
    #[command(subcommand)]
    Graph(GraphCommand),
    /// List training runs, or start and stop the built-in trainer
    #[command(subcommand)]
    Train(TrainCommand),
    /// Serve a language model's blocks across nodes
    #[command(subcommand)]
    Serve(ServeCommand),
    /// Have a served model answer a prompt
    #[command(
        after_help = "Example:\n  zwerm generate Qwen/Qwen3-8B --prompt 'Why is the sky blue?'"
    )]
    Generate(Generate),
    /// Convert, shuffle, merge, scatter and inspect datasets, here or on nodes
    #[command(subcommand)]
    Data(DataCommand),
    /// List, follow or cancel the jobs of the agents
    #[command(subcommand)]
    Job(JobCommand),
    /// Open and inspect the stores at which PyTorch and CuPy jobs meet
    #[command(subcommand)]
    Store(StoreCommand),
    /// Wait for a condition
    #[command(after_help = "Example:\n  zwerm wait --for nodes=4 --timeout 30s")]
    Wait {
        /// nodes=N (at least N are up), healthy, job=ID, or serving=MODEL (every block has a server)
        #[arg(long = "for", value_name = "CONDITION", value_parser = watching::parse_condition)]
        condition: Condition,
        #[arg(long, value_name = "T", default_value = "10m", value_parser = parse_span)]
        timeout: Duration,
    },
    /// Wake someone when a finding opens or clears, or no agent answers
    Watch(Alarm),
    /// Run a file of commands over one connection, and stop at the first that fails
    #[command(after_help = "\
It has a command a line, quoted as in a shell; # starts a comment. All are checked before one is run.

Example:
  zwerm script nightly.zwerm --yes")]
    Script {
        /// Or - for standard input
        file: PathBuf,
    },
    /// Print a screen of the terminal UI as text
    Snapshot(Snapshot),
    /// Record what the terminal UI would show, until Ctrl-C
    #[command(
        after_help = "It grows by a few kilobytes a second for each busy node.\n\nExample:\n  zwerm record night.jsonl --for 12h"
    )]
    Record {
        file: PathBuf,
        /// End after this long
        #[arg(long = "for", value_name = "T", value_parser = parse_span)]
        length: Option<Duration>,
    },
    /// Play a recording in the terminal UI, with pause, seek and speed
    Replay(Replay),
    /// Make a cluster, invite nodes and people to it, and revoke them
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Start or stop a cluster on this machine
    #[command(subcommand)]
    Local(LocalCommand),
    /// Print the completions for a shell
    #[command(
        after_help = "Example:\n  zwerm completions bash > ~/.local/share/bash-completion/completions/zwerm"
    )]
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command
    #[command(after_help = "Example:\n  zwerm man ~/.local/share/man/man1")]
    Man { folder: Option<PathBuf> },
}

impl Command {
    /// Whether it may change something without asking an agent.
    pub fn changes_this_machine(&self) -> bool {
        match self {
            Self::Data(DataCommand::Job(job)) => !matches!(**job, DataJob::Verify(_)),
            Self::Cluster(ClusterCommand::List) => false,
            Self::Cluster(_) | Self::Local(_) | Self::Demo { .. } => true,
            _ => false,
        }
    }
}

/// The words of a line as a shell would take them, without a leading `zwerm`. `None` if a quote
/// is open.
pub fn split(line: &str) -> Option<Vec<String>> {
    let mut words = shlex::split(line)?;
    words.drain(..usize::from(words.first().is_some_and(|word| word == "zwerm")));
    Some(words)
}

/// What was wrong with a line, in one line and without the usage.
pub fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default();
    let words = cause.trim_start_matches("error: ").split_whitespace();
    words.collect::<Vec<_>>().join(" ")
}

/// For the enums of other crates, which know nothing of clap.
fn among<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name)).map(move |given| {
        all.into_iter()
            .find(|one| name(*one) == given)
            .unwrap_or(all[0])
    })
}
