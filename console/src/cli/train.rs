//! The arguments of `zwerm train`.

use clap::{Args, Subcommand};
use zwerm_core::cluster::{Duration, NodeName, RunName};
use zwerm_proto::units::parse_span;

#[derive(Subcommand)]
pub enum TrainCommand {
    /// List the runs that train, with their loss, pace and joiners, and the built-in trainers
    #[command(after_help = "Example:\n  zwerm train list --run sums")]
    List {
        /// Only this run
        #[arg(long, value_name = "R")]
        run: Option<RunName>,
        /// Also the runs that have ended or stopped, and the checkpoints that the agents keep
        #[arg(long)]
        all: bool,
    },
    /// Write a run's shared model as safetensors, whether it is running or has ended
    #[command(after_help = "Example:\n  zwerm train save gpt models/gpt --node gpu1")]
    Save(SaveModel),
    /// Delete the checkpoints and the loss history of a run, so that its name starts afresh
    #[command(after_help = "Example:\n  zwerm train forget gpt")]
    Forget {
        run: RunName,
        /// Only the states that the run has gone on without
        #[arg(long)]
        set_aside: bool,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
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
        sync_every: Duration,
    },
    /// Have the built-in trainers save their checkpoints and end
    #[command(after_help = "Example:\n  zwerm train stop --run sums")]
    Stop(Trainers),
}

#[derive(Args)]
pub struct SaveModel {
    pub run: RunName,
    /// The folder, which is made if need be
    pub dir: String,
    /// Write it on that node, under its data.roots [default: on this machine]
    #[arg(long, value_name = "NODE")]
    pub node: Option<NodeName>,
    /// Take the newest checkpoint, and do not wait for a trainer's next step
    #[arg(long)]
    pub checkpoint: bool,
    /// Take the newest of the states that the run has gone on without
    #[arg(long, conflicts_with = "checkpoint")]
    pub set_aside: bool,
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
