//! `zwerm watch`: waking someone when a finding opens or clears, or no agent answers.

mod delivery;
mod tracker;

use std::time::Instant;

use anyhow::Result;
use jiff::tz::TimeZone;
use serde_json::json;
use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::diagnose;
use zwerm_proto::FailureKind;

use self::delivery::QUEUE;
use self::tracker::Tracker;
use crate::cli::{Alarm, Global};
use crate::link::{Link, News, Wish};
use crate::{output, show};

pub async fn run(global: &Global, alarm: Alarm) -> Result<()> {
    let (mut link, began) = (Link::of(global, Wish::ClusterStates)?, Instant::now());
    let (mut tracker, zone) = (
        Tracker::new(alarm.lasting, alarm.severity),
        TimeZone::system(),
    );
    let queues = delivery::start(alarm);
    let mut cluster = link.access.cluster();
    loop {
        let news = link.next().await;
        let now = Duration::from(began.elapsed());
        let changes = match news {
            News::ClusterState(cluster_state) => {
                let changes = tracker.see(now, diagnose(&cluster_state));
                cluster = cluster_state.cluster;
                changes
            }
            News::Lost(failure) if failure.kind == FailureKind::Denied && !tracker.has_seen() => {
                return Err(failure.into());
            }
            News::Lost(failure) => Vec::from_iter(tracker.lose(now, failure)),
            _ => continue,
        };
        for change in changes {
            let (unix_ms, text) = (
                jiff::Timestamp::now().as_millisecond(),
                change.text(&cluster),
            );
            let document = output::with_schema(json!({
                "event": change.event(), "cluster": cluster, "unix_ms": unix_ms, "text": text,
                "finding": change.finding(),
            }));
            match global.json {
                true => output::document(document.clone()),
                false => output::line(format!("{}  {text}", show::time(unix_ms, &zone, "%F %T"))),
            }
            for queue in &queues {
                if queue.try_send(document.clone()).is_err() {
                    output::note(format!(
                        "warning: {QUEUE} alarms wait, so that one is dropped"
                    ));
                }
            }
        }
    }
}
