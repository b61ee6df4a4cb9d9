//! The arguments of `zwerm step`, `zwerm evict` and `zwerm allreduce`.

use clap::{ArgGroup, Args, Subcommand};
use zwerm_core::cluster::{Duration, MemberName, NodeName, RunName, StepId};
use zwerm_proto::units::{parse_size, parse_span};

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
        scheduled_in: Option<Duration>,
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
#[command(after_help = "\
The trainer's process is left alone, and rejoins if it steps again. For a trainer that has crashed,
this clears the finding.

Example:
  zwerm evict --run gpt n5")]
pub struct Evict {
    #[arg(long, value_name = "R")]
    pub run: RunName,
    /// As `zwerm members` shows them
    #[arg(value_name = "MEMBER", required = true)]
    pub members: Vec<MemberName>,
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
    pub timeout: Option<Duration>,
    /// Print the job's id and return; `zwerm wait --for job=ID` follows it
    #[arg(long)]
    pub detach: bool,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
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
