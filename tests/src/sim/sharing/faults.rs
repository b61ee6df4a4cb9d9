//! Injects faults into a sharing run, and sets new graphs as an operator would.
//!
//! Start at [`World::inject`].

use rand::RngExt;
use rand::seq::IndexedRandom;
use zwerm_core::cluster::Duration;
use zwerm_core::sharing::{Graph, Kind, Topology};

use super::agent::Agent;
use super::{Event, World};

impl World {
    /// Sets a random graph.
    pub fn set_random_graph(&mut self) {
        let size = self.trainers.len() as u32;
        let topology = if self.rng.random_bool(0.5) {
            let mut edges: Vec<_> = (1..size)
                .map(|v| (self.rng.random_range(0..v), v))
                .collect();
            for _ in 0..self.rng.random_range(0..size) {
                edges.push((
                    self.rng.random_range(0..size),
                    self.rng.random_range(0..size),
                ));
            }
            Topology::Fixed {
                size,
                edges: Graph::new(0..size, edges).edges().collect(),
                source: "a file".to_owned(),
            }
        } else {
            Topology::Generated {
                kind: *Kind::ALL.choose(&mut self.rng).unwrap(),
                degree: self.rng.random_range(2..5),
                seed: self.rng.random(),
                size: self.rng.random_bool(0.5).then_some(size),
            }
        };
        self.log(|| format!("the graph is set to {topology:?}"));
        self.graphs.push(topology);
        self.coverage.graph_changes += 1;
        for node in 0..self.agents.len() {
            let latency = self.latency();
            let version = self.graphs.len() as u64;
            self.post(latency, node, Event::Graph(version));
        }
    }

    /// Injects one random fault. Only with `deadly` may it kill a trainer.
    pub fn inject(&mut self, deadly: bool) {
        let [node, other] = [(); 2].map(|()| self.rng.random_range(0..self.agents.len()));
        let index = self.rng.random_range(0..self.trainers.len());
        let error = self.rng.random_range(0..9);
        self.log(|| format!("trouble {error}: n{node}, n{other}, trainer {index}"));
        match error {
            0 => self.agents[node].is_frozen = !self.agents[node].is_dead,
            1 => (self.agents[node].is_dead, self.agents[node].is_frozen) = (true, false),
            2 if node != other => _ = self.cuts.insert((node.min(other), node.max(other))),
            3 => {
                let pairs = (0..node).flat_map(|a| (node..self.agents.len()).map(move |b| (a, b)));
                self.cuts.extend(pairs);
            }
            4 => self.freeze_trainer(index, true),
            5 if deadly && self.trainers.iter().filter(|t| !t.is_dead).count() > 2 => {
                self.kill(index)
            }
            6 => self.set_random_graph(),
            _ => self.heal(),
        }
    }

    /// Repairs every cut, and restarts or resumes every agent and frozen trainer.
    pub fn heal(&mut self) {
        self.cuts.clear();
        for node in 0..self.agents.len() {
            let old = &self.agents[node];
            if old.is_dead {
                let version = old.version;
                self.agents[node] = Agent::new(node, old.id.incarnation.0 + 1, self.now);
                self.deliver(node, Event::Graph(version));
            }
            self.agents[node].is_frozen = false;
            self.post(Duration::ZERO, node, Event::Graph(self.graphs.len() as u64));
        }
        for index in 0..self.trainers.len() {
            self.freeze_trainer(index, false);
        }
    }

    fn freeze_trainer(&mut self, index: usize, frozen: bool) {
        let trainer = &mut self.trainers[index];
        let node = trainer.node;
        let agent = &mut self.agents[trainer.node];
        if let Some(member) = trainer.member.as_ref().filter(|_| agent.runs()) {
            trainer.is_frozen = frozen;
            agent.machine.trainer_frozen(self.now, member, frozen);
            self.carry_out(node);
        }
    }

    fn kill(&mut self, index: usize) {
        let trainer = &mut self.trainers[index];
        let node = trainer.node;
        let agent = &mut self.agents[trainer.node];
        if let Some(member) = trainer.member.as_ref().filter(|_| agent.runs()) {
            trainer.is_dead = true;
            agent.machine.detach(self.now, member);
            agent.attachments.remove(member);
            self.carry_out(node);
        }
    }
}
