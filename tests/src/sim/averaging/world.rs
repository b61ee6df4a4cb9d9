//! The event loop: it runs the nodes, and strikes them with the scenario's faults.

use std::collections::BTreeMap;

use rand::RngExt;
use zwerm_core::averaging::{MemberRole, commit};
use zwerm_core::cluster::{DetectorConfig, Duration, NodeId};

use crate::sim::network::Network;
use crate::sim::random::{Rng, up_to};
use crate::sim::violation::{promise, Violation};
use super::faults::{Fault, STORM};
use super::node::Node;
use super::promises::{Promises, Tally};
use super::scenario::{Scenario, Weather};
use super::surroundings::{Event, Input, Surroundings};
use super::trainer::{Act, Trainer, values};

/// By this time every trainer must have committed a round that it began after the last fault.
const RECOVERY_LIMIT: Duration = Duration::from_secs(200);

pub struct World {
    around: Surroundings,
    nodes: Vec<Option<Node>>,
    lives: u64,
    rule: commit::Rule,
}

impl World {
    pub fn new(rng: Rng, scenario: Scenario, rule: commit::Rule, trace: bool) -> Self {
        if trace {
            println!("{scenario:?}");
        }
        let faults = scenario.faults.clone();
        let nodes: Vec<_> = scenario.trainers.iter().map(|_| None).collect();
        let mut around = Surroundings {
            rng,
            now: Duration::ZERO,
            network: Network {
                delay: scenario.delay,
                loss: scenario.loss,
                clients: scenario
                    .trainers
                    .iter()
                    .map(|roles| roles[..] == [MemberRole::Client])
                    .collect(),
                ..Network::default()
            },
            scenario,
            queue: BTreeMap::new(),
            queued: 0,
            promises: Promises::default(),
            calm_from: faults.iter().map(|(at, _)| *at).fold(STORM, Duration::max),
            memories: BTreeMap::new(),
            trace,
        };
        let boots = (0..nodes.len()).map(|index| (Duration::ZERO, Fault::Restart(index)));
        boots
            .chain(faults)
            .for_each(|(at, fault)| around.after(at, Event::Fault(fault)));
        Self {
            around,
            nodes,
            lives: 0,
            rule,
        }
    }

    pub fn run(&mut self) -> Result<Tally, Violation> {
        while let Some(((at, _), event)) = self.around.queue.pop_first() {
            self.around.now = at;
            self.around.promises.tally.events += 1;
            if at >= STORM {
                self.around.network.loss = 0.0;
            }
            match event {
                Event::Fault(fault) => self.strike(fault)?,
                Event::Input(index, life, input) => {
                    self.deliver(index, life, input)
                        .map_err(|broken| format!("at {at}: {broken}"))?;
                }
            }
            if self.is_over() {
                break;
            }
            let weather = self.around.scenario.weather;
            promise!(
                at < RECOVERY_LIMIT,
                "no recovery by {at}, long after {weather:?} weather"
            );
        }
        Ok(self.around.promises.tally.clone())
    }

    /// For [`Weather::Mixing`].
    pub fn distance_from_the_mean(&self) -> f64 {
        let layout = &self.around.scenario.spec.schema.layout;
        let (mut sums, mut total) = (vec![0.0; layout.bytes()], 0.0);
        for (tensors, weight) in self.trainers().filter_map(|trainer| trainer.first.as_ref()) {
            sums.iter_mut()
                .zip(values(layout, tensors))
                .for_each(|(sum, value)| *sum += weight * value);
            total += weight;
        }
        let distance = |trainer: &Trainer| {
            let (tensors, _) = trainer.carried.as_ref()?;
            let each = values(layout, tensors).into_iter().zip(&sums);
            each.map(|(value, sum)| (value - sum / total).abs())
                .reduce(f64::max)
        };
        self.trainers()
            .map(|trainer| distance(trainer).unwrap_or(f64::INFINITY))
            .fold(0.0, f64::max)
    }

    /// Those that have tensors.
    fn trainers(&self) -> impl Iterator<Item = &Trainer> {
        let all = self.nodes.iter().flatten().flat_map(|node| &node.trainers);
        all.filter(|trainer| trainer.role != MemberRole::Auxiliary)
    }

