//! `zwerm replay`: plays a recording in the UI, or prints its events and findings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory};
use jiff::tz::TimeZone;
use serde_json::json;
use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{ClusterState, Finding, diagnose};
use zwerm_proto::units::parse_duration;

use super::Cli;
use crate::client::Incoming;
use crate::commands::events::print_event;
use crate::options::GlobalOptions;
use crate::recording::Player;
use crate::{output, show, ui};

/// Play a recording in the terminal UI, with pause, seek and speed
#[derive(Args)]
#[command(
    after_help = "Without a terminal, or with --json, it prints the recording's timeline.\n\n\
Example:\n  zwerm replay night.jsonl --at 2h --speed 8"
)]
pub struct Replay {
    file: PathBuf,
    /// Start that long after it began
    #[arg(long, value_name = "T", default_value = "0s", value_parser = parse_duration)]
    at: Duration,
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    speed: f64,
}

fn parse_speed(text: &str) -> Result<f64, String> {
    let speed = text.trim_end_matches('x').parse().ok();
    (speed.filter(|speed| (0.125..=256.0).contains(speed)))
        .ok_or_else(|| "expected a number from 0.125 to 256".to_owned())
}

impl Replay {
    /// Opens the recording in the UI. Without a terminal, or with `--json`, prints its timeline.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let player = Player::open(&self.file)?;
        if ui::has_terminal() && !global.json {
            return ui::replay(global.theme(), Cli::command(), player, self.at, self.speed).await;
        }
        if let Some(warning) = player.ends_before(self.at) {
            output::note(format!("warning: {warning}"));
        }
        print_timeline(global, player, self.at)
    }
}

/// Prints every event from `start` on, and each finding when it opens and when it clears.
fn print_timeline(global: &GlobalOptions, mut player: Player, start: Duration) -> Result<()> {
    let zone = TimeZone::system();
    let mut cluster_state: Option<ClusterState> = None;
    let mut open_findings = BTreeMap::new();
    let mut at = start.min(player.length);
    let mut batch = player.seek(at)?;
    loop {
        for incoming in batch {
            match (incoming, &mut cluster_state) {
                (Incoming::ClusterState(whole), _) => cluster_state = Some(whole),
                (Incoming::Patch(patch), Some(cluster_state)) => cluster_state.apply(patch),
                (Incoming::Events(events), _) => {
                    for event in &events {
                        print_event(global, &zone, event);
                    }
                }
                _ => {}
            }
        }
        let findings = cluster_state
            .iter()
            .flat_map(diagnose)
            .map(|finding| (finding.id.clone(), finding))
            .collect();
        let unix_ms = player.unix_ms(at);
        for (event, finding) in changes(&open_findings, &findings) {
            if global.json {
                output::print_json(
                    json!({ "event": event, "at": at, "unix_ms": unix_ms, "finding": finding }),
                );
            } else {
                let time = show::date_and_time(unix_ms, &zone);
                output::line(format!("{time}  {event} at {at}: {}", finding.text));
            }
        }
        open_findings = findings;
        let Some(next) = player.upcoming() else {
            return Ok(());
        };
        at = next;
        batch = player.advance(at)?;
    }
}

/// The findings that have `opened` and those that have `cleared`. Both maps are by id.
fn changes<'a>(
    before: &'a BTreeMap<String, Finding>,
    now: &'a BTreeMap<String, Finding>,
) -> impl Iterator<Item = (&'static str, &'a Finding)> {
    let opened = now.values().filter(|finding| {
        before
            .get(&finding.id)
            .is_none_or(|old| old.kind != finding.kind)
    });
    let cleared = before.values().filter(|old| !now.contains_key(&old.id));
    opened
        .map(|finding| ("opened", finding))
        .chain(cleared.map(|finding| ("cleared", finding)))
}
