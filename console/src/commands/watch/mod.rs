//! `zwerm watch`: raises an alarm when a finding opens or clears, or no agent answers.

mod delivery;
mod tracker;

use std::time::Instant;

use anyhow::Result;
use clap::{ArgGroup, Args};
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{Severity, diagnose};
use zwerm_proto::FailureKind;
use zwerm_proto::units::parse_duration;

use self::delivery::Delivery;
use self::tracker::{Alarm, Tracker};
use super::parsing::one_of;
use crate::client::{Incoming, Subscription};
use crate::options::GlobalOptions;
use crate::{output, show};

/// Wake someone when a finding opens or clears, or no agent answers
#[derive(Args)]
#[command(group(ArgGroup::new("whom").multiple(true)), after_help = "\
Each alarm is also printed. A command has it as JSON on its standard input, and in ZWERM_EVENT \
(opened, cleared, unreachable or reachable), ZWERM_SEVERITY, ZWERM_KIND, ZWERM_NODES, ZWERM_TEXT and \
ZWERM_REMEDY.

Examples:
  zwerm watch --exec 'mail -s \"$ZWERM_TEXT\" ops@example.org' --for 30s
  zwerm watch --webhook https://chat.example.org/hook --severity grave")]
pub struct Watch {
    /// Run this with sh
    #[arg(long, value_name = "CMD", group = "whom")]
    exec: Option<String>,
    /// POST the JSON there
    #[arg(long, value_name = "URL", group = "whom", value_parser = parse_url)]
    webhook: Option<String>,
    /// How long something must last before it fires
    #[arg(long = "for", value_name = "T", default_value = "2s", value_parser = parse_duration)]
    min_duration: Duration,
    /// The least that is worth waking someone for
    #[arg(long, default_value = "warning", value_parser = one_of([Severity::Grave, Severity::Warning, Severity::Note], Severity::as_str))]
    severity: Severity,
}

fn parse_url(text: &str) -> Result<String, String> {
    let url = text.parse::<ureq::http::Uri>().ok();
    let is_web = url.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    (is_web.then(|| text.to_owned())).ok_or_else(|| "expected http://... or https://...".to_owned())
}

impl Watch {
    /// Gives each update to the `Tracker`, and prints and delivers the alarms that it raises, for
    /// ever.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let mut connection = global.connection(Subscription::StateOnly)?;
        let began = Instant::now();
        let mut tracker = Tracker::new(self.min_duration, self.severity);
        let delivery = Delivery::start(self.exec, self.webhook);
        let zone = TimeZone::system();
        let mut cluster = connection.access.cluster_name();
        let mut has_connected = false;
        loop {
            let incoming = connection.next().await;
            let now = Duration::from(began.elapsed());
            let alarms = match incoming {
                Incoming::ClusterState(cluster_state) => {
                    has_connected = true;
                    cluster.clone_from(&cluster_state.cluster);
                    tracker.on_findings(now, diagnose(&cluster_state))
                }
                Incoming::Lost(failure)
                    if failure.kind == FailureKind::Denied && !has_connected =>
                {
                    return Err(failure.into());
                }
                Incoming::Lost(failure) => Vec::from_iter(tracker.on_lost(now, failure)),
                _ => continue,
            };
            for alarm in alarms {
                delivery.send(&print(global, &zone, &cluster, &alarm));
            }
        }
    }
}

/// Prints an alarm, and returns it as the JSON that a command or a webhook gets.
fn print(global: &GlobalOptions, zone: &TimeZone, cluster: &str, alarm: &Alarm) -> Value {
    let unix_ms = jiff::Timestamp::now().as_millisecond();
    let text = alarm.text(cluster);
    let document = output::with_schema(json!({
        "event": alarm.event(),
        "cluster": cluster,
        "unix_ms": unix_ms,
        "text": text,
        "finding": alarm.finding(),
    }));
    match global.json {
        true => output::print_json(document.clone()),
        false => output::line(format!("{}  {text}", show::date_and_time(unix_ms, zone))),
    }
    document
}
