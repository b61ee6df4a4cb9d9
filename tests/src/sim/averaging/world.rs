//! The event loop: it runs the nodes, and injects the scenario's faults.
//!
//! Start at [`World::run`].

use std::collections::BTreeMap;

use rand::RngExt;
use zwerm_core::averaging::{MemberRole, commit};
use zwerm_core::cluster::{DetectorConfig, Duration, NodeId};

use super::environment::{Environment, Event, Input};
use super::faults::{FAULT_PERIOD, Fault};
use super::invariants::{Coverage, Invariants};
use super::node::Node;
use super::scenario::{Conditions, Scenario};
use super::trainer::{Trainer, TrainerAction, values};
use crate::sim::network::Network;
use crate::sim::random::{Rng, up_to};
use crate::sim::violation::{Violation, require};

/// By this time every trainer must have committed a round that it began after the last fault.
const RECOVERY_LIMIT: Duration = Duration::from_secs(200);

/// One simulated cluster.
pub struct World {
    env: Environment,
    /// The nodes by index, each `None` while it is down.
    nodes: Vec<Option<Node>>,
    /// How many agents have been started, which numbers their incarnations.
    incarnations: u64,
    rule: commit::Rule,
}

impl World {
    pub fn new(rng: Rng, scenario: Scenario, rule: commit::Rule, trace: bool) -> Self {
        if trace {
            println!("{scenario:?}");
        }
        let faults = scenario.faults.clone();
        let nodes: Vec<_> = scenario.trainers.iter().map(|_| None).collect();
        let mut env = Environment {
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
            invariants: Invariants::default(),
            calm_from: faults
                .iter()
                .map(|(at, _)| *at)
                .fold(FAULT_PERIOD, Duration::max),
            resume_states: BTreeMap::new(),
            trace,
        };
        let boots = (0..nodes.len()).map(|index| (Duration::ZERO, Fault::Restart(index)));
        for (at, fault) in boots.chain(faults) {
            env.after(at, Event::Fault(fault));
        }
        Self {
            env,
            nodes,
            incarnations: 0,
            rule,
        }
    }

    /// Handles events until every trainer has recovered, or an invariant breaks.
    pub fn run(&mut self) -> Result<Coverage, Violation> {
        while let Some(((at, _), event)) = self.env.queue.pop_first() {
            self.env.now = at;
            self.env.invariants.coverage.events += 1;
            if at >= FAULT_PERIOD {
                self.env.network.loss = 0.0;
            }
            match event {
                Event::Fault(fault) => self.inject(fault)?,
                Event::Input(index, incarnation, input) => {
                    self.deliver(index, incarnation, input)
                        .map_err(|broken| format!("at {at}: {broken}"))?;
                }
            }
            if self.is_over() {
                break;
            }
            let conditions = self.env.scenario.conditions;
            require!(
                at < RECOVERY_LIMIT,
                "no recovery by {at}, long after the last fault of {conditions:?}"
            );
        }
        Ok(self.env.invariants.coverage.clone())
    }

