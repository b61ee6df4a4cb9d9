//! The event loop: it runs the hosts, and injects the scenario's faults.
//!
//! Start at [`World::run`].

use std::collections::BTreeMap;

use rand::RngExt;
use zwerm_core::averaging::{Quorum, commit};
use zwerm_core::cluster::Duration;

use super::history::{Coverage, History};
use super::scenario::{Conditions, FIRST_FAULT, Fault, LONG_SPLIT, Scenario};
use super::trainer::Trainer;
use super::{Event, Host, World};
use crate::sim::Violation;
use crate::sim::averaging::environment::Input;
use crate::sim::averaging::node::Node;
use crate::sim::network::Network;
use crate::sim::random::Rng;
use crate::sim::violation::require;

/// This long after the last fault, all trainers must have had a round together.
const RECOVERY_LIMIT: Duration = Duration::from_secs(300);
/// A fault that is aimed at a commit is injected anyway after this long.
const AIM_LIMIT: Duration = Duration::from_secs(2);

impl World {
    pub fn new(rng: Rng, scenario: Scenario, quorum: Quorum, trace: bool) -> Self {
        let mut world = Self {
            rng,
            now: Duration::ZERO,
            quorum,
            hosts: (0..scenario.nodes).map(|_| Host::default()).collect(),
            network: Network {
                delay: scenario.delay,
                clients: vec![false; scenario.nodes],
                ..Network::default()
            },
            history: History::default(),
            nonces: BTreeMap::new(),
            faults: scenario.faults.iter().cloned().collect(),
            countdown: None,
            scenario,
            queue: BTreeMap::new(),
            serial: 0,
            last_fault: Duration::ZERO,
            trace,
        };
        world.log(format_args!("{:?}", world.scenario));
        world.after(Duration::ZERO, Event::Faults(world.faults.len()));
        world
    }

    /// Handles events until the faults are over and the run has recovered, or an invariant breaks.
    pub fn run(mut self) -> Result<Coverage, Violation> {
        while let Some(((at, _), event)) = self.queue.pop_first() {
            self.now = at;
            let is_faulty = at >= FIRST_FAULT && !self.faults.is_empty();
            self.network.loss = self.scenario.loss * f64::from(is_faulty);
            self.handle(event)
                .map_err(|broken| format!("at {at}: {broken}"))?;
            if self.faults.is_empty() && self.has_recovered() {
                break;
            }
            require!(
                at < self.last_fault + RECOVERY_LIMIT,
                "no recovery by {at}: {:?}",
                self.waits()
            );
        }
        Ok(self.history.coverage)
    }

