//! One life of one simulated agent: the real machines, wired as the agent wires them, on a clock
//! of its own.

use rand::RngExt;
use zwerm_core::averaging::{Averaging, Config, MemberCard, commit};
use zwerm_core::cluster::{
    Announcement, Board, Detector, DetectorConfig, Incarnation, Moment, NodeId, Span, Version,
};

use super::scenario::{Rng, up_to};
use super::trainer::Trainer;

pub type Cards = Announcement<Vec<MemberCard>>;

/// A clock that starts anywhere, and runs up to a tenth fast or slow.
pub struct Clock {
    start: Moment,
    rate: f64,
}

impl Clock {
    pub fn read(&self, world: Span) -> Moment {
        self.start + world * self.rate
    }

    /// A world time at which this clock has reached `moment`.
    pub fn reaches(&self, moment: Moment) -> Span {
        (moment - self.start) * (1.0 / self.rate) + Span::from(2e-6)
    }
}

pub struct Node {
    pub id: NodeId,
    pub clock: Clock,
    pub averaging: Averaging,
    pub detector: Detector,
    pub trainers: Vec<Trainer>,
    pub frozen_until: Span,
    /// The world time of the earliest tick that is queued for it.
    pub wakes: Option<Span>,
    board: Board<Vec<MemberCard>>,
    counter: u64,
}

impl Node {
    pub fn boot(
        rng: &mut Rng,
        world: Span,
        (index, life): (usize, u64),
        trainers: usize,
        commit_rule: commit::Rule,
    ) -> Self {
        let name = format!("n{index}").parse().expect("a valid name");
        let id = NodeId {
            name,
            incarnation: Incarnation(life),
        };
        let start = Moment::START + up_to(rng, Span::secs(1_000_000));
        let clock = Clock {
            start,
            rate: rng.random_range(0.9..1.1),
        };
        let config = Config {
            patience: Span::secs(40),
            commit_rule,
            ..Config::default()
        };
        Self {
            averaging: Averaging::new(clock.read(world), id.clone(), config),
            detector: Detector::new(clock.read(world), DetectorConfig::default()),
            trainers: (0..trainers).map(|_| Trainer::default()).collect(),
            frozen_until: Span::ZERO,
            wakes: None,
            board: Board::default(),
            counter: 0,
            id,
            clock,
        }
    }

    pub fn announce(&mut self) -> Cards {
        self.counter += 1;
        Announcement {
            node: self.id.name.clone(),
            topic: "members".to_owned(),
            version: Version {
                incarnation: self.id.incarnation,
                counter: self.counter,
            },
            age: Span::ZERO,
            lifetime: Span::secs(60),
            body: self.averaging.cards(),
        }
    }

    /// A heartbeat, which here always carries its sender's members.
    pub fn hear(&mut self, now: Moment, from: &NodeId, cards: Cards) {
        self.detector.heard(now, from);
        if self.board.merge(now, cards.clone()) {
            self.averaging.cards_changed(now, from, cards.body);
        }
    }

    pub fn pass_on_health(&mut self, now: Moment) {
        while let Some(change) = self.detector.poll() {
            self.averaging.health_changed(now, &change);
        }
    }
}
