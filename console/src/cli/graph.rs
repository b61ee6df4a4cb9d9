//! The arguments of `zwerm graph`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use zwerm_core::cluster::RunName;
use zwerm_core::sharing::{Kind, MAX_VERTICES};

use super::among;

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
    #[arg(long, group = "what", value_parser = among(Kind::ALL, Kind::as_str))]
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
