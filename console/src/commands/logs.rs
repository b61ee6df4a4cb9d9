//! `zwerm logs`: one agent's own log.

use anyhow::Result;
use clap::Args;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, count};
use zwerm_proto::console::{LogLevel, LogLine, ReplyPart, Request};

use super::parsing::one_of;
use crate::operation::live_node_id;
use crate::options::GlobalOptions;
use crate::{output, show};

/// Show an agent's own log
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm logs n2 --level warning --follow")]
pub struct Logs {
    node: NodeName,
    /// The least grave lines to show, whatever the agent's log.level
    #[arg(long, default_value = "info", value_parser = one_of(LogLevel::ALL, LogLevel::as_str))]
    level: LogLevel,
    /// Go on printing new ones
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    /// Streams the log from its agent, and prints the lines as they come.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = global.session().await?;
        live_node_id(&session.cluster_state, &self.node)?;
        let request = Request::Logs {
            node: self.node.clone(),
            level: self.level,
            follow: self.follow,
        };
        let mut replies = session.stream_unsigned(&self.node, request).await?;
        let zone = TimeZone::system();
        while let Some(reply) = replies.next().await? {
            if let ReplyPart::Log { lines, skipped } = reply {
                if skipped > 0 {
                    output::note(format!("{} came too fast", count(skipped as usize, "line")));
                }
                self.print(global, &zone, &lines);
            }
        }
        Ok(())
    }

    fn print(&self, global: &GlobalOptions, zone: &TimeZone, lines: &[LogLine]) {
        let documents = lines.iter().map(|line| {
            json!({
                "node": self.node, "unix_ms": line.unix_ms, "level": line.level, "text": line.text,
            })
        });
        if !global.json {
            for line in lines {
                let time = show::date_and_time(line.unix_ms, zone);
                output::line(format!("{time}  {:7}  {}", line.level.as_str(), line.text));
            }
        } else if self.follow {
            documents.for_each(output::print_json);
        } else {
            output::print_json(json!({ "lines": documents.collect::<Value>() }));
        }
    }
}
