//! `zwermd`: the headless agent, one for each node.
//!
//! This file reads the flags and the settings, and calls `agent::run`. The layers, from the bottom
//! up, are `node` (this machine), `cluster` (the other nodes), `services` (the work) and `api`
//! (incoming requests). `host` installs an agent for `zwerm up`.

mod agent;
mod api;
mod cluster;
mod host;
mod node;
mod services;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use clap::{CommandFactory, Parser, Subcommand};
use zwerm_core::cluster::{count, redact};
use zwerm_local::paths;
use zwerm_proto::Failure;

use crate::node::settings::Settings;
use crate::node::state::StateDir;
use crate::node::supervisor::{keeper, libtorch};

/// The zwerm agent. Run one on each node.
///
/// Settings come from these flags, then from ZWERM_* variables (ZWERM_JOIN, ZWERM_LOG_LEVEL), then
/// from the TOML file.
#[derive(Parser)]
#[command(
    version,
    disable_help_subcommand = true,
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
    /// Its one port [default: 7411, on every IPv4 and IPv6 address]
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
    #[command(subcommand)]
    tool: Option<Tool>,
}

#[derive(Subcommand)]
enum Tool {
    /// Fetch the libtorch that the worker needs from PyPI, and print where it is
    FetchLibtorch {
        /// [default: cuda if there is an NVIDIA driver]
        build: Option<libtorch::Build>,
    },
    /// Stop the tasks that a stopped agent has left running
    StopTasks {
        #[arg(value_name = "STATE_DIR")]
        state_dir: PathBuf,
    },
    /// Install and run an agent for `zwerm up`
    #[command(subcommand, hide = true)]
    Host(host::Command),
    /// Keep one process of a task; only an agent runs this
    #[command(hide = true)]
    Keep { folder: PathBuf },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
}

fn main() -> ExitCode {
    let mut flags = Flags::try_parse().unwrap_or_else(|error| {
        // The error may quote a token, which must not be printed.
        if let std::borrow::Cow::Owned(text) = redact(&error.render().to_string()) {
            eprint!("{text}");
            std::process::exit(error.exit_code());
        }
        error.exit()
    });
    let result = match flags.tool.take() {
        Some(tool) => run_tool(tool),
        None => run(flags),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let failure = Failure::from_chain(error.as_ref());
            eprintln!("{}", failure.report());
            ExitCode::from(failure.kind.exit_status())
        }
    }
}

/// Runs a subcommand in place of the agent.
fn run_tool(tool: Tool) -> anyhow::Result<()> {
    let mut text = Vec::new();
    match tool {
        Tool::FetchLibtorch { build } => {
            let folder = libtorch::fetch(build.unwrap_or_else(libtorch::Build::for_this_machine))?;
            writeln!(text, "{}", folder.display())?;
        }
        Tool::StopTasks { state_dir } => {
            if !state_dir.join(paths::LOCK).exists() {
                bail!(Failure::usage(format!(
                    "{} is no state folder",
                    state_dir.display()
                )));
            }
            let is_shared = false;
            let stopped = services::tasks::stop_all(
                &StateDir::lock(&std::path::absolute(state_dir)?, is_shared)?.into(),
            )?;
            writeln!(text, "stopped {}", count(stopped, "task"))?;
        }
        Tool::Host(command) => return command.run(),
        Tool::Keep { folder } => return keeper::run(&folder),
        Tool::Completions { shell } => {
            clap_complete::generate(shell, &mut Flags::command(), "zwermd", &mut text)
        }
        Tool::Man => clap_mangen::Man::new(Flags::command()).render(&mut text)?,
    }
    Ok(std::io::stdout().write_all(&text)?)
}

/// Loads the settings, and runs the agent.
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
    node::logs::start(settings.log_level);
    agent::run(settings, flags.tether)
}
