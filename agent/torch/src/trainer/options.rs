//! The command line of the built-in trainer.

use std::path::PathBuf;

use clap::Args;
use zwerm_core::cluster::{Duration, RunName};
use zwerm_proto::units::parse_duration;

#[derive(Args)]
pub struct TrainOptions {
    /// The socket of this machine's agent
    #[arg(long, value_name = "SOCKET", env = "ZWERM_AGENT")]
    pub agent: PathBuf,
    #[arg(long, value_name = "R")]
    pub run: RunName,
    /// cpu, or cuda:N
    #[arg(long, value_name = "D", default_value = "cpu")]
    pub device: String,
    /// The checkpoint's folder. It resumes from one that is there
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// A dataset of sums [default: it makes up its own]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Its place among those who share the dataset
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rank: u64,
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub world_size: u64,
    /// End after this round
    #[arg(long, value_name = "N")]
    pub rounds: Option<u64>,
    /// The time from one round to the next
    #[arg(long, value_name = "T", default_value = "1s", value_parser = parse_duration)]
    pub sync_every: Duration,
    /// Save and end when standard input does
    #[arg(long)]
    pub tether: bool,
}
