//! The simulated driver: it feeds one node's state machines, and carries out their outputs.
//!
//! For each input, the event loop calls [`Environment::feed`], [`Environment::drain`] and then
//! [`Environment::inspect`]. *Drain* here means to empty the queue of outputs.

use rand::RngExt;
use zwerm_core::averaging::commit::CommitState;
use zwerm_core::averaging::{
    MemberRole, MemberSpec, Message, Outcome, Output, Rejection, Resume, StepChange, StepOptions,
    StepStatus,
};
use zwerm_core::cluster::{DetectorConfig, Duration, Moment};

use super::environment::{Environment, Input, index_of};
use super::faults::FAULT_PERIOD;
use super::invariants::step_is_sound;
use super::node::Node;
use super::scenario::{COMPUTE, Conditions};
use super::trainer::{
    Trainer, TrainerAction, TrainerStep, draw_actions, draw_options, draw_tensors,
};
use crate::sim::lanes::{Packet, Transfer};
use crate::sim::random::up_to;
use crate::sim::violation::{Violation, require};

impl Environment {
    /// Gives one input to a node.
    pub fn feed(
        &mut self,
        index: usize,
        node: &mut Node,
        now: Moment,
        input: Input,
    ) -> Result<(), Violation> {
        match input {
            Input::Beat(beat) => {
                node.detector.watch(now, |_| true, Duration::ZERO);
                node.detector.tick(now);
                if beat == 0 {
                    self.broadcast(
                        index,
                        &Input::Heartbeat(node.id.clone(), node.announce(now)),
                    );
                }
                let pause = DetectorConfig::default().heartbeat * 0.25;
                self.later(index, node, pause, Input::Beat((beat + 1) % 4));
            }
            Input::Tick => {}
            Input::Heartbeat(from, infos) => node.hear(now, &from, &infos),
            Input::Message(from, message) => {
                self.log(format_args!(
                    "n{index} hears from {}: {message:?}",
                    from.name
                ));
                node.averaging.receive(now, &from, *message);
            }
            Input::Packet(packet) => self.unpack(index, node, now, packet),
            Input::Closed(name) => node.detector.gone(&name, "its connection closed"),
            Input::Left(from) => node.detector.left(&from),
            Input::Trainer(trainer, act)
                if node.trainers[trainer].frozen_until > self.now
                    && !matches!(act, TrainerAction::SeenFrozen(_)) =>
            {
                let delay = node.trainers[trainer].frozen_until - self.now;
                self.later(index, node, delay, Input::Trainer(trainer, act));
            }
            Input::Trainer(trainer, act) => {
                self.log(format_args!("n{index}'s trainer {trainer}: {act:?}"));
                self.act(index, node, now, trainer, act)?;
            }
        }
        Ok(())
    }

    /// Gives arrived tensors to their member's exchange.
    fn unpack(&mut self, index: usize, node: &mut Node, now: Moment, packet: Packet) {
        let mut trainers = node.trainers.iter_mut();
        let Some(trainer) = trainers.find(|t| t.member.as_ref() == Some(&packet.to)) else {
            return;
        };
        let current = |t: &&mut Transfer| t.exchange.group.attempt == packet.attempt;
        let Some(transfer) = trainer.transfer.as_mut().filter(current) else {
            return trainer.parked.push(packet);
        };
        let result = transfer.receive(packet);
        if result == Some(Ok(())) {
            self.invariants.holds(&transfer.exchange);
        }
        let of = (transfer.exchange.member(), &transfer.exchange.group.attempt);
        node.averaging
            .exchange_progress(now, of, transfer.traffic.clone(), result);
        self.ship(index, std::mem::take(&mut transfer.outbox));
    }

