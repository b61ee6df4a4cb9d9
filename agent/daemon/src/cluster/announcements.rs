//! The latest announcement of every node on every topic: writing this node's, and reading all.
//!
//! An *announcement* is a node's own status on one topic. It is gossiped, and expires unless
//! renewed. Services call `announce` and `read`, and the `announcer` task does the gossiping.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::sync::Notify;
use zwerm_core::cluster::{AnnouncementTable, Duration, NodeId, NodeName, Version};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Call, Facts};

use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::observer::Observer;
use super::watchlist::Watchlist;
use crate::node::clock;

/// How long `push` waits for the slowest node.
const PUSH_TIMEOUT: StdDuration = StdDuration::from_secs(1);

/// An announcement lasts this many intervals, and at least [`MIN_LIFETIME`].
const LIFETIME_IN_INTERVALS: f64 = 30.0;
const MIN_LIFETIME: Duration = Duration::from_secs(120);
/// An unchanged announcement is renewed after this share of its lifetime.
const RENEWAL_SHARE: f64 = 0.3;

pub struct Announcements {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    watchlist: Arc<Watchlist>,
    state: Mutex<State>,
    /// By topic: the version of this node's announcement that was last pushed to all peers.
    pushed: tokio::sync::Mutex<BTreeMap<String, Version>>,
    /// Wakes the announcer before its next round is due.
    announce_requested: Notify,
}

#[derive(Default)]
struct State {
    table: AnnouncementTable<ByteBuf>,
    /// Numbers this node's announcements since the agent started.
    counter: u64,
    /// This node's announcements that have not been gossiped yet.
    unsent: Vec<Announcement>,
}

impl Announcements {
    pub fn new(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        watchlist: &Arc<Watchlist>,
    ) -> Self {
        Self {
            local: local.clone(),
            health: health.clone(),
            watchlist: watchlist.clone(),
            state: Mutex::default(),
            pushed: tokio::sync::Mutex::default(),
            announce_requested: Notify::new(),
        }
    }

    /// Writes this node's announcement on a topic, unless the last one is the same and still
    /// fresh. It goes out with the next gossip.
    pub fn announce(&self, topic: &str, body: &impl Serialize) {
        let now = clock::now();
        let body = Cbor.encode(body);
        let lifetime = (self.interval() * LIFETIME_IN_INTERVALS).max(MIN_LIFETIME);
        let NodeId { name, incarnation } = &self.local.id;

        let state = &mut *self.state.lock();
        let last = state.table.get(now, name, topic);
        if last.is_some_and(|last| last.body == body && last.age < lifetime * RENEWAL_SHARE) {
            return;
        }
        state.counter += 1;
        let announcement = Announcement {
            node: name.clone(),
            topic: topic.to_owned(),
            version: Version {
                incarnation: *incarnation,
                counter: state.counter,
            },
            age: Duration::ZERO,
            lifetime,
            body: body.into(),
        };
        state.table.merge(now, announcement.clone());
        state.unsent.retain(|unsent| unsent.topic != topic);
        state.unsent.push(announcement);
        self.local.observers.notify_subscribers();
    }

    /// How often announcements are renewed when nothing is urgent.
    pub fn interval(&self) -> Duration {
        self.local.summary_interval()
    }

    /// Asks for [`Observer::announce`] to be called soon, since a service has news.
    pub fn announce_soon(&self) {
        self.announce_requested.notify_one();
    }

    /// Returns after [`Announcements::announce_soon`]. Only the announcer waits for this.
    pub async fn announce_requested(&self) {
        self.announce_requested.notified().await;
    }

    /// Gossips the unsent announcements at once. Returns their size in bytes.
    pub fn gossip_now(&self) -> usize {
        let announcements = std::mem::take(&mut self.state.lock().unsent);
        let bytes = announcements.iter().map(|each| each.body.len()).sum();
        if !announcements.is_empty() {
            let reached = self.health.responsive().len() + 1;
            self.local.endpoint.publish(&Facts {
                announcements,
                sent_to_all: reached >= self.local.roster.nodes().len(),
                ..Facts::default()
            });
        }
        bytes
    }

    /// Sends this node's announcement on `topic` to every responsive peer, and waits for their
    /// answers. Callers that arrive during a push share the next push.
    pub async fn push_topic(&self, topic: &str) {
        let this_node = &self.local.id.name;
        let [wanted] = self.versions(this_node, [topic]);
        let mut pushed = self.pushed.lock().await;
        if pushed.get(topic) >= wanted.as_ref() {
            return;
        }
        self.watchlist.update();
        let Some(latest) = self.state.lock().table.get(clock::now(), this_node, topic) else {
            return;
        };
        let version = latest.version;
        let facts = Facts {
            announcements: vec![latest],
            ..Facts::default()
        };
        self.push(facts).await;
        pushed.insert(topic.to_owned(), version);
    }

    /// Sends announcements and records to every responsive peer by call, which unlike gossip is
    /// acknowledged.
    pub async fn push(&self, facts: Facts) {
        let tell = |node| {
            let facts = facts.clone();
            self.local
                .endpoint
                .call(node, Call::Tell { facts }, PUSH_TIMEOUT)
        };
        join_all(self.health.responsive().iter().map(tell)).await;
    }

    /// A node's last announcement on a topic, and its age. `None` if it predates the node's last
    /// restart.
    pub fn read<T: DeserializeOwned>(&self, node: &NodeName, topic: &str) -> Option<(T, Duration)> {
        let announcement = self.state.lock().table.get(clock::now(), node, topic)?;
        let health = self.health.of(node);
        if health.is_some_and(|health| health.incarnation > announcement.version.incarnation) {
            return None;
        }
        Some((Cbor.decode(&announcement.body).ok()?, announcement.age))
    }

    pub fn read_or_default<T: DeserializeOwned + Default>(
        &self,
        node: &NodeName,
        topic: &str,
    ) -> (T, Duration) {
        self.read(node, topic).unwrap_or_default()
    }

    /// The version of the node's announcement on each topic, or `None` where it has none.
    pub fn versions<const N: usize>(
        &self,
        node: &NodeName,
        topics: [&str; N],
    ) -> [Option<Version>; N] {
        self.with_table(|table| topics.map(|topic| table.version(node, topic)))
    }

    /// Gives the table to the parts of the cluster that exchange announcements with peers.
    pub(super) fn with_table<T>(
        &self,
        access: impl FnOnce(&mut AnnouncementTable<ByteBuf>) -> T,
    ) -> T {
        access(&mut self.state.lock().table)
    }
}

impl Observer for Announcements {
    fn forget(&self, node: &NodeName) {
        self.with_table(|table| table.forget(node));
    }
}
