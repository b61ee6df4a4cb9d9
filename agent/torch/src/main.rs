//! `zwerm-torch`: the worker, which is the only program that links libtorch. An agent starts one
//! for each device, and restarts it if it dies.
//!
//! A worker has one of three roles. A server ([`serving`]) runs a span of a model's transformer
//! blocks. A [`head`] tokenizes, embeds and samples. The built-in [`trainer`] trains a toy model.
//!
//! Throughout the crate, a *row* is the hidden state of one token.

mod agent_socket;
mod cuda;
mod devices;
mod head;

mod model;
mod recovery;
mod serving;
mod source;
mod system;
mod trainer;

use std::process::ExitCode;

use clap::{Args, Parser};

use zwerm_proto::Failure;

use self::devices::Device;
use self::trainer::TrainOptions;

/// The zwerm worker. An agent starts it: see `zwerm train start` and `zwerm serve start`.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Print as JSON the devices that can be used, and why a GPU cannot
    Devices,
    /// Try one GPU, and print why it cannot be used
    #[command(hide = true)]
    Probe(DeviceArgs),
    /// Train a small language model on sums, as a member of a run
    Train(TrainOptions),
    /// Serve a model's blocks, as the agent on standard input says
    Serve(DeviceArgs),
    /// Turn prompts into rows and rows into tokens, as the agent on standard input says
    Head(DeviceArgs),
}

#[derive(Args)]
struct DeviceArgs {
    /// cpu, cuda:N or a GPU's UUID
    #[arg(long, value_name = "D")]
    device: String,
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Devices => {
            println!("{}", serde_json::to_string(&devices::survey())?);
            Ok(())
        }
        Command::Train(options) => trainer::run(options),
        Command::Probe(args) => {
            let result = Device::try_open(&args.device);
            if let Err(error) = &result {
                // `devices::survey` reads the cause from standard output.
                println!("{error:#}");
            }
            result.map(drop)
        }
        Command::Serve(args) => serving::run(Device::open(&args.device)),
        Command::Head(args) => head::run(Device::open(&args.device)),
    }
}

fn main() -> ExitCode {
    #[allow(unsafe_code)]
    // SAFETY: no thread has been started.
    unsafe {
        devices::order_gpus_by_pci_bus();
    }
    recovery::exit_on_panic();
    let Err(error) = run(Command::parse()) else {
        return ExitCode::SUCCESS;
    };
    let failure = Failure::from_chain(error.as_ref());
    eprintln!("{}", failure.report());
    ExitCode::from(failure.kind.exit_status())
}