    pub fn log(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:10.6} {what}", self.now.as_secs_f64());
        }
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.queue.insert((self.now + delay, self.serial), event);
    }

    fn handle(&mut self, event: Event) -> Result<(), Violation> {
        let index = match &event {
            Event::Faults(left) => return self.aim(*left),
            Event::Input(index, ..)
            | Event::Trainer(index, _)
            | Event::Save(index, _)
            | Event::Copy(index, _) => *index,
        };
        let host = &self.hosts[index];
        let thaws = host.agent.as_ref().map(|agent| agent.frozen_until);
        let agent = host.agent.as_ref().map(|agent| agent.id.clone());
        match event {
            _ if let Some(thaws) = thaws.filter(|at| *at > self.now) => {
                self.after(thaws - self.now, event);
                return Ok(());
            }
            Event::Input(_, target, input) if target.is_none() || target == agent => {
                self.feed(index, input)
            }
            Event::Trainer(_, target)
                if host.trainer.as_ref().is_some_and(|own| own.nonce == target) =>
            {
                self.wake_trainer(index)?;
            }
            Event::Save(_, target) if Some(&target) == agent.as_ref() => self.save_records(index),
            Event::Copy(_, state) => {
                let next = (index + 1) % self.hosts.len();
                if agent.is_some() && !self.network.is_cut(index, next) {
                    self.keep(next, &state);
                }
            }
            _ => {}
        }
        self.drain(index)
    }

    /// Injects the faults that are due, or holds them back for the next commit. The event is stale
    /// unless `left` faults still remain.
    fn aim(&mut self, left: usize) -> Result<(), Violation> {
        match self.scenario.aim {
            _ if left != self.faults.len() => Ok(()),
            Some(reports) if self.countdown.is_none() && self.now >= FIRST_FAULT => {
                self.countdown = Some(reports);
                self.after(AIM_LIMIT, Event::Faults(left));
                Ok(())
            }
            _ => self.inject_next(),
        }
    }

    /// Injects the next fault, and all others of the same time.
    pub fn inject_next(&mut self) -> Result<(), Violation> {
        self.countdown = None;
        let due = self.faults.front().map(|(at, _)| *at);
        while let Some((_, fault)) = self.faults.pop_front_if(|(at, _)| Some(*at) == due) {
            self.inject(fault)?;
        }
        self.last_fault = self.now;
        if let Some((at, _)) = self.faults.front() {
            self.after(*at - self.now, Event::Faults(self.faults.len()));
        }
        let is_dark = self.hosts.iter().all(|host| host.agent.is_none());
        if self.scenario.conditions == Conditions::Blackout && is_dark {
            let saved = (self.hosts.iter()).flat_map(|host| host.kept.iter().chain(&host.file));
            if let Some(newest) = saved.max_by_key(|state| state.position.round) {
                self.history.must_resume_from(newest.value);
            }
        }
        Ok(())
    }

    fn inject(&mut self, fault: Fault) -> Result<(), Violation> {
        self.log(format_args!("{fault:?}"));
        match fault {
            Fault::Cut(from, to) => self.network.cuts.push((from, to)),
            Fault::Split(side) => self.network.cuts.extend([(side, !side), (!side, side)]),
            Fault::Heal => {
                self.check_that_a_side_went_on()?;
                self.network.cuts.clear();
            }
            Fault::CrashAgent(index) => {
                // A killed process closes its connections. A machine that loses power does not.
                if let Some(agent) = self.end_agent(index).filter(|_| self.rng.random_bool(0.6)) {
                    self.broadcast(index, &Input::Closed(agent.id.name));
                }
            }
            Fault::StopAgent(index) => {
                self.detach(index, true)?;
                self.save_records(index);
                if let Some(agent) = self.end_agent(index) {
                    self.broadcast(index, &Input::Left(agent.id));
                }
            }
            Fault::FreezeAgent(index, lasts) => {
                if let Some(agent) = &mut self.hosts[index].agent {
                    agent.frozen_until = self.now + lasts;
                }
            }
            Fault::StartAgent(index) if self.hosts[index].agent.is_none() => {
                self.start_agent(index)
            }
            Fault::KillTrainer(index) => {
                self.detach(index, false)?;
                if let Some(trainer) = self.hosts[index].trainer.take() {
                    self.history.died(trainer.nonce);
                }
            }
            Fault::StartTrainer(index, start) if self.hosts[index].trainer.is_none() => {
                self.hosts[index].trainer = Some(Trainer::new(self.rng.random(), start));
                self.wake_after(index, Duration::ZERO);
            }
            Fault::StartAgent(_) | Fault::StartTrainer(..) => {}
        }
        Ok(())
    }

    fn start_agent(&mut self, index: usize) {
        self.serial += 1;
        let mut agent = Node::boot(
            &mut self.rng,
            self.now,
            (index, self.serial),
            &[],
            commit::rule,
        );
        let now = agent.clock.read(self.now);
        let host = &mut self.hosts[index];
        agent.averaging.restore_records(now, host.records.clone());
        let beat = Event::Input(index, Some(agent.id.clone()), Input::Beat(0));
        host.agent = Some(agent);
        if let Some(kept) = host.kept.clone() {
            self.keep(index, &kept);
        }
        self.after(Duration::ZERO, beat);
    }

    fn end_agent(&mut self, index: usize) -> Option<Node> {
        let host = &mut self.hosts[index];
        let agent = host.agent.take();
        if host.trainer.as_mut().is_some_and(Trainer::lose_agent) {
            self.wake_after(index, Duration::ZERO);
        }
        agent
    }

    fn detach(&mut self, index: usize, is_stopping: bool) -> Result<(), Violation> {
        let host = &mut self.hosts[index];
        let member = host.trainer.as_mut().and_then(|own| own.member.take());
        if let Some((agent, member)) = host.agent.as_mut().zip(member) {
            let now = agent.clock.read(self.now);
            match is_stopping {
                true => agent.averaging.suspend(now, &member, "left"),
                false => agent.averaging.detach(now, &member, "died"),
            }
        }
        self.drain(index)
    }

    fn trainers(&self) -> impl Iterator<Item = &Trainer> {
        self.hosts.iter().filter_map(|host| host.trainer.as_ref())
    }

    fn check_that_a_side_went_on(&self) -> Result<(), Violation> {
        let went_on = self
            .trainers()
            .any(|own| own.last_commit > self.now - LONG_SPLIT * 0.3);
        require!(
            went_on || self.scenario.conditions != Conditions::Split,
            "neither side of the split went on: {:?}",
            self.waits()
        );
        Ok(())
    }

    fn has_recovered(&self) -> bool {
        let first = self.trainers().next().map(|own| own.state.value);
        (self.trainers())
            .all(|own| own.last_commit > self.last_fault && Some(own.state.value) == first)
    }

    /// What each member's step waits for, to explain a failure.
    fn waits(&self) -> Vec<String> {
        let agents = self.hosts.iter().filter_map(|host| host.agent.as_ref());
        let members = agents.flat_map(|own| own.averaging.status(own.clock.read(self.now)).members);
        members
            .map(|own| (own.step.and_then(|step| step.wait)).map_or(String::new(), |w| w.text))
            .collect()
    }
}
