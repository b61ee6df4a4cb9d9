//! The agent's shell, simulated: it feeds one node's machines, and carries out their outputs.

use zwerm_core::averaging::{Exchange, Message, Output, Stored};
use zwerm_core::averaging::commit::Standing;
use zwerm_core::cluster::{DetectorConfig, Duration};

use crate::sim::Violation;
use crate::sim::averaging::surroundings::{Input, index_of};
use crate::sim::lanes::{Parcel, Transfer};
use crate::sim::random::up_to;
use super::{Event, World};
use super::chronicle::State;
use super::scenario::Fault;
use super::trainer::run_name;

impl World {
    pub fn feed(&mut self, index: usize, input: Input) {
        let Some(agent) = &mut self.hosts[index].agent else {
            return;
        };
        let now = agent.clock.read(self.now);
        if agent.wakes.take_if(|at| *at <= self.now).is_some() {
            agent.averaging.tick(now);
        }
        match input {
            Input::Beat(beat) => {
                agent.detector.watch(now, |_| true, Duration::ZERO);
                agent.detector.tick(now);
                let next = Event::Input(index, Some(agent.id.clone()), Input::Beat((beat + 1) % 4));
                self.after(DetectorConfig::default().heartbeat * 0.25, next);
                if beat == 0 {
                    self.announce(index);
                }
            }
            Input::Heartbeat(from, rolls) => agent.hear(now, &from, &rolls),
            Input::Message(from, message) => agent.averaging.receive(now, &from, *message),
            Input::Closed(name) => agent.detector.gone(&name, "its connection closed"),
            Input::Left(from) => agent.detector.left(&from),
            Input::Parcel(parcel) => self.unpack(index, parcel),
            Input::Tick | Input::Trainer(..) => {}
        }
    }

    /// Carries out the node's outputs, and sees that it will be woken for its next deadline.
    pub fn drain(&mut self, index: usize) -> Result<(), Violation> {
        while let Some(agent) = &mut self.hosts[index].agent {
            agent.pass_on_health(agent.clock.read(self.now));
            let Some(output) = agent.averaging.poll() else {
                let due = (agent.averaging.next_deadline()).map(|(at, _)| agent.clock.reaches(at));
                if let Some(at) = due.filter(|at| agent.wakes.is_none_or(|queued| *at < queued)) {
                    agent.wakes = Some(at);
                    let tick = Event::Input(index, Some(agent.id.clone()), Input::Tick);
                    self.after(at - self.now, tick);
                }
                break;
            };
            let id = agent.id.clone();
            match output {
                Output::Send { to, message } => {
                    let is_about_result =
                        matches!(&message, Message::Report(r) if r.standing >= Standing::Holding);
                    self.send(index, index_of(&to), &Input::Message(id, Box::new(message)));
                    if is_about_result {
                        self.count_down()?;
                    }
                }
                Output::CardsChanged => self.announce(index),
                Output::RecordsChanged => {
                    let delay = up_to(&mut self.rng, Duration::from_millis(100));
                    self.after(delay, Event::Save(index, id));
                }
                Output::Exchange(exchange) => self.begin_exchange(index, exchange),
                Output::AttemptEnded {
                    attempt, standing, ..
                } => {
                    self.log(format_args!("n{index} ends {attempt} {standing:?}"));
                    let trainer = self.hosts[index].trainer.as_mut();
                    if let Some(trainer) = trainer.filter(|_| standing != Standing::Committed) {
                        trainer.transfer = None;
                    }
                }
                Output::Finished(status) => {
                    if let Some(outcome) = &status.outcome {
                        self.log(format_args!("n{index}: {outcome}"));
                    }
                    self.step_finished(index, &status)?;
                }
                Output::Note { text, .. } => self.log(format_args!("n{index} notes: {text}")),
                Output::Survey { .. } | Output::Steered { .. } => {}
            }
        }
        Ok(())
    }

    pub fn save_records(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if let Some(agent) = &mut host.agent {
            host.records = agent.averaging.records().to_vec();
            (agent.averaging).records_saved(agent.clock.read(self.now), &host.records);
        }
    }

