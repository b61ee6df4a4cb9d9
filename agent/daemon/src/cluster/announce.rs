//! This node's own announcements: writing them, and spreading them at a pace that suits the size
//! of the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use serde::Serialize;
use zwerm_core::cluster::{Duration, Level, NodeName, NodeState, Readings, Version};
use zwerm_core::diagnosis::{Finding, FindingKind, Severity, hardware_findings, state_findings};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Call, Facts, topic};

use super::Cluster;
use super::traffic::Counter;
use crate::clock;
use crate::hardware::Hardware;

/// How long a word of one trainer's arrival waits for the slowest node.
const TELL_LIMIT: StdDuration = StdDuration::from_secs(1);
/// The most nodes that a summary names as unheard.
const MAX_UNHEARD: usize = 32;
/// Bytes a second. After more news than that, such as the steps of hundreds of members, the next
/// waits longer, up to the summaries' interval.
const NEWS_RATE: f64 = 200e3;
/// For faults of the machine, which do not wait for the next summary.
const LOOK_EVERY: Duration = Duration::from_secs(5);

impl Cluster {
    /// Writes an announcement, unless it says what the last one did and that is still fresh.
    pub fn announce(&self, topic: &str, body: &impl Serialize) {
        let (now, body) = (clock::now(), Cbor.encode(body));
        let lifetime = (self.summary_interval() * 30.0).max(Duration::from_secs(120));
        let state = &mut *self.state.lock();
        let last = state.board.get(now, &self.node.name, topic);
        if last.is_some_and(|last| last.body == body && last.age < lifetime * 0.3) {
            return;
        }
        state.counter += 1;
        let announcement = Announcement {
            node: self.node.name.clone(),
            topic: topic.to_owned(),
            version: Version {
                incarnation: self.node.incarnation,
                counter: state.counter,
            },
            age: Duration::ZERO,
            lifetime,
            body: body.into(),
        };
        state.board.merge(now, announcement.clone());
        state.unsent.retain(|unsent| unsent.topic != topic);
        state.unsent.push(announcement);
        self.changed.send_replace(());
    }

    /// Some service has something new to say, and will be asked for it shortly.
    pub fn mark_stale(&self) {
        self.stale.notify_one();
    }

    /// Gossips what has been announced, without waiting for the usual pace. Returns its size.
    pub fn spread(&self) -> usize {
        let announcements = std::mem::take(&mut self.state.lock().unsent);
        let bytes = announcements.iter().map(|said| said.body.len()).sum();
        if !announcements.is_empty() {
            self.endpoint.publish(&Facts {
                announcements,
                sent_to_all: self.responsive().len() + 1 >= self.roster.nodes().len(),
                ..Facts::default()
            });
        }
        bytes
    }

    /// Returns once every connected node that is up has this node's word on `topic`. Callers that
    /// come while it is being told share the next telling.
    pub async fn tell_all(&self, topic: &str) {
        let [wanted] = self.versions(&self.node.name, [topic]);
        let mut told = self.told.lock().await;
        if told.get(topic) >= wanted.as_ref() {
            return;
        }
        self.choose_watched();
        let own = self
            .state
            .lock()
            .board
            .get(clock::now(), &self.node.name, topic);
        let Some(own) = own else { return };
        let version = own.version;
        let facts = Facts {
            announcements: vec![own],
            ..Facts::default()
        };
        self.tell(facts).await;
        told.insert(topic.to_owned(), version);
    }

    pub(super) async fn tell(&self, facts: Facts) {
        let tell = |node| {
            self.endpoint.call(
                node,
                Call::Tell {
                    facts: facts.clone(),
                },
                TELL_LIMIT,
            )
        };
        join_all(self.responsive().iter().map(tell)).await;
    }

    /// Gossip brings each announcement to each node several times, so in a larger cluster they
    /// come more rarely.
    pub fn summary_interval(&self) -> Duration {
        (Duration::from_millis(400) * (self.roster.nodes().len() as f64 - 3.0))
            .max(Duration::from_secs(2))
    }

    /// The least time between two announcements of news that can wait, such as a step's stage.
    fn news_gap(&self) -> Duration {
        (Duration::from_millis(60) * self.roster.nodes().len() as f64)
            .max(Duration::from_millis(200))
    }

    pub(super) fn refresh(&self) {
        let (now, last_event, drained) = (clock::now(), self.events.last(), *self.drained.borrow());
        let summary = {
            let state = &mut *self.state.lock();
            let health = |node: &NodeName| state.detector.health(now, node);
            let is_down =
                |node: &&NodeName| health(node).is_some_and(|h| h.state == NodeState::Down);
            let unheard = state.watched.iter().filter(is_down).take(MAX_UNHEARD);
            let summary = &mut state.summary;
            summary.unheard = unheard.cloned().collect();
            (summary.last_event, summary.drained) = (last_event, drained);
            summary.state_faults = self.folder.faults();
            // The times alone are no news.
            if *summary != state.stamped {
                summary.uptime = clock::uptime();
                summary.unix_ms = Some(jiff::Timestamp::now().as_millisecond());
                state.stamped = summary.clone();
            }
            summary.clone()
        };
        self.announce(topic::SUMMARY, &summary);
        self.services().for_each(|service| service.announce());
    }

    pub(super) async fn keep_announcing(self: Arc<Self>, hardware: Hardware) {
        let (mut due, mut logged) = (clock::now(), self.events.logged());
        let (mut counter, mut faults) = (Counter::default(), BTreeSet::new());
        loop {
            let (interval, readings) = (self.summary_interval(), hardware.latest());
            let is_alarming = self.log_faults(readings.as_ref(), &mut faults);
            if clock::now() >= due || is_alarming {
                let is_whole = readings.as_ref().is_some_and(|r| r.gpus.is_some());
                due = clock::now()
                    + if is_whole {
                        interval
                    } else {
                        Duration::from_millis(200)
                    };
                let traffic = counter.count(self.endpoint.traffic());
                let state = &mut *self.state.lock();
                state.histories.note(&self.node, &traffic);
                (state.summary.readings, state.summary.traffic) = (readings, Some(traffic));
            }
            logged.mark_unchanged();
            self.refresh();
            let earned = Duration::from_secs(1) * (self.spread() as f64 / NEWS_RATE);
            clock::sleep(earned.min(interval).max(self.news_gap())).await;
            tokio::select! {
                () = self.stale.notified() => {}
                _ = logged.changed() => {}
                () = clock::sleep((due - clock::now()).min(LOOK_EVERY)) => {}
            }
        }
    }

    /// Puts each new fault of the machine or the state folder on the timeline, and says whether there was one.
    fn log_faults(
        &self,
        readings: Option<&Readings>,
        known: &mut BTreeSet<(String, Severity)>,
    ) -> bool {
        let name = &self.node.name;
        let mut faults = state_findings(name, &self.folder.faults());
        faults.extend(
            readings
                .into_iter()
                .flat_map(|readings| hardware_findings(name, readings)),
        );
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
            self.events.log(level, kind, &fault.text);
        }
        !faults.is_empty()
    }
}
