//! The task that renews this node's announcements, at a pace that suits the cluster's size.

use std::collections::BTreeSet;
use std::sync::Arc;

use zwerm_core::cluster::{Duration, Level, Readings};
use zwerm_core::diagnosis::{Finding, FindingKind, Severity, hardware_findings, state_findings};
use zwerm_proto::peer::topic;

use super::announcements::Announcements;
use super::drains::Drains;
use super::local_node::LocalNode;
use super::summaries::Summaries;
use super::traffic::TrafficCounter;
use super::watchlist::Watchlist;
use crate::node::clock;
use crate::node::hardware::Hardware;
use crate::node::state::StateDir;

/// The most nodes that a summary reports as unreachable.
const MAX_UNREACHABLE: usize = 32;
/// Gossip is paced to this rate, though it never waits longer than the summaries' interval.
const GOSSIP_BYTES_PER_SECOND: f64 = 200e3;
/// How often the machine is checked for faults. A new fault is announced without waiting for the
/// next summary.
const FAULT_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How soon a summary is renewed while the first hardware readings are still missing.
const INCOMPLETE_RETRY: Duration = Duration::from_millis(200);
/// The pause after a round of gossip grows with the cluster.
const PAUSE_PER_NODE: Duration = Duration::from_millis(60);
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// How long an event waits for related news, as a share of that pause.
const EVENT_DELAY_SHARE: f64 = 0.1;

/// The id and severity of each fault that has been logged and has not gone away.
type KnownFaults = BTreeSet<(String, Severity)>;

pub struct Announcer {
    pub local: Arc<LocalNode>,
    pub state_dir: Arc<StateDir>,
    pub summaries: Arc<Summaries>,
    pub watchlist: Arc<Watchlist>,
    pub announcements: Arc<Announcements>,
    pub drains: Arc<Drains>,
}

impl Announcer {
    /// Renews the announcements and gossips them, at each interval and sooner when there is news.
    ///
    /// Each pass updates the hardware readings if they are due, has every service announce its
    /// status, and gossips what has changed. It then pauses to limit the gossip's rate.
    pub async fn run(self: Arc<Self>, hardware: Hardware) {
        let mut readings_due = clock::now();
        let mut logged = self.local.events.subscribe();
        let mut counter = TrafficCounter::default();
        let mut faults = KnownFaults::new();
        loop {
            let interval = self.local.summary_interval();
            let readings = hardware.latest();
            let has_new_fault = self.log_new_faults(readings.as_ref(), &mut faults);
            if clock::now() >= readings_due || has_new_fault {
                // The GPUs' readings are `None` until they have first been taken.
                let is_complete = readings.as_ref().is_some_and(|all| all.gpus.is_some());
                readings_due = clock::now()
                    + if is_complete {
                        interval
                    } else {
                        INCOMPLETE_RETRY
                    };
                let traffic = counter.update(self.local.endpoint.traffic());
                self.summaries.record_traffic(&self.local.id, &traffic);
                self.summaries.with_own(|summary| {
                    summary.readings = readings;
                    summary.traffic = Some(traffic);
                });
            }

            logged.mark_unchanged();
            self.refresh();
            let bytes = self.announcements.gossip_now();
            let pause = Duration::from(bytes as f64 / GOSSIP_BYTES_PER_SECOND);
            clock::sleep(pause.min(interval).max(self.min_pause())).await;

            tokio::select! {
                () = self.announcements.announce_requested() => {}
                _ = logged.changed() => self.await_related_news().await,
                () = clock::sleep((readings_due - clock::now()).min(FAULT_CHECK_INTERVAL)) => {}
            }
        }
    }

    /// Brings the summary and every service's announcements up to date.
    pub fn refresh(&self) {
        let unreachable = self.watchlist.down().take(MAX_UNREACHABLE).collect();
        let last_event = self.local.events.last_seq();
        let is_drained = self.drains.is_drained();
        let state_faults = self.state_dir.faults();
        self.summaries.with_own(|summary| {
            summary.unheard = unreachable;
            summary.last_event = last_event;
            summary.drained = is_drained;
            summary.state_faults = state_faults;
        });
        self.announcements
            .announce(topic::SUMMARY, &self.summaries.stamp_own());
        self.local.observers.each(|observer| observer.announce());
    }

    /// An event is often a command's, whose effects follow at once. Waiting a moment lets one round
    /// of gossip carry both, where the effects would otherwise wait out the pause after it.
    async fn await_related_news(&self) {
        tokio::select! {
            () = self.announcements.announce_requested() => {}
            () = clock::sleep(self.min_pause() * EVENT_DELAY_SHARE) => {}
        }
    }

    /// The least time between two rounds of news that can wait, such as a step's stage.
    fn min_pause(&self) -> Duration {
        let nodes = self.local.roster.nodes().len() as f64;
        (PAUSE_PER_NODE * nodes).max(MIN_PAUSE)
    }

    /// Logs each new fault of the machine or the state folder. Returns whether there was one.
    fn log_new_faults(&self, readings: Option<&Readings>, known: &mut KnownFaults) -> bool {
        let name = &self.local.id.name;
        let mut faults = state_findings(name, &self.state_dir.faults());
        if let Some(readings) = readings {
            faults.extend(hardware_findings(name, readings));
        }
        faults.retain(|fault| fault.severity != Severity::Note);

        let key = |fault: &Finding| (fault.id.clone(), fault.severity);
        let before = std::mem::replace(known, faults.iter().map(key).collect());
        faults.retain(|fault| !before.contains(&key(fault)));
        for fault in &faults {
            let level = match fault.severity {
                Severity::Grave => Level::Error,
                _ => Level::Warning,
            };
            let kind = match fault.kind {
                FindingKind::StateUnsaved => "state_not_saved",
                FindingKind::StateDamaged => "state_damaged",
                _ => "hardware",
            };
            self.local.events.log(level, kind, &fault.text);
        }
        !faults.is_empty()
    }
}
