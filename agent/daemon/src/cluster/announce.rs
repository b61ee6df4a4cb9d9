//! This node's own announcements: writing them, and spreading them at a pace that suits the size
//! of the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;
use zwerm_core::cluster::{Span, Version};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Call, Facts, topic};

use super::Cluster;
use super::readings::Sampler;
use crate::clock;

/// How long a word of one trainer's arrival waits for the slowest node.
const TELL_LIMIT: Duration = Duration::from_secs(1);

impl Cluster {
    /// Writes an announcement, unless it says what the last one did and that is still fresh.
    pub fn announce(&self, topic: &str, body: &impl Serialize) {
        let (now, body) = (clock::now(), Cbor.encode(body));
        let lifetime = (self.summary_interval() * 10.0).max(Span::secs(120));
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
            age: Span::ZERO,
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

    /// Gossips what has been announced, without waiting for the usual pace.
    pub fn spread(&self) {
        let announcements = std::mem::take(&mut self.state.lock().unsent);
        if !announcements.is_empty() {
            self.endpoint.publish(&Facts {
                announcements,
                ..Facts::default()
            });
        }
    }

    /// Returns once every connected node that is up has this node's word on `topic`.
    pub async fn tell_all(&self, topic: &str) {
        self.choose_watched();
        let own = self
            .state
            .lock()
            .board
            .get(clock::now(), &self.node.name, topic);
        let facts = Facts {
            announcements: own.into_iter().collect(),
            ..Facts::default()
        };
        self.tell(facts).await;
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
    pub fn summary_interval(&self) -> Span {
        (Span::millis(150) * self.roster.nodes().len() as f64).max(Span::secs(2))
    }

    /// The least time between two announcements of news that can wait, such as a step's stage.
    fn news_gap(&self) -> Span {
        (Span::millis(60) * self.roster.nodes().len() as f64).max(Span::millis(200))
    }

    pub(super) fn refresh(&self) {
        let summary = {
            let summary = &mut self.state.lock().summary;
            summary.last_event = self.events.last();
            summary.clone()
        };
        self.announce(topic::SUMMARY, &summary);
        self.services().for_each(|service| service.announce());
    }

    pub(super) async fn keep_announcing(self: Arc<Self>) {
        let sampler = Sampler::start(self.folder.path().to_owned());
        let mut due = clock::now();
        loop {
            let interval = self.summary_interval();
            if clock::now() >= due {
                let summary = &mut self.state.lock().summary;
                (summary.uptime, summary.readings) = (clock::uptime(), sampler.latest());
                due = clock::now()
                    + if summary.readings.is_some() {
                        interval
                    } else {
                        interval * 0.1
                    };
            }
            self.refresh();
            self.spread();
            clock::sleep(self.news_gap()).await;
            tokio::select! {
                () = self.stale.notified() => {}
                () = self.events.logged.notified() => {}
                () = clock::sleep(due - clock::now()) => {}
            }
        }
    }
}
