//! `zwerm events`: the timeline of all nodes.

use anyhow::Result;
use clap::Args;
use jiff::tz::TimeZone;
use serde_json::json;
use zwerm_core::cluster::{Event, Level, NodeName};

use super::parsing::one_of;
use crate::client::{Incoming, Subscription};
use crate::options::GlobalOptions;
use crate::{output, show};

/// Show the timeline: what happened on every node, and who gave which command
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm events --level warning --follow")]
pub struct Events {
    /// Go on printing new ones
    #[arg(long, short)]
    follow: bool,
    /// Only those that these nodes logged
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// The least grave to show
    #[arg(long, default_value = "info", value_parser = one_of([Level::Error, Level::Warning, Level::Info], Level::as_str))]
    level: Level,
    /// Only operators' commands
    #[arg(long)]
    commands: bool,
}

impl Events {
    /// Prints the recent events, and with `--follow` each new one.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let mut connection = global.connection(Subscription::Events)?;
        let zone = TimeZone::system();
        let mut has_connected = false;
        let mut is_connected = false;
        loop {
            match connection.next_raw().await {
                // The first batch holds the recent events, and each later one the new ones.
                Incoming::Events(mut events) => {
                    events.retain(|event| self.selects(event));
                    if global.json && !self.follow {
                        output::print_json(json!({ "events": events }));
                    } else {
                        for event in &events {
                            print_event(global, &zone, event);
                        }
                    }
                    if !self.follow {
                        return Ok(());
                    }
                    has_connected = true;
                    is_connected = true;
                }
                Incoming::Lost(failure) if !has_connected => return Err(failure.into()),
                Incoming::Lost(failure) if is_connected => {
                    output::note(format!("{failure}; trying again"));
                    is_connected = false;
                }
                _ => {}
            }
        }
    }

    fn selects(&self, event: &Event) -> bool {
        let is_node_selected = self.nodes.is_empty() || self.nodes.contains(&event.node);
        let is_kind_selected = !self.commands || event.by.is_some();
        is_node_selected && event.level.is_at_least(self.level) && is_kind_selected
    }
}

/// Prints an event as a line, or with `--json` as a document.
pub fn print_event(global: &GlobalOptions, zone: &TimeZone, event: &Event) {
    if global.json {
        return output::print_json(json!(event));
    }
    let time = show::date_and_time(event.unix_ms, zone);
    let level = event.level.as_str();
    output::line(format!("{time}  {}  {level:7}  {}", event.node, event.text));
}
