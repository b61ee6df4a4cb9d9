//! The command line.

mod data;
mod serve;
mod store;
#[cfg(test)]
mod tests;
mod watching;

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use zwerm_core::cluster::{JobId, ModelName, NodeName, Role, RunName, Span, StepId};
use zwerm_core::sharing::{Kind, MAX_VERTICES};
use zwerm_proto::units::{parse_address, parse_size, parse_span};

pub use self::data::{DataCommand, DataJob, JobCommand, Manner};
pub use self::serve::{Generate, ServeCommand, ServeStart, Servers};
pub use self::store::{StoreCommand, StoreEnd, StoreOpen};
pub use self::watching::{Alarm, Events, Heat, Logs, Named, NodeCommand, Replay, Snapshot};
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
        #[arg(long = "for", value_name = "CONDITION", value_parser = parse_condition)]
        condition: Condition,
        #[arg(long, value_name = "T", default_value = "10m", value_parser = parse_span)]
        timeout: Span,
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
        length: Option<Span>,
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
            Self::Data(DataCommand::Job(job)) => !matches!(job, DataJob::Verify(_)),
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

#[derive(Subcommand)]
pub enum StepCommand {
    /// List the steps under way
    #[command(after_help = "Example:\n  zwerm step list --all --run gpt")]
    List {
        /// Add those that ended recently
        #[arg(long)]
        all: bool,
        /// Only those of this run
        #[arg(long, value_name = "R")]
        run: Option<RunName>,
    },
    /// Let waiting steps start their exchange
    #[command(after_help = "Example:\n  zwerm step trigger --run gpt")]
    Trigger(Steps),
    /// Cancel steps; their groupmates go on without them
    #[command(after_help = "Example:\n  zwerm step cancel n2:1:17 --yes")]
    Cancel(Steps),
    /// Change a step whose exchange has not begun
    #[command(group(ArgGroup::new("change").required(true).multiple(true)))]
    #[command(after_help = "Example:\n  zwerm step set n2:1:17 --weight 32")]
    Set {
        id: StepId,
        #[arg(long, value_name = "W", group = "change", allow_hyphen_values = true, value_parser = parse_weight)]
        weight: Option<f64>,
        /// When its member expects to be ready
        #[arg(long, value_name = "T", group = "change", value_parser = parse_span)]
        scheduled_in: Option<Span>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct Steps {
    /// As `zwerm step list` shows them
    #[arg(value_name = "ID", group = "which")]
    pub ids: Vec<StepId>,
    /// Every step under way in this run
    #[arg(long, value_name = "R", group = "which")]
    pub run: Option<RunName>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true)), after_help = "\
Paths are on each node, under its data.roots; a relative one starts at the first root.

Examples:
  zwerm allreduce --probe 100MB
  zwerm allreduce --file '{node}/model.safetensors' --out '{node}/mean.safetensors'")]
pub struct Allreduce {
    /// Ask this run's trainers to average at their next safe point; it returns at once
    #[arg(long, value_name = "R", group = "what", conflicts_with_all = ["nodes", "timeout", "detach"])]
    pub run: Option<RunName>,
    /// Average each node's safetensors file; {node} stands for its name
    #[arg(long, value_name = "F", group = "what", requires = "out")]
    pub file: Option<String>,
    /// Where each node writes the mean
    #[arg(long, value_name = "O", conflicts_with_all = ["run", "probe"])]
    pub out: Option<String>,
    /// Average this much generated data, and check every value
    #[arg(long, value_name = "SIZE", group = "what", value_parser = parse_probe)]
    pub probe: Option<u64>,
    /// The nodes that take part [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',', num_args = 1..)]
    pub nodes: Vec<NodeName>,
    /// Give up after this long [default: after 10m without progress]
    #[arg(long, value_name = "T", value_parser = parse_span)]
    pub timeout: Option<Span>,
    /// Print the job's id and return; `zwerm wait --for job=ID` follows it
    #[arg(long)]
    pub detach: bool,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Subcommand)]