    fn is_over(&self) -> bool {
        let Surroundings {
            scenario,
            now,
            calm_from,
            promises,
            ..
        } = &self.around;
        if let Weather::Mixing(rounds) = scenario.weather {
            return promises.tally.commits
                == rounds * scenario.trainers.iter().map(Vec::len).sum::<usize>() as u64;
        }
        let can_reduce = || {
            self.trainers()
                .any(|trainer| trainer.role == MemberRole::Full)
        };
        now > calm_from
            && (self.trainers().count() < scenario.spec.min
                || !can_reduce()
                || self.trainers().all(|t| t.recovered))
    }

    fn strike(&mut self, fault: Fault) -> Result<(), Violation> {
        let around = &mut self.around;
        around.log(format_args!("{fault:?}"));
        match fault {
            Fault::Crash(index) => {
                let Some(node) = self.nodes[index].take() else {
                    return Ok(());
                };
                // A killed process closes its connections. A machine that loses power does not.
                if around.rng.random_bool(0.7) {
                    around.broadcast(index, &Input::Closed(node.id.name.clone()));
                }
                around.promises.crashed(node.id);
            }
            Fault::Stop(index) => {
                if let Some(mut node) = self.nodes[index].take() {
                    let now = node.clock.read(around.now);
                    for member in node
                        .trainers
                        .iter()
                        .filter_map(|trainer| trainer.member.as_ref())
                    {
                        node.averaging
                            .detach(now, member, "left: its agent was stopped");
                    }
                    around.drain(index, &mut node)?;
                    around.broadcast(index, &Input::Left(node.id.clone()));
                    around.promises.crashed(node.id);
                }
            }
            Fault::KillTrainer(index) => {
                around.after(
                    Duration::ZERO,
                    Event::Input(index, None, Input::Trainer(0, Act::Detach)),
                );
            }
            Fault::FreezeTrainer(index, lasts) => {
                if let Some(node) = &mut self.nodes[index] {
                    node.trainers[0].frozen_until = around.now + lasts;
                    around.calm_from = around.calm_from.max(around.now + lasts);
                    let seen = |frozen| Input::Trainer(0, Act::SeenFrozen(frozen));
                    around.later(
                        index,
                        node,
                        DetectorConfig::default().down_after,
                        seen(true),
                    );
                    around.later(index, node, lasts, seen(false));
                }
            }
            Fault::Restart(index) if self.nodes[index].is_none() => {
                self.lives += 1;
                let (who, trainers) = ((index, self.lives), &around.scenario.trainers[index]);
                let node = Node::boot(&mut around.rng, around.now, who, trainers, self.rule);
                around.later(index, &node, Duration::ZERO, Input::Beat(0));
                for trainer in 0..node.trainers.len() {
                    let delay = up_to(&mut around.rng, Duration::from_millis(300));
                    around.later(index, &node, delay, Input::Trainer(trainer, Act::Attach));
                }
                self.nodes[index] = Some(node);
            }
            Fault::Restart(_) => {}
            Fault::Freeze(index, lasts) => {
                if let Some(node) = &mut self.nodes[index] {
                    node.frozen_until = around.now + lasts;
                    around.calm_from = around.calm_from.max(node.frozen_until);
                }
            }
            Fault::Cut(from, to) => around.network.cuts.push((from, to)),
            Fault::Stall(from, to) => around.network.stalls.push((from, to)),
            Fault::Heal => (around.network.cuts, around.network.stalls) = Default::default(),
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        index: usize,
        life: Option<NodeId>,
        input: Input,
    ) -> Result<(), Violation> {
        let around = &mut self.around;
        let Some(node) = &mut self.nodes[index] else {
            return Ok(());
        };
        if life.as_ref().is_some_and(|life| *life != node.id) {
            return Ok(());
        }
        if node.frozen_until > around.now {
            around.after(
                node.frozen_until - around.now,
                Event::Input(index, life, input),
            );
            return Ok(());
        }
        let now = node.clock.read(around.now);
        if node.wakes.take_if(|at| *at <= around.now).is_some() {
            node.averaging.tick(now);
        }
        let mut alive = around.drain(index, node)?;
        if alive {
            around.feed(index, node, now, input)?;
            node.pass_on_health(now);
            alive = around.drain(index, node)?;
        }
        if alive {
            return around.inspect(index, node, now);
        }
        self.strike(Fault::Crash(index))
    }
}
