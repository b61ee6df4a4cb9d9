//! `zwerm record`: writes what the console receives to a file, for `zwerm replay`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use zwerm_core::cluster::Duration;
use zwerm_proto::units::parse_duration;

use crate::client::{Incoming, Session, Subscription};
use crate::options::GlobalOptions;
use crate::output;
use crate::recording::Recorder;

/// Record what the terminal UI would show, until Ctrl-C
#[derive(Args)]
#[command(
    after_help = "It grows by a few kilobytes a second for each busy node.\n\n\
                  Example:\n  zwerm record night.jsonl --for 12h"
)]
pub struct Record {
    file: PathBuf,
    /// End after this long
    #[arg(long = "for", value_name = "T", value_parser = parse_duration)]
    length: Option<Duration>,
}

impl Record {
    /// Appends each update from the agent to the file, until `--for` has passed or a signal comes.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let path = &self.file;
        if path.metadata().is_ok_and(|file| file.len() > 0) {
            global.confirm(&format!("replace {}", path.display()))?;
        }
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let Session {
            mut connection,
            cluster_state,
        } = Session::begin(global.connection(Subscription::Events)?).await?;
        let began = Instant::now();
        let cannot_write = || format!("cannot write {}", path.display());
        let mut recorder = Recorder::create(path).with_context(cannot_write)?;
        recorder
            .add(Duration::ZERO, Incoming::ClusterState(cluster_state))
            .with_context(cannot_write)?;
        if self.length.is_none() {
            output::note(format!("Recording to {}; Ctrl-C ends it.", path.display()));
        }
        let length = self.length.unwrap_or(Duration::MAX);
        let mut end = std::pin::pin!(tokio::time::sleep(length.into()));
        let mut was_lost = false;
        loop {
            let incoming = tokio::select! {
                incoming = connection.next_raw() => incoming,
                () = &mut end => break,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            // Each failed attempt to reconnect gives a `Lost`. Only the first is recorded.
            let is_lost = matches!(incoming, Incoming::Lost(_));
            if !(is_lost && was_lost) {
                recorder
                    .add(began.elapsed().into(), incoming)
                    .with_context(cannot_write)?;
            }
            was_lost = is_lost;
        }
        let seconds = Duration::from(began.elapsed());
        match global.json {
            true => {
                output::print_json(json!({ "file": path.to_string_lossy(), "seconds": seconds }))
            }
            false => output::line(format!("recorded {seconds} in {}", path.display())),
        }
        Ok(())
    }
}
