//! `zwermd`: the headless agent, one for each node.

mod agent;
mod averaging;
mod clock;
mod cluster;
mod console;
mod drain;
mod events;
mod hardware;
mod jobs;
mod logbook;
mod logs;
mod memory;
mod metrics;
mod probes;
mod serving;
mod settings;
mod sharing;
mod socket;
mod state;
mod stores;
mod stream;
mod training;
mod vigil;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use zwerm_proto::Failure;

use crate::settings::Settings;

/// The zwerm agent. Run one on each node.
///
/// Settings come from these flags, then from ZWERM_* variables (ZWERM_JOIN, ZWERM_LOG_LEVEL), then
/// from the TOML file.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  zwermd --name gpu1 --join \"$TOKEN\""
)]
struct Flags {
    /// Settings file [default: ~/.config/zwerm/agent.toml, if there is one]
    #[arg(long, value_name = "FILE", env = "ZWERM_CONFIG", hide_env = true)]
    config: Option<PathBuf>,
    /// This node's name, fixed at its first start [default: the host name]
    #[arg(long, value_name = "N")]
    name: Option<String>,
    /// Holds its key, its peers and agent.sock [default: ~/.local/state/zwerm/HOST]
    #[arg(long, value_name = "D")]
    state_dir: Option<String>,
    /// Its one port [default: 0.0.0.0:7411]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Where others should dial it, if that is not where they see it
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// From `zwerm cluster invite --role node`; needed for the first start only
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// Any other setting, such as log.level=debug
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Stop when standard input ends, so as not to outlive the program that started it
    #[arg(long)]
    tether: bool,
}

fn main() -> ExitCode {
    match run(Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let failure = Failure::from_chain(error.as_ref());
            eprintln!("{}", failure.report());
            ExitCode::from(failure.kind.exit_status())
        }
    }
}

fn run(flags: Flags) -> anyhow::Result<()> {
    let named = [
        ("name", flags.name),
        ("state_dir", flags.state_dir),
        ("listen", flags.listen),
        ("advertise", flags.advertise),
        ("join", flags.join),
    ];
    let named = named
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let settings = Settings::load(flags.config.as_deref(), variables, &flags.set, named)?;
    logs::start(settings.log_level);
    agent::run(settings, flags.tether)
}
