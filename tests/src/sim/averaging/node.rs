//! One incarnation of a simulated agent: the real state machines, connected as the daemon connects
//! them, on a clock of its own.
//!
//! Start at [`Node`]. *World time* is the simulator's true time, which no node can read.

use std::sync::Arc;

use rand::RngExt;
use zwerm_core::averaging::{Averaging, Config, MemberList, MemberRole, commit};
use zwerm_core::cluster::{
    Announcement, AnnouncementTable, Detector, DetectorConfig, Duration, Incarnation, Moment,
    NodeId, Version,
};

use super::trainer::Trainer;
use crate::sim::random::{Rng, up_to};

/// One node's member list, as it travels in a heartbeat.
pub type MemberAnnouncement = Announcement<MemberList>;

/// Nodes pass on one another's announcements only in clusters smaller than this.
const GOSSIP_LIMIT: usize = 8;

/// A clock that starts anywhere, and runs up to a tenth fast or slow.
pub struct Clock {
    start: Moment,
    /// The clock's seconds in one second of world time.
    rate: f64,
}

impl Clock {
    pub fn read(&self, world: Duration) -> Moment {
        self.start + world * self.rate
    }

    /// A world time at which this clock has reached `moment`.
    pub fn reaches(&self, moment: Moment) -> Duration {
        (moment - self.start) * (1.0 / self.rate) + Duration::from(2e-6)
    }
}

/// One running agent, and its trainers.
pub struct Node {
    pub id: NodeId,
    pub clock: Clock,
    pub averaging: Averaging,
    pub detector: Detector,
    pub trainers: Vec<Trainer>,
    /// The world time until which the node handles no input.
    pub frozen_until: Duration,
    /// The world time of the node's earliest queued `Input::Tick`.
    pub wakes: Option<Duration>,
    announcements: AnnouncementTable<MemberList>,
    /// The counter in the version of the node's latest announcement.
    counter: u64,
}

impl Node {
    /// Starts that incarnation of the node `n{index}` at the time `world`, with one trainer for
    /// each role.
    pub fn boot(
        rng: &mut Rng,
        world: Duration,
        (index, incarnation): (usize, u64),
        trainers: &[MemberRole],
        commit_rule: commit::Rule,
    ) -> Self {
        let name = format!("n{index}").parse().expect("a valid name");
        let id = NodeId {
            name,
            incarnation: Incarnation(incarnation),
        };
        let start = Moment::START + up_to(rng, Duration::from_secs(1_000_000));
        let clock = Clock {
            start,
            rate: rng.random_range(0.9..1.1),
        };
        let config = Config {
            patience: Duration::from_secs(40),
            commit_rule,
            ..Config::default()
        };
        Self {
            averaging: Averaging::new(clock.read(world), id.clone(), config),
            detector: Detector::new(clock.read(world), DetectorConfig::default()),
            trainers: trainers
                .iter()
                .map(|&role| Trainer {
                    role,
                    ..Trainer::default()
                })
                .collect(),
            frozen_until: Duration::ZERO,
            wakes: None,
            announcements: AnnouncementTable::default(),
            counter: 0,
            id,
            clock,
        }
    }

    /// The announcements of a heartbeat: this node's members and, in a small cluster, the others'
    /// too.
    pub fn announce(&mut self, now: Moment) -> Arc<[MemberAnnouncement]> {
        let gossips = self.announcements.nodes().count() < GOSSIP_LIMIT;
        let others = self.announcements.nodes().filter(|_| gossips);
        let others: Vec<_> = others
            .flat_map(|node| self.announcements.missing_from(now, node, None))
            .collect();
        self.counter += 1;
        let own = Announcement {
            node: self.id.name.clone(),
            topic: "members".to_owned(),
            version: Version {
                incarnation: self.id.incarnation,
                counter: self.counter,
            },
            age: Duration::ZERO,
            lifetime: Duration::from_secs(60),
            body: self.averaging.member_list(),
        };
        others.into_iter().chain([own]).collect()
    }

    /// Takes a heartbeat, which here always carries its sender's members.
    pub fn hear(&mut self, now: Moment, from: &NodeId, news: &[MemberAnnouncement]) {
        self.detector.heard(now, from);
        for infos in news.iter().filter(|infos| infos.node != self.id.name) {
            if self.announcements.merge(now, infos.clone()) {
                let node = NodeId {
                    name: infos.node.clone(),
                    incarnation: infos.version.incarnation,
                };
                self.detector.expect(now, &node);
                self.averaging
                    .member_list_changed(now, &node, infos.body.clone());
            }
        }
    }

    /// Gives the detector's verdicts to averaging.
    pub fn pass_on_health(&mut self, now: Moment) {
        while let Some(change) = self.detector.poll() {
            self.averaging.health_changed(now, &change);
        }
    }
}