    /// The largest distance of any value from the mean of all, for [`Conditions::Mixing`].
    pub fn distance_from_the_mean(&self) -> f64 {
        let layout = &self.env.scenario.spec.schema.layout;
        let mut sums = vec![0.0; layout.bytes()];
        let mut total = 0.0;
        for (tensors, weight) in self.trainers().filter_map(|trainer| trainer.first.as_ref()) {
            for (sum, value) in sums.iter_mut().zip(values(layout, tensors)) {
                *sum += weight * value;
            }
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

    /// The trainers that have tensors.
    fn trainers(&self) -> impl Iterator<Item = &Trainer> {
        let all = self.nodes.iter().flatten().flat_map(|node| &node.trainers);
        all.filter(|trainer| trainer.role != MemberRole::Auxiliary)
    }

    /// Whether the run has done its rounds, has recovered from its faults, or has too few trainers
    /// left to recover.
    fn is_over(&self) -> bool {
        let Environment {
            scenario,
            now,
            calm_from,
            invariants,
            ..
        } = &self.env;
        if let Conditions::Mixing(rounds) = scenario.conditions {
            return invariants.coverage.commits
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

    fn inject(&mut self, fault: Fault) -> Result<(), Violation> {
        let env = &mut self.env;
        env.log(format_args!("{fault:?}"));
        match fault {
            Fault::Crash(index) => {
                let Some(node) = self.nodes[index].take() else {
                    return Ok(());
                };
                // A killed process closes its connections. A machine that loses power does not.
                if env.rng.random_bool(0.7) {
                    env.broadcast(index, &Input::Closed(node.id.name.clone()));
                }
                env.invariants.crashed(node.id);
            }
            Fault::Stop(index) => {
                if let Some(mut node) = self.nodes[index].take() {
                    let now = node.clock.read(env.now);
                    for member in node
                        .trainers
                        .iter()
                        .filter_map(|trainer| trainer.member.as_ref())
                    {
                        node.averaging
                            .detach(now, member, "left: its agent was stopped");
                    }
                    env.drain(index, &mut node)?;
                    env.broadcast(index, &Input::Left(node.id.clone()));
                    env.invariants.crashed(node.id);
                }
            }
            Fault::KillTrainer(index) => {
                env.after(
                    Duration::ZERO,
                    Event::Input(index, None, Input::Trainer(0, TrainerAction::Detach)),
                );
            }
            Fault::FreezeTrainer(index, lasts) => {
                if let Some(node) = &mut self.nodes[index] {
                    node.trainers[0].frozen_until = env.now + lasts;
                    env.calm_from = env.calm_from.max(env.now + lasts);
                    let seen = |frozen| Input::Trainer(0, TrainerAction::SeenFrozen(frozen));
                    env.later(
                        index,
                        node,
                        DetectorConfig::default().down_after,
                        seen(true),
                    );
                    env.later(index, node, lasts, seen(false));
                }
            }
            Fault::Restart(index) if self.nodes[index].is_none() => {
                self.incarnations += 1;
                let who = (index, self.incarnations);
                let trainers = &env.scenario.trainers[index];
                let node = Node::boot(&mut env.rng, env.now, who, trainers, self.rule);
                env.later(index, &node, Duration::ZERO, Input::Beat(0));
                for trainer in 0..node.trainers.len() {
                    let delay = up_to(&mut env.rng, Duration::from_millis(300));
                    env.later(
                        index,
                        &node,
                        delay,
                        Input::Trainer(trainer, TrainerAction::Attach),
                    );
                }
                self.nodes[index] = Some(node);
            }
            Fault::Restart(_) => {}
            Fault::Freeze(index, lasts) => {
                if let Some(node) = &mut self.nodes[index] {
                    node.frozen_until = env.now + lasts;
                    env.calm_from = env.calm_from.max(node.frozen_until);
                }
            }
            Fault::Cut(from, to) => env.network.cuts.push((from, to)),
            Fault::Stall(from, to) => env.network.stalls.push((from, to)),
            Fault::Heal => (env.network.cuts, env.network.stalls) = Default::default(),
        }
        Ok(())
    }

    /// Gives an input to a node, unless that is down. A frozen node gets it later.
    fn deliver(
        &mut self,
        index: usize,
        incarnation: Option<NodeId>,
        input: Input,
    ) -> Result<(), Violation> {
        let env = &mut self.env;
        let Some(node) = &mut self.nodes[index] else {
            return Ok(());
        };
        if incarnation
            .as_ref()
            .is_some_and(|incarnation| *incarnation != node.id)
        {
            return Ok(());
        }
        if node.frozen_until > env.now {
            env.after(
                node.frozen_until - env.now,
                Event::Input(index, incarnation, input),
            );
            return Ok(());
        }
        let now = node.clock.read(env.now);
        if node.wakes.take_if(|at| *at <= env.now).is_some() {
            node.averaging.tick(now);
        }
        let mut alive = env.drain(index, node)?;
        if alive {
            env.feed(index, node, now, input)?;
            node.pass_on_health(now);
            alive = env.drain(index, node)?;
        }
        if alive {
            return env.inspect(index, node, now);
        }
        self.inject(Fault::Crash(index))
    }
}
