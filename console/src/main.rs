//! `zwerm`: the console. With no command it opens the terminal UI; with one it is for scripts.
//!
//! Start at `Cli::run` in `cli`, which leads to one of the `commands` or to the `ui`. Both talk to
//! agents through `client`, and turn an operator's wish into requests through `operation`.
//! `docs/glossary.md` has the terms.

mod cli;
mod client;
mod commands;
mod demo;
mod graph_metrics;
mod heatmap;
mod local_cluster;
mod operation;
mod options;
mod output;
mod recording;
mod show;
mod theme;
mod ui;

use std::borrow::Cow;
use std::process::ExitCode;

use clap::Parser;
use zwerm_core::cluster::redact;
use zwerm_proto::{Failure, FailureKind};

use crate::cli::Cli;

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| exit_with_usage(&error));
    let json = cli.global.json;
    output::die_with_parent_ui();
    run(cli).unwrap_or_else(|error| {
        let failure = Failure::from_chain(error.as_ref());
        output::failure(&failure, json);
        ExitCode::from(failure.kind.exit_status())
    })
}

/// Runs the command on a new async runtime, and returns its exit status.
fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    // The worker thread decodes what agents send, so that a large cluster never delays the handling
    // of a key press.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let result = runtime.block_on(cli.run());
    // A DNS lookup that is still running must not delay the exit.
    runtime.shutdown_background();
    result
}

/// Prints clap's help, version or error. A token that the error would repeat is redacted.
fn exit_with_usage(error: &clap::Error) -> ! {
    if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
        output::error_document(&FailureKind::Usage.because(error.render()));
    }
    if let Cow::Owned(redacted) = redact(&error.render().to_string()) {
        eprint!("{redacted}");
        std::process::exit(error.exit_code());
    }
    error.exit()
}
