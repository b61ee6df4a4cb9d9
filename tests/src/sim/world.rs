//! The event loop: it runs the nodes, and strikes them with the scenario's faults.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use zwerm_core::averaging::commit;
use zwerm_core::cluster::{NodeId, Span};

use super::network::Network;
use super::node::Node;
use super::promises::{Promises, Tally, Violation, promise};
use super::scenario::{Fault, Rng, STORM, Scenario, up_to};
use super::surroundings::{Event, Input, Surroundings};
use super::trainer::Act;

/// By this time every trainer must have committed a round that it began after the last fault.
const RECOVERY_LIMIT: Span = Span::secs(200);

pub struct World {
    around: Surroundings,
    nodes: Vec<Option<Node>>,
    lives: u64,
    rule: commit::Rule,
}

impl World {
    pub fn new(seed: u64, rule: commit::Rule, trace: bool) -> Self {
        let mut rng = Rng::seed_from_u64(seed);
        let scenario = Scenario::draw(&mut rng);
        if trace {
            println!("{scenario:?}");
        }
        let faults = scenario.faults.clone();
        let nodes: Vec<_> = scenario.trainers.iter().map(|_| None).collect();
        let mut around = Surroundings {
            rng,
            now: Span::ZERO,
            network: Network {
                delay: scenario.delay,
                loss: scenario.loss,
                cuts: Vec::new(),
            },
            scenario,
            queue: BTreeMap::new(),
            queued: 0,
            promises: Promises::default(),
            calm_from: faults.iter().map(|(at, _)| *at).fold(STORM, Span::max),
            trace,
        };
        let boots = (0..nodes.len()).map(|index| (Span::ZERO, Fault::Restart(index)));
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

    pub fn run(mut self) -> Result<Tally, Violation> {
        while let Some(((at, _), event)) = self.around.queue.pop_first() {
            self.around.now = at;
            self.around.promises.tally.events += 1;
            if at >= STORM {
                self.around.network.loss = 0.0;
            }
            match event {
                Event::Fault(fault) => self.strike(fault),
                Event::Input(index, life, input) => {
                    self.deliver(index, life, input)
                        .map_err(|broken| format!("at {at}: {broken}"))?;
                }
            }
            if at > self.around.calm_from && self.has_recovered() {
                break;
            }
            let weather = self.around.scenario.weather;
            promise!(
                at < RECOVERY_LIMIT,
                "no recovery by {at}, long after {weather:?} weather"
            );
        }
        Ok(self.around.promises.tally)
    }

    fn has_recovered(&self) -> bool {
        let trainers = || self.nodes.iter().flatten().flat_map(|node| &node.trainers);
        trainers().count() < self.around.scenario.spec.min || trainers().all(|t| t.recovered)
    }

    fn strike(&mut self, fault: Fault) {
        let around = &mut self.around;
        around.log(format_args!("{fault:?}"));
        match fault {
            Fault::Crash(index) => {
                let Some(node) = self.nodes[index].take() else {
                    return;
                };
                // A killed process closes its connections. A machine that loses power does not.
                if around.rng.random_bool(0.7) {
                    around.broadcast(index, &Input::Closed(node.id.name.clone()));
                }
                around.promises.crashed(node.id);
            }
            Fault::Restart(index) if self.nodes[index].is_none() => {
                self.lives += 1;
                let (who, trainers) = ((index, self.lives), around.scenario.trainers[index]);
                let node = Node::boot(&mut around.rng, around.now, who, trainers, self.rule);
                around.later(index, &node, Span::ZERO, Input::Beat);
                for trainer in 0..trainers {
                    let delay = up_to(&mut around.rng, Span::millis(300));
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
            Fault::Heal => around.network.cuts.clear(),
        }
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
        self.strike(Fault::Crash(index));
        Ok(())
    }
}
