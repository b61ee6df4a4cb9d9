//! Announcements: the soft state that a node gossips about itself, kept in memory until it expires.
//!
//! Each agent keeps an [`AnnouncementTable`]. Start at [`AnnouncementTable::merge`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Duration, Incarnation, Moment, NodeId, NodeName};

/// The most announcements that a table holds. Beyond that, an announcement under a new key is
/// dropped.
const CAPACITY: usize = 32_768;

/// What an announcement is about, which decides the type of its body.
pub type Topic = String;

/// Orders one node's announcements on a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    pub incarnation: Incarnation,
    pub counter: u64,
}

/// One node's latest status on one topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement<B> {
    pub node: NodeName,
    pub topic: Topic,
    pub version: Version,
    /// How long ago the node wrote this, as far as the sender knows.
    pub age: Duration,
    /// The age at which the announcement expires.
    pub lifetime: Duration,
    pub body: B,
}

impl<B> Announcement<B> {
    /// The incarnation of the node that wrote this.
    pub fn author(&self) -> NodeId {
        NodeId {
            name: self.node.clone(),
            incarnation: self.version.incarnation,
        }
    }
}

/// An announcement, and when it arrived.
struct Received<B> {
    announcement: Announcement<B>,
    received: Moment,
}

impl<B: Clone> Received<B> {
    fn age(&self, now: Moment) -> Duration {
        self.announcement.age + (now - self.received)
    }

    /// A copy whose age is brought up to `now`.
    fn aged(&self, now: Moment) -> Announcement<B> {
        Announcement {
            age: self.age(now),
            ..self.announcement.clone()
        }
    }
}

/// The newest announcement of each node on each topic.
pub struct AnnouncementTable<B> {
    nodes: BTreeMap<NodeName, BTreeMap<Topic, Received<B>>>,
    /// The number of announcements, over all nodes.
    len: usize,
}

impl<B> Default for AnnouncementTable<B> {
    fn default() -> Self {
        Self {
            nodes: BTreeMap::new(),
            len: 0,
        }
    }
}

impl<B: Clone> AnnouncementTable<B> {
    /// Keeps the announcement if it is newer than the one held, and returns whether it was.
    pub fn merge(&mut self, now: Moment, announcement: Announcement<B>) -> bool {
        if announcement.age >= announcement.lifetime {
            return false;
        }
        let incarnation = announcement.version.incarnation;
        let outlived = |entry: &Received<B>| entry.announcement.version.incarnation > incarnation;
        if self.topics(&announcement.node).any(outlived) {
            return false;
        }
        match self.version(&announcement.node, &announcement.topic) {
            Some(held) if held >= announcement.version => return false,
            None if self.len >= CAPACITY => return false,
            _ => {}
        }
        let topics = self.nodes.entry(announcement.node.clone()).or_default();
        self.len -= topics.len();
        // A new incarnation replaces all that the earlier incarnation announced.
        topics.retain(|_, entry| entry.announcement.version.incarnation == incarnation);
        topics.insert(
            announcement.topic.clone(),
            Received {
                announcement,
                received: now,
            },
        );
        self.len += topics.len();
        true
    }

    pub fn get(&self, now: Moment, node: &NodeName, topic: &str) -> Option<Announcement<B>> {
        Some(self.nodes.get(node)?.get(topic)?.aged(now))
    }

    /// The versions held of one node's announcements.
    pub fn versions_of(&self, node: &NodeName) -> BTreeMap<Topic, Version> {
        let entry =
            |entry: &Received<B>| (entry.announcement.topic.clone(), entry.announcement.version);
        self.topics(node).map(entry).collect()
    }

    /// The announcements of one node that a peer holding `known` lacks.
    pub fn missing_from(
        &self,
        now: Moment,
        node: &NodeName,
        known: Option<&BTreeMap<Topic, Version>>,
    ) -> Vec<Announcement<B>> {
        let is_newer = |entry: &&Received<B>| {
            let held = known.and_then(|known| known.get(&entry.announcement.topic));
            held < Some(&entry.announcement.version)
        };
        self.topics(node)
            .filter(is_newer)
            .map(|entry| entry.aged(now))
            .collect()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.keys()
    }

    /// The version held of one announcement.
    pub fn version(&self, node: &NodeName, topic: &str) -> Option<Version> {
        Some(self.nodes.get(node)?.get(topic)?.announcement.version)
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.len -= self.nodes.remove(node).map_or(0, |topics| topics.len());
    }

    pub fn expire(&mut self, now: Moment) {
        for topics in self.nodes.values_mut() {
            topics.retain(|_, entry| entry.age(now) < entry.announcement.lifetime);
        }
        self.nodes.retain(|_, topics| !topics.is_empty());
        self.len = self.nodes.values().map(BTreeMap::len).sum();
    }

    fn topics(&self, node: &NodeName) -> impl Iterator<Item = &Received<B>> + use<'_, B> {
        self.nodes.get(node).into_iter().flat_map(BTreeMap::values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn announcement(topic: &str, incarnation: u64, counter: u64) -> Announcement<u64> {
        Announcement {
            node: "n0".parse().unwrap(),
            topic: topic.to_owned(),
            version: Version {
                incarnation: Incarnation(incarnation),
                counter,
            },
            age: Duration::from_secs(1),
            lifetime: Duration::from_secs(10),
            body: counter,
        }
    }

    #[test]
    fn a_restart_outranks_and_erases_all_that_came_before() {
        let mut table = AnnouncementTable::default();
        let now = Moment::START;
        let node = "n0".parse().unwrap();
        assert!(table.merge(now, announcement("a", 1, 90)));
        assert!(!table.merge(now, announcement("a", 1, 89)));
        assert!(table.merge(now, announcement("b", 2, 1)));
        assert_eq!(table.get(now, &node, "a"), None);
        assert!(!table.merge(now, announcement("a", 1, 91)));
    }

    #[test]
    fn forwarding_an_announcement_does_not_extend_its_lifetime() {
        let (mut first, mut second) = (AnnouncementTable::default(), AnnouncementTable::default());
        let node = "n0".parse().unwrap();
        first.merge(Moment::START, announcement("a", 1, 1));
        let passed = first
            .missing_from(Moment::START + Duration::from_secs(6), &node, None)
            .remove(0);
        second.merge(Moment::START, passed);
        second.expire(Moment::START + Duration::from_secs(2));
        assert_eq!(second.nodes().count(), 1);
        second.expire(Moment::START + Duration::from_secs(3));
        assert_eq!(second.nodes().count(), 0);
    }

    #[test]
    fn a_peer_is_sent_only_what_it_lacks() {
        let mut table = AnnouncementTable::default();
        let now = Moment::START;
        let node = "n0".parse().unwrap();
        table.merge(now, announcement("a", 1, 1));
        let known = table.versions_of(&node);
        table.merge(now, announcement("b", 1, 2));
        assert_eq!(
            table.missing_from(now, &node, Some(&known)),
            [announcement("b", 1, 2)]
        );
    }
}