    /// That node's agent keeps a checkpoint, unless it has a later one.
    pub fn keep(&mut self, index: usize, state: &State) {
        let host = &mut self.hosts[index];
        let Some(agent) = &mut host.agent else { return };
        let kept = host
            .kept
            .take()
            .filter(|kept| kept.position.is_later_than(&state.position));
        let stored = Stored {
            run: run_name(),
            position: (host
                .kept
                .insert(kept.unwrap_or_else(|| state.clone()))
                .position)
                .without_voters(),
            ended: false,
        };
        (agent.averaging).set_stored(agent.clock.read(self.now), vec![stored]);
    }

    pub fn broadcast(&mut self, from: usize, input: &Input) {
        for to in (0..self.hosts.len()).filter(|&to| to != from) {
            self.send(from, to, input);
        }
    }

    /// Strikes the faults that are aimed at a commit, if this is the report that they wait for.
    fn count_down(&mut self) -> Result<(), Violation> {
        let Some(left) = self.countdown.as_mut() else {
            return Ok(());
        };
        *left = left.saturating_sub(1);
        let is_sudden = |(_, fault): &(Duration, Fault)| !matches!(fault, Fault::StopAgent(_));
        match *left == 0 && self.faults.front().is_some_and(is_sudden) {
            true => self.strike_next(),
            false => Ok(()),
        }
    }

    fn announce(&mut self, index: usize) {
        if let Some(agent) = &mut self.hosts[index].agent {
            let rolls = agent.announce(agent.clock.read(self.now));
            let heartbeat = Input::Heartbeat(agent.id.clone(), rolls);
            self.broadcast(index, &heartbeat);
        }
    }

    fn send(&mut self, from: usize, to: usize, input: &Input) {
        for delay in self.network.datagram(&mut self.rng, from, to) {
            self.after(delay, Event::Input(to, None, input.clone()));
        }
    }

    fn begin_exchange(&mut self, index: usize, exchange: Exchange) {
        if exchange.saves_first {
            self.save_records(index);
        }
        let Some(trainer) = &mut self.hosts[index].trainer else {
            return;
        };
        let voters = exchange
            .group
            .next
            .iter()
            .flat_map(|next| next.voters.iter());
        for own in voters.filter(|voter| voter.name == *exchange.name(exchange.rank)) {
            self.lives.insert(own.id.clone(), trainer.life);
        }
        let mut transfer = Transfer::start(exchange, &trainer.tensors);
        let mut parcels = std::mem::take(&mut trainer.parked);
        parcels.retain(|parcel| parcel.attempt == transfer.exchange.group.attempt);
        parcels.append(&mut transfer.outbox);
        trainer.transfer = Some(transfer);
        self.ship(index, parcels);
    }

    fn unpack(&mut self, index: usize, parcel: Parcel) {
        let host = &mut self.hosts[index];
        let trainer = (host.trainer.as_mut()).filter(|own| own.member.as_ref() == Some(&parcel.to));
        let (Some(agent), Some(trainer)) = (&mut host.agent, trainer) else {
            return;
        };
        let is_current = |own: &&mut Transfer| own.exchange.group.attempt == parcel.attempt;
        let Some(transfer) = trainer.transfer.as_mut().filter(is_current) else {
            return trainer.parked.push(parcel);
        };
        let result = transfer.receive(parcel);
        trainer.mean_is_whole |= result == Some(Ok(()));
        let of = (transfer.exchange.member(), &transfer.exchange.group.attempt);
        let now = agent.clock.read(self.now);
        (agent.averaging).exchange_progress(now, of, transfer.traffic.clone(), result);
        let parcels = std::mem::take(&mut transfer.outbox);
        self.ship(index, parcels);
    }

    fn ship(&mut self, from: usize, parcels: Vec<Parcel>) {
        for parcel in parcels {
            let to = index_of(&parcel.to.node.name);
            if let Some(delay) = self.network.lane(&mut self.rng, from, to) {
                self.after(delay, Event::Input(to, None, Input::Parcel(parcel)));
            }
        }
    }
}