    /// Carries out one action of the node's trainer of index `which`, and queues its next actions.
    fn act(
        &mut self,
        index: usize,
        node: &mut Node,
        now: Moment,
        which: usize,
        act: TrainerAction,
    ) -> Result<(), Violation> {
        let refused = |rejection: Rejection| rejection.to_string();
        let machine = &mut node.averaging;
        let trainer = &mut node.trainers[which];
        let mut next = Vec::new();
        match (act, trainer.member.clone(), &mut trainer.step) {
            (TrainerAction::Attach, None, _) => {
                let of_run = self.scenario.spec.clone();
                let spec = MemberSpec {
                    role: trainer.role,
                    bandwidth: self
                        .rng
                        .random_bool(0.7)
                        .then(|| self.rng.random_range(1..100)),
                    resume: self
                        .resume_states
                        .get(&(index, which))
                        .cloned()
                        .unwrap_or_default(),
                    ..match trainer.role {
                        MemberRole::Auxiliary => MemberSpec::auxiliary(of_run.run),
                        _ => of_run,
                    }
                };
                let info = machine.attach(now, spec).map_err(refused)?;
                trainer.member = Some(info.id);
                next.push((Duration::from_millis(500), TrainerAction::Step));
            }
            (TrainerAction::Step, Some(member), idle @ None) => {
                let misbehaviour = if self.now < FAULT_PERIOD {
                    self.scenario.misbehaviour
                } else {
                    0.0
                };
                let mut options = draw_options(&mut self.rng, misbehaviour);
                let drawn = (
                    draw_tensors(
                        &mut self.rng,
                        &self.scenario.spec.schema.layout,
                        misbehaviour,
                    ),
                    options.weight,
                );
                let given = trainer.carried.clone().unwrap_or(drawn);
                options.weight = given.1;
                trainer.first.get_or_insert_with(|| given.clone());
                if trainer.role == MemberRole::Auxiliary {
                    options = StepOptions {
                        weight: 0.0,
                        ..StepOptions::default()
                    };
                }
                let step = idle.insert(TrainerStep {
                    id: machine
                        .start(now, &member, options.clone())
                        .map_err(refused)?,
                    tensors: given.0,
                    weight: options.weight,
                    gather: options.gather.into_vec(),
                    loaded: !options.require_trigger,
                    began: false,
                    cancelled: false,
                    deadline: options.timeout.map(|timeout| now + timeout),
                    after_faults: self.now > self.calm_from,
                    started: self.now,
                });
                next = draw_actions(&mut self.rng, step, self.scenario.delay, misbehaviour);
                if trainer.role == MemberRole::Auxiliary
                    || matches!(self.scenario.conditions, Conditions::Mixing(_))
                {
                    next.retain(|(_, act)| !matches!(act, TrainerAction::Reweigh(..)));
                }
            }
            (TrainerAction::Permit(id), _, Some(step)) if step.id == id => {
                machine.trigger(now, &id, false).map_err(refused)?;
            }
            (TrainerAction::Trigger(id), _, Some(step)) if step.id == id => {
                step.loaded = true;
                machine.trigger(now, &id, true).map_err(refused)?;
            }
            (TrainerAction::Reweigh(id, weight), _, Some(step)) if step.id == id => {
                let change = StepChange {
                    weight: Some(weight),
                    scheduled_in: None,
                };
                let taken = machine.change(now, &id, change).is_ok();
                require!(
                    taken != step.began,
                    "step {id} took a late weight or refused a timely one"
                );
                step.weight = if taken { weight } else { step.weight };
            }
            (TrainerAction::Cancel(id, scope), _, Some(step)) if step.id == id => {
                step.cancelled = machine
                    .cancel(now, &id, scope, "its trainer")
                    .map_err(refused)?;
            }
            (TrainerAction::SeenFrozen(frozen), Some(member), _)
                if frozen == (trainer.frozen_until > self.now) =>
            {
                machine.trainer_frozen(now, &member, frozen);
            }
            (TrainerAction::Detach, Some(member), _) => {
                self.resume_states.remove(&(index, which));
                machine.detach(now, &member, "went away");
                trainer.member = None;
                next.push((
                    up_to(&mut self.rng, Duration::from_secs(2)),
                    TrainerAction::Attach,
                ));
            }
            _ => {}
        }
        for (delay, act) in next {
            self.later(index, node, delay, Input::Trainer(which, act));
        }
        Ok(())
    }

