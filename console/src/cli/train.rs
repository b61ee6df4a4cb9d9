//! The arguments of `zwerm train`.

use clap::{Args, Subcommand};
use zwerm_core::cluster::{NodeName, RunName, Span};
use zwerm_proto::units::parse_span;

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
