//! `zwerm`: the console. With no command it opens the terminal UI; with one it is for scripts.

mod cli;
mod commands;
mod context;
mod graph_facts;
mod heat;
mod invitations;
mod link;
mod orders;
mod output;
mod recording;
mod show;
mod stream;
mod ui;

use std::process::ExitCode;

use clap::Parser;
use zwerm_core::cluster::redact;
use zwerm_proto::{Failure, FailureKind};

fn main() -> ExitCode {
    let cli = cli::Cli::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            output::error_document(&FailureKind::Usage.because(error.render()));
        }
        if let std::borrow::Cow::Owned(text) = redact(&error.render().to_string()) {
            eprint!("{text}");
            std::process::exit(error.exit_code());
        }
        error.exit()
    });
    let json = cli.global.json;
    output::end_with_console();
    // The worker reads and decodes what agents send, so that a large cluster state never delays a key.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(commands::run(cli));
        // A name that is still being looked up must not delay the exit.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        let failure = Failure::from_chain(error.as_ref());
        output::failure(&failure, json);
        ExitCode::from(failure.kind.exit_status())
    })
}