pub enum GraphCommand {
    /// Set a run's graph, before its trainers come or while they run
    Set(GraphSet),
    /// Show a run's graph, its members, and how far apart their models are
    #[command(after_help = "Example:\n  zwerm graph show --run g --format dot")]
    Show {
        #[arg(long, value_name = "R")]
        run: RunName,
        /// Print only the graph, for Graphviz or as a file of edges
        #[arg(long, value_enum)]
        format: Option<GraphFormat>,
    },
    /// List the runs that have a graph, or members that mix
    #[command(after_help = "Example:\n  zwerm graph list")]
    List,
    /// Forget a run's graph; its members then form a ring
    #[command(after_help = "Example:\n  zwerm graph clear --run g")]
    Clear {
        #[arg(long, value_name = "R")]
        run: RunName,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true)), after_help = "\
Examples:
  zwerm graph set --run g --kind regular --degree 3 --dry-run
  zwerm graph set --run g --file lab.edges")]
pub struct GraphSet {
    #[arg(long, value_name = "R")]
    pub run: RunName,
    /// On this machine: two vertices a line, or if it ends in .adj, a line for each vertex
    #[arg(long, value_name = "F", group = "what", conflicts_with_all = ["degree", "seed", "size"])]
    pub file: Option<PathBuf>,
    /// Drawn on the members that there are; changing is a new regular graph each round
    #[arg(long, group = "what", value_parser = kinds())]
    pub kind: Option<Kind>,
    /// For regular, small-world and changing [default: 4]
    #[arg(long, value_name = "D", value_parser = clap::value_parser!(u32).range(2..i64::from(MAX_VERTICES)))]
    pub degree: Option<u32>,
    /// For regular, small-world and changing [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// How many members the first round waits for [default: until none has come for 3s]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_VERTICES)))]
    pub size: Option<u32>,
    /// Only give the new graph's spectral gap, diameter and cut vertices
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GraphFormat {
    Dot,
    Edges,
}

#[derive(Subcommand)]
pub enum TrainCommand {
    /// List the runs that train, with their loss, pace and joiners, and the built-in trainers
    #[command(after_help = "Example:\n  zwerm train list --run sums")]
    List {
        /// Only this run
        #[arg(long, value_name = "R")]
        run: Option<RunName>,
    },
    /// Train a small language model on sums; returns when every node does
    #[command(after_help = "Example:\n  zwerm train start --run sums --rounds 120")]
    Start {
        #[command(flatten)]
        trainers: Trainers,
        /// Each node's checkpoint, under its data.roots; {node} stands for its name [default: {node}/R]
        #[arg(long, value_name = "DIR")]
        out: Option<String>,
        /// A dataset of sums, which the nodes share out unless the path has {node} [default: made-up ones]
        #[arg(long, value_name = "DIR")]
        data: Option<String>,
        /// End after this round [default: never]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        rounds: Option<u64>,
        /// The time from one round to the next
        #[arg(long, value_name = "T", default_value = "1s", value_parser = parse_span)]
        sync_every: Span,
    },
    /// Have the built-in trainers save their checkpoints and end
    #[command(after_help = "Example:\n  zwerm train stop --run sums")]
    Stop(Trainers),
}

#[derive(Args)]
pub struct Trainers {
    #[arg(long, value_name = "R")]
    pub run: RunName,
    /// [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',', num_args = 1..)]
    pub nodes: Vec<NodeName>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Make a new authority and an operator's context; needs no running agent
    #[command(after_help = "Example:\n  zwerm cluster init lab --address gpu1:7411 gpu2:7411")]
    Init {
        #[arg(value_parser = parse_cluster_name)]
        name: String,
        /// Where one or more of the agents will be
        #[arg(long, value_name = "HOST:PORT", required = true, num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
        address: Vec<String>,
    },
    /// Print a token that admits any number of nodes or people; needs no running agent
    #[command(after_help = "Example:\n  zwerm cluster invite --role node --expires 1d")]
    Invite {
        #[arg(long, value_enum)]
        role: RoleArgument,
        /// How long it can be used to join; whoever has joined stays
        #[arg(long, value_name = "T", default_value = "7d", value_parser = parse_span)]
        expires: Span,
        /// Where its holders should dial [default: the addresses given to init]
        #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
        address: Vec<String>,
    },
    /// Write a context for a second person
    #[command(after_help = "Example:\n  zwerm cluster join \"$TOKEN\" --name ada")]
    Join {
        token: String,
        /// The name shown beside your commands [default: your user name]
        #[arg(long, value_name = "N")]
        name: Option<NodeName>,
    },
    /// List the nodes and people that hold a key, and the invitations
    #[command(after_help = "Example:\n  zwerm cluster list")]
    List,
    /// Shut out a node, a person, or an invitation and all who came in on it, for good
    #[command(after_help = "Example:\n  zwerm cluster revoke n2 --dry-run")]
    Revoke {
        /// A name or a key, as `zwerm cluster list` shows them, or a token
        what: String,
        /// Only say who would be shut out
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
pub enum LocalCommand {
    /// Start agents n0, n1, ... on loopback, or restart those that died
    #[command(after_help = "Example:\n  zwerm local up --dir /tmp/lab --nodes 4")]
    Up {
        #[arg(long, value_name = "D")]
        dir: PathBuf,
        /// [default: as many as before, or 4]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
        nodes: Option<u16>,
        /// A setting for the agents, kept for later starts
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
    },
    /// Stop its agents; the folder stays
    #[command(after_help = "Example:\n  zwerm local down --dir /tmp/lab")]
    Down {
        #[arg(long, value_name = "D")]
        dir: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoleArgument {
    Node,
    Operator,
    Viewer,
}

impl From<RoleArgument> for Role {
    fn from(role: RoleArgument) -> Self {
        match role {
            RoleArgument::Node => Self::Node,
            RoleArgument::Operator => Self::Operator,
            RoleArgument::Viewer => Self::Viewer,
        }
    }
}

#[derive(Clone)]
pub enum Condition {
    Nodes(usize),
    Healthy,
    Job(JobId),
    Serving(ModelName),
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.map(Kind::as_str)).map(|name| {
        let named = Kind::ALL.into_iter().find(|kind| kind.as_str() == name);
        named.unwrap_or(Kind::Unknown)
    })
}

fn parse_condition(text: &str) -> Result<Condition, String> {
    let condition = match text.split_once('=') {
        None if text == "healthy" => Some(Condition::Healthy),
        Some(("nodes", number)) => number.parse().ok().map(Condition::Nodes),
        Some(("job", id)) => id.parse().ok().map(Condition::Job),
        Some(("serving", model)) => serve::parse_model(model).ok().map(Condition::Serving),
        _ => None,
    };
    condition.ok_or_else(|| "expected nodes=N, healthy, job=ID or serving=MODEL".to_owned())
}

fn parse_weight(text: &str) -> Result<f64, String> {
    let weight = text
        .parse()
        .ok()
        .filter(|weight: &f64| weight.is_finite() && *weight >= 0.0);
    weight.ok_or_else(|| "a weight must be a finite number, and not negative".to_owned())
}

fn parse_probe(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text)?;
    (bytes > 0)
        .then_some(bytes)
        .ok_or_else(|| "a probe needs at least one byte".to_owned())
}

fn parse_cluster_name(text: &str) -> Result<String, String> {
    let plain = (1..=64).contains(&text.len()) && zwerm_core::cluster::clean(text) == text;
    plain
        .then(|| text.to_owned())
        .ok_or_else(|| "use 1 to 64 bytes of printable text".to_owned())
}