    /// Carries out the node's outputs, and returns false if it crashes on the way.
    pub fn drain(&mut self, index: usize, node: &mut Node) -> Result<bool, Violation> {
        let now = node.clock.read(self.now);
        while let Some(output) = node.averaging.poll() {
            match output {
                Output::MeasureLink { .. } | Output::CancelMeasurement => {
                    return Err("small tensors had a link measured".to_owned());
                }
                Output::Steered { .. } | Output::RecordsChanged => {}
                Output::Event { kind, text } => {
                    self.log(format_args!("n{index} notes: {text}"));
                    self.invariants.coverage.bans += u64::from(kind == "node_avoided");
                }
                Output::Send { to, message } => {
                    if self.dies_before(index, &message) {
                        return Ok(false);
                    }
                    self.send(
                        index,
                        index_of(&to),
                        &Input::Message(node.id.clone(), Box::new(message)),
                    );
                }
                Output::AnnouncementChanged => {
                    self.broadcast(
                        index,
                        &Input::Heartbeat(node.id.clone(), node.announce(now)),
                    );
                }
                Output::Exchange(exchange) => {
                    let member = Some(exchange.member());
                    let trainer = node
                        .trainers
                        .iter_mut()
                        .find(|t| t.member.as_ref() == member);
                    let trainer = trainer.ok_or("an exchange for a member that is not attached")?;
                    let step = trainer.step.as_mut().ok_or("an exchange without a step")?;
                    step.began = true;
                    self.invariants.exchange_began(&exchange, step)?;
                    let mut transfer = Transfer::start(exchange, &step.tensors);
                    let attempt = &transfer.exchange.group.attempt;
                    let parked = trainer
                        .parked
                        .drain(..)
                        .filter(|p| p.attempt == *attempt)
                        .collect();
                    self.ship(index, parked);
                    self.ship(index, std::mem::take(&mut transfer.outbox));
                    trainer.transfer = Some(transfer);
                }
                Output::AttemptEnded {
                    member,
                    attempt,
                    commit_state,
                    fault,
                    lost,
                    ..
                } => {
                    self.log(format_args!(
                        "{member} ends {attempt} {commit_state:?}: {fault:?}"
                    ));
                    let trainer = node
                        .trainers
                        .iter_mut()
                        .find(|t| t.member.as_ref() == Some(&member));
                    if let Some(trainer) =
                        trainer.filter(|_| commit_state != CommitState::Committed)
                    {
                        trainer.transfer = None;
                    }
                    self.invariants
                        .attempt_ended(&attempt, member, commit_state, lost)?;
                }
                Output::Finished(status) => {
                    self.log(format_args!(
                        "step {} ends: {:?}",
                        status.id, status.outcome
                    ));
                    let found =
                        node.trainers
                            .iter_mut()
                            .enumerate()
                            .find_map(|(which, trainer)| {
                                Some((
                                    which,
                                    trainer.step.take_if(|step| step.id == status.id)?,
                                    trainer,
                                ))
                            });
                    let (which, step, trainer) = found.ok_or("a step ended twice")?;
                    if let Some(pause) = self.retire((index, which), trainer, &status, &step)? {
                        self.later(
                            index,
                            node,
                            pause,
                            Input::Trainer(which, TrainerAction::Step),
                        );
                    }
                }
            }
        }
        Ok(true)
    }

    /// Checks how a step ended. Returns how long the trainer computes, if it steps again. `who` is
    /// the index of the node, and that of the trainer on it.
    fn retire(
        &mut self,
        who: (usize, usize),
        trainer: &mut Trainer,
        status: &StepStatus,
        step: &TrainerStep,
    ) -> Result<Option<Duration>, Violation> {
        let mean = trainer.transfer.take().map(|transfer| transfer.mean);
        if trainer.role == MemberRole::Auxiliary {
            return Ok(Some(Duration::from_millis(1)));
        }
        self.invariants
            .step_finished(status, step, mean.as_deref(), &self.scenario.spec.schema)?;
        self.check_availability(who.0, status, step)?;
        if let Some(Outcome::Done(round)) = &status.outcome {
            trainer.recovered |= step.after_faults;
            trainer.rounds += 1;
            let name = Some(status.member.clone());
            let parent = Some(round.attempt.clone());
            self.resume_states.insert(
                who,
                Resume {
                    name,
                    round: round.number,
                    parent,
                    is_outcome_unknown: false,
                },
            );
            if let Conditions::Mixing(rounds) = self.scenario.conditions {
                trainer.carried = mean.zip(round.weight);
                if trainer.rounds == rounds {
                    return Ok(None);
                }
            }
        }
        Ok(Some(up_to(&mut self.rng, COMPUTE)))
    }

    /// Whether the scenario has the node crash before it sends `message`.
    fn dies_before(&mut self, index: usize, message: &Message) -> bool {
        let Some((crash_after, reports)) = &mut self.scenario.crash_after else {
            return false;
        };
        let holding =
            matches!(message, Message::Report(r) if r.commit_state >= CommitState::Holding);
        if *crash_after != index || !holding {
            return false;
        }
        reports.checked_sub(1).map(|left| *reports = left).is_none()
    }

    /// Checks the node's steps, and queues a tick for its next deadline.
    pub fn inspect(&mut self, index: usize, node: &mut Node, now: Moment) -> Result<(), Violation> {
        let deadline = node.averaging.next_deadline();
        if deadline.is_some_and(|(at, _)| at <= now) {
            node.averaging.tick(now);
            let next = node.averaging.next_deadline();
            require!(
                next.is_none_or(|(at, _)| at > now),
                "n{index} would spin on {next:?}"
            );
            node.wakes = Some(self.now);
            self.later(index, node, Duration::ZERO, Input::Tick);
            return Ok(());
        }
        for step in node
            .trainers
            .iter()
            .filter_map(|trainer| trainer.step.as_ref())
        {
            let status = node
                .averaging
                .step(now, &step.id)
                .map_err(|lost| lost.to_string())?;
            step_is_sound(now, &status, step)?;
            require!(deadline.is_some(), "step {} waits with no timer", step.id);
        }
        if let Some(at) = deadline.map(|(at, _)| node.clock.reaches(at))
            && node.wakes.is_none_or(|queued| at < queued)
        {
            node.wakes = Some(at);
            self.later(index, node, at - self.now, Input::Tick);
        }
        Ok(())
    }
}
