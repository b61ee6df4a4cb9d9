//! `zwerm-torch`: the worker. An agent starts one for each device, and restarts it if it dies.

mod cuda;
mod devices;
mod head;
mod link;
mod model;
mod recovery;
mod serving;
mod source;
mod system;
mod trainer;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};
use zwerm_core::cluster::{Duration, RunName};
use zwerm_proto::Failure;
use zwerm_proto::units::parse_span;

use self::devices::Device;

/// The zwerm worker. An agent starts it: see `zwerm train start` and `zwerm serve start`.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Print as JSON the devices that can be used, and why a GPU cannot
    Devices,
    /// Try one GPU, and print why it cannot be used
    #[command(hide = true)]
    Probe(On),
    /// Train a small language model on sums, as a member of a run
    Train(Train),
    /// Serve a model's blocks, as the agent on standard input says
    Serve(On),
    /// Turn prompts into rows and rows into tokens, as the agent on standard input says
    Head(On),
}

#[derive(Args)]
struct On {
    /// cpu, cuda:N or a GPU's UUID
    #[arg(long, value_name = "D")]
    device: String,
}

#[derive(Args)]
struct Train {
    /// The socket of this machine's agent
    #[arg(long, value_name = "SOCKET", env = "ZWERM_AGENT")]
    agent: PathBuf,
    #[arg(long, value_name = "R")]
    run: RunName,
    /// cpu, or cuda:N
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: String,
    /// The checkpoint's folder. It resumes from one that is there
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A dataset of sums [default: it makes up its own]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Its place among those who share the dataset
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u64,
    #[arg(long, value_name = "N", default_value_t = 1)]
    world_size: u64,
    /// End after this round
    #[arg(long, value_name = "N")]
    rounds: Option<u64>,
    /// The time from one round to the next
    #[arg(long, value_name = "T", default_value = "1s", value_parser = parse_span)]
    sync_every: Duration,
    /// Save and end when standard input does
    #[arg(long)]
    tether: bool,
}

fn main() -> ExitCode {
    #[allow(unsafe_code)]
    // SAFETY: no thread has been started.
    unsafe {
        devices::number_by_bus();
    }
    recovery::end_on_panics();
    let result = match Command::parse() {
        Command::Devices => serde_json::to_string(&devices::survey())
            .map(|json| println!("{json}"))
            .map_err(Into::into),
        Command::Train(options) => trainer::run(options),
        Command::Probe(on) => Device::try_open(&on.device)
            .map(drop)
            .inspect_err(|error| println!("{error:#}")),
        Command::Serve(on) => serving::run(Device::open(&on.device)),
        Command::Head(on) => head::run(Device::open(&on.device)),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    let failure = Failure::from_chain(error.as_ref());
    eprintln!("{}", failure.report());
    ExitCode::from(failure.kind.exit_status())
}
