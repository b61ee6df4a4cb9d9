//! The event loop of the sharing simulator, with its clock and its network.
//!
//! Start at [`World::pass`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::seq::IndexedRandom;
use zwerm_core::cluster::{Duration, HealthChange, Moment, NodeId, NodeState};
use zwerm_core::sharing::mixing::Mixer;
use zwerm_core::tensor::{Dtype, Layout};

use super::agent::Agent;
use super::trainer::Trainer;
use super::{Coverage, Event, InjectedBug, VALUES, World};

/// The codecs that a seed draws from. `none` is the likeliest, since only its values are compared
/// with the mixing matrix.
const METHODS: [&str; 7] = [
    "none",
    "none",
    "none",
    "int8",
    "random:0.5",
    "choco:0.5:0.4",
    "topk:0.5",
];
/// The time between a node's `Event::Beat`s.
const BEAT: Duration = Duration::from_millis(250);
/// The silence after which a node counts as down, as in the real failure detector.
const DOWN_AFTER: Duration = Duration::from_millis(4_500);

impl World {
    pub fn new(mut rng: Rng, bug: Option<InjectedBug>, trace: bool) -> Self {
        let method = METHODS.choose(&mut rng).unwrap().parse().unwrap();
        let layout = Arc::new(Layout::vector(Dtype::F64, VALUES as u64).unwrap());
        let nodes = rng.random_range(1..=6);
        let members = rng.random_range(2..=8);
        let is_ranked = rng.random_bool(0.7);
        let trainer = |index| Trainer::new(&mut rng, index, index % nodes, is_ranked);
        let mut world = Self {
            trainers: (0..members).map(trainer).collect(),
            agents: (0..nodes)
                .map(|node| Agent::new(node, 1, Moment::START))
                .collect(),
            delay: Duration::from_millis(rng.random_range(1..40)),
            rng,
            now: Moment::START,
            run: "r".parse().unwrap(),
            mixer: Mixer::new(&layout, method),
            method,
            layout,
            graphs: Vec::new(),
            loss: 0.0,
            breakage: 0.0,
            cuts: BTreeSet::new(),
            is_unreliable: false,
            bug,
            trace,
            coverage: Coverage::default(),
            written_off: false,
            queue: BTreeMap::new(),
            sequence: 0,
        };
        world.set_random_graph();
        for node in 0..nodes {
            world.post(Duration::ZERO, node, Event::Graph(1));
            world.post(Duration::ZERO, node, Event::Beat);
        }
        for index in 0..members {
            let wait = Duration::from_millis(100) + world.up_to(Duration::from_secs(1));
            world.post(wait, index % nodes, Event::Trainer(index));
        }
        world
    }

    pub fn up_to(&mut self, most: Duration) -> Duration {
        most * self.rng.random::<f64>()
    }

    pub fn latency(&mut self) -> Duration {
        let straggler = if self.rng.random_bool(0.03) { 6.0 } else { 1.0 };
        self.up_to(self.delay * straggler)
    }

    /// Queues an event for a node.
    pub fn post(&mut self, after: Duration, node: usize, event: Event) {
        self.sequence += 1;
        self.queue
            .insert((self.now + after, self.sequence), (node, event));
    }

    pub fn node_of(&self, id: &NodeId) -> usize {
        id.name.as_str()[1..].parse().unwrap()
    }

    /// Whether `from` can talk to `to` directly. [`Self::hears`] also counts paths through others.
    pub fn reaches(&self, from: usize, to: usize) -> bool {
        self.agents[to].runs() && !self.cuts.contains(&(from.min(to), from.max(to)))
    }

    /// The nodes that `from` reaches, directly or through other nodes, as gossip does.
    pub fn hears(&self, from: usize) -> BTreeSet<usize> {
        let mut heard = BTreeSet::from([from]);
        for _ in &self.agents {
            let is_near = |&to: &usize| heard.iter().any(|&via| self.reaches(via, to));
            heard = &heard | &(0..self.agents.len()).filter(is_near).collect();
        }
        heard
    }

    pub fn log(&self, text: impl FnOnce() -> String) {
        if self.trace {
            println!(
                "{:10.4} {}",
                (self.now - Moment::START).as_secs_f64(),
                text()
            );
        }
    }

    /// Runs until `done` holds, for `limit` at most, and returns whether it came to hold.
    pub fn pass(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Result<bool, String> {
        let until = self.now + limit;
        while !done(self) {
            let Some(next) = self
                .queue
                .first_entry()
                .filter(|next| next.key().0 <= until)
            else {
                self.now = until;
                return Ok(false);
            };
            let ((at, _), (node, event)) = next.remove_entry();
            self.now = at;
            match event {
                Event::Trainer(index) => self.train(index)?,
                Event::Beat => self.beat(node),
                _ if self.agents[node].is_frozen => self.post(BEAT, node, event),
                _ if self.agents[node].is_dead => {}
                event => self.deliver(node, event),
            }
            self.carry_out(node);
        }
        Ok(true)
    }

    /// Stands in for heartbeats: it judges the other nodes, and repairs what gossip has missed.
    fn beat(&mut self, node: usize) {
        self.post(BEAT, node, Event::Beat);
        if !self.agents[node].runs() {
            let now = self.now;
            return self.agents[node]
                .health
                .values_mut()
                .for_each(|v| v.2 = now);
        }
        let now = self.now;
        let heard = self.hears(node);
        for other in (0..self.agents.len()).filter(|&other| other != node) {
            let is_heard = self.reaches(node, other);
            let them = &self.agents[other];
            let id = them.id.clone();
            let infos = them.machine.infos();
            let is_dead = them.is_dead;
            let version = them.version;
            let health = &mut self.agents[node].health;
            let entry = health
                .entry(other)
                .or_insert((id.clone(), NodeState::Suspect, now));
            let before = (entry.0.clone(), entry.1);
            if is_heard {
                *entry = (id.clone(), NodeState::Up, now);
            } else if is_dead || now - entry.2 >= DOWN_AFTER {
                entry.1 = NodeState::Down;
            }
            let judged = entry.0.clone();
            let state = entry.1;
            if before != (judged.clone(), state) {
                self.log(|| format!("n{node} counts n{other} {}", state.as_str()));
                let change = HealthChange {
                    node: judged,
                    state,
                    reason: None,
                };
                self.agents[node].machine.health_changed(now, &change);
            }
            if heard.contains(&other) && self.rng.random_bool(0.3) {
                self.agents[node].announced.insert(other, self.sequence);
                self.agents[node].machine.infos_changed(now, &id, infos);
                self.deliver(node, Event::Graph(version));
            }
        }
    }

    /// Gossips a node's announcements. If two arrive out of order, the receiver keeps the newer.
    pub fn gossip_infos(&mut self, node: usize) {
        let id = self.agents[node].id.clone();
        let infos = self.agents[node].machine.infos();
        for other in self.hears(node).into_iter().filter(|&other| other != node) {
            if !self.rng.random_bool(self.loss) {
                let latency = self.latency();
                let event = Event::Infos(id.clone(), self.sequence + 1, infos.clone());
                self.post(latency, other, event);
            }
        }
    }
}
