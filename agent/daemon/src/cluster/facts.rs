//! Taking in the facts of others, and reconciling with a peer so that both hold the same.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use serde::de::DeserializeOwned;
use zwerm_core::cluster::{Duration, NodeName, NodeSummary, Throughput, Version};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Call, Facts, Inventory, Reply, topic};

use super::Cluster;
use crate::clock;

const RECONCILE_LIMIT: StdDuration = StdDuration::from_secs(10);

/// Long enough for a dial to time out.
const ACQUAINTANCE_LIMIT: Duration = Duration::from_secs(6);

impl Cluster {
    /// What a node last said on a topic, and how long ago. An earlier life's word does not count.
    pub fn read<T: DeserializeOwned>(&self, node: &NodeName, topic: &str) -> Option<(T, Duration)> {
        let said = self.state.lock().board.get(clock::now(), node, topic)?;
        if self
            .health(node)
            .is_some_and(|health| health.incarnation > said.version.incarnation)
        {
            return None;
        }
        Some((Cbor.decode(&said.body).ok()?, said.age))
    }

    /// As `read`, with nothing for a node that has not spoken.
    pub fn said<T: DeserializeOwned + Default>(
        &self,
        node: &NodeName,
        topic: &str,
    ) -> (T, Duration) {
        self.read(node, topic).unwrap_or_default()
    }

    pub fn versions<const N: usize>(
        &self,
        node: &NodeName,
        topics: [&str; N],
    ) -> [Option<Version>; N] {
        let board = &self.state.lock().board;
        topics.map(|topic| board.version(node, topic))
    }

    pub fn throughput(&self, node: &NodeName) -> Throughput {
        self.state.lock().histories.of(node)
    }

    pub fn last_event(&self, node: &NodeName) -> u64 {
        match *node == self.node.name {
            true => self.events.last(),
            false => self
                .state
                .lock()
                .last_events
                .get(node)
                .map_or(0, |seq| *seq),
        }
    }

    pub fn learn(&self, facts: Facts) {
        if facts
            .records
            .iter()
            .filter(|signed| self.roster.merge(signed))
            .count()
            > 0
        {
            self.roster_changed();
        }
        for announcement in facts.announcements {
            let news = announcement.node != self.node.name
                && !self.roster.is_forgotten(&announcement.node)
                && self
                    .state
                    .lock()
                    .board
                    .merge(clock::now(), announcement.clone());
            if news {
                self.act_on(&announcement);
            }
        }
    }

    /// Returns once a starting agent has the facts of every peer that it can reach. Until then,
    /// it cannot tell a run with no other members from one that it has not heard about.
    pub async fn acquainted(&self) {
        while clock::uptime() < ACQUAINTANCE_LIMIT && !self.has_met_all() {
            clock::sleep(Duration::from_millis(10)).await;
        }
    }

    fn has_met_all(&self) -> bool {
        self.choose_watched();
        let state = self.state.lock();
        let unmet = state
            .watched
            .iter()
            .filter(|node| !state.reconciled.contains(node));
        state
            .addresses
            .has_tried_in_vain(unmet, self.roster.is_newcomer())
    }

    pub(super) async fn reconcile(self: Arc<Self>, node: NodeName) {
        let call = Call::Reconcile {
            inventory: self.inventory(),
        };
        let reply = self.endpoint.call(&node, call, RECONCILE_LIMIT).await;
        if let Ok(Reply::Facts {
            facts,
            inventory: Some(theirs),
        }) = reply
        {
            self.learn(facts);
            self.state.lock().reconciled.insert(node.clone());
            self.roster.end_rebuilding();
            let facts = self.news_for(&theirs);
            if !facts.is_empty() {
                self.endpoint
                    .call(&node, Call::Tell { facts }, RECONCILE_LIMIT)
                    .await
                    .ok();
            }
        }
    }

    pub(super) fn inventory(&self) -> Inventory {
        let records = self.roster.versions();
        let board = &self.state.lock().board;
        let announcements = board
            .nodes()
            .map(|node| (node.clone(), board.versions_of(node)))
            .collect();
        Inventory {
            announcements,
            records,
        }
    }

    pub(super) fn news_for(&self, theirs: &Inventory) -> Facts {
        let records = self.roster.news(&theirs.records);
        let (board, now) = (&self.state.lock().board, clock::now());
        let news = |node| board.news_of(now, node, theirs.announcements.get(node));
        Facts {
            announcements: board.nodes().flat_map(news).collect(),
            records,
            ..Facts::default()
        }
    }

    fn act_on(&self, announcement: &Announcement) {
        let node = announcement.author();
        let mut unheard = None;
        if announcement.topic == topic::SUMMARY
            && let Ok(summary) = Cbor.decode::<NodeSummary>(&announcement.body)
        {
            let state = &mut *self.state.lock();
            (summary.traffic.iter()).for_each(|traffic| state.histories.note(&node, traffic));
            state
                .last_events
                .insert(node.name.clone(), summary.last_event);
            let book = &mut state.addresses;
            if summary
                .addresses
                .iter()
                .take(3)
                .filter(|at| book.add(&node.name, at))
                .count()
                > 0
            {
                self.peers_file.save_soon();
                self.redial.notify_one();
            }
            if state.routing.note_relays(&node.name, summary.relays) {
                state.addresses.hurry(&node.name);
                self.redial.notify_one();
            }
            unheard = Some(summary.unheard);
        }
        if let Some(unheard) = unheard {
            self.take_reports(&node.name, unheard);
        }
        if !self.state.lock().watched.contains(&node.name) {
            self.judge(|detector| detector.heard_of(clock::now(), &node, announcement.age));
        }
        self.services()
            .for_each(|service| service.announced(announcement));
        self.changed.send_replace(());
    }
}
