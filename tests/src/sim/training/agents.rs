//! The simulated driver: [`World::feed`] gives inputs to one node's state machines, and
//! [`World::drain`] carries out their outputs.

use zwerm_core::averaging::commit::CommitState;
use zwerm_core::averaging::{Exchange, Message, Output, StoredCheckpoint};
use zwerm_core::cluster::{DetectorConfig, Duration};

use super::history::State;
use super::scenario::Fault;
use super::trainer::run_name;
use super::{Event, World};
use crate::sim::Violation;
use crate::sim::averaging::environment::{Input, index_of};
use crate::sim::lanes::{Packet, Transfer};
use crate::sim::random::up_to;

impl World {
    /// Gives one input to the agent of node `index`, if that is running.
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
            Input::Heartbeat(from, member_lists) => agent.hear(now, &from, &member_lists),
            Input::Message(from, message) => agent.averaging.receive(now, &from, *message),
            Input::Closed(name) => agent.detector.gone(&name, "its connection closed"),
            Input::Left(from) => agent.detector.left(&from),
            Input::Packet(packet) => self.unpack(index, packet),
            Input::Tick | Input::Trainer(..) => {}
        }
    }

    /// Carries out the node's outputs, and queues a tick for its next deadline.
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
                    let is_about_result = matches!(&message, Message::Report(r) if r.commit_state >= CommitState::Holding);
                    self.send(index, index_of(&to), &Input::Message(id, Box::new(message)));
                    if is_about_result {
                        self.count_down()?;
                    }
                }
                Output::AnnouncementChanged => self.announce(index),
                Output::RecordsChanged => {
                    let delay = up_to(&mut self.rng, Duration::from_millis(100));
                    self.after(delay, Event::Save(index, id));
                }
                Output::Exchange(exchange) => self.begin_exchange(index, exchange),
                Output::AttemptEnded {
                    attempt,
                    commit_state,
                    ..
                } => {
                    self.log(format_args!("n{index} ends {attempt} {commit_state:?}"));
                    let trainer = self.hosts[index].trainer.as_mut();
                    if let Some(trainer) =
                        trainer.filter(|_| commit_state != CommitState::Committed)
                    {
                        trainer.transfer = None;
                    }
                }
                Output::Finished(status) => {
                    if let Some(outcome) = &status.outcome {
                        self.log(format_args!("n{index}: {outcome}"));
                    }
                    self.step_finished(index, &status)?;
                }
                Output::Event { text, .. } => self.log(format_args!("n{index} notes: {text}")),
                Output::MeasureLink { .. } | Output::CancelMeasurement | Output::Steered { .. } => {
                }
            }
        }
        Ok(())
    }

    /// Writes the agent's run records to its simulated disk, and tells the agent so.
    pub fn save_records(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if let Some(agent) = &mut host.agent {
            host.records = agent.averaging.records().to_vec();
            (agent.averaging).records_saved(agent.clock.read(self.now), &host.records);
        }
    }

    /// Gives a checkpoint to the node's agent to keep, unless it has a later checkpoint.
    pub fn keep(&mut self, index: usize, state: &State) {
        let host = &mut self.hosts[index];
        let Some(agent) = &mut host.agent else { return };
        let kept = host
            .kept
            .take()
            .filter(|kept| kept.position.is_later_than(&state.position));
        let stored = StoredCheckpoint {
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

    /// Counts one report, and injects the faults that are aimed at a commit once enough have
    /// passed.
    fn count_down(&mut self) -> Result<(), Violation> {
        let Some(left) = self.countdown.as_mut() else {
            return Ok(());
        };
        *left = left.saturating_sub(1);
        let is_sudden = |(_, fault): &(Duration, Fault)| !matches!(fault, Fault::StopAgent(_));
        match *left == 0 && self.faults.front().is_some_and(is_sudden) {
            true => self.inject_next(),
            false => Ok(()),
        }
    }

    fn announce(&mut self, index: usize) {
        if let Some(agent) = &mut self.hosts[index].agent {
            let member_lists = agent.announce(agent.clock.read(self.now));
            let heartbeat = Input::Heartbeat(agent.id.clone(), member_lists);
            self.broadcast(index, &heartbeat);
        }
    }

    /// Sends a control message, which the network may lose or repeat.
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
            self.nonces.insert(own.id.clone(), trainer.nonce);
        }
        let mut transfer = Transfer::start(exchange, &trainer.tensors);
        let mut packets = std::mem::take(&mut trainer.parked);
        packets.retain(|packet| packet.attempt == transfer.exchange.group.attempt);
        packets.append(&mut transfer.outbox);
        trainer.transfer = Some(transfer);
        self.ship(index, packets);
    }

    /// Gives arrived tensors to their exchange, or parks them until that starts.
    fn unpack(&mut self, index: usize, packet: Packet) {
        let host = &mut self.hosts[index];
        let trainer = (host.trainer.as_mut()).filter(|own| own.member.as_ref() == Some(&packet.to));
        let (Some(agent), Some(trainer)) = (&mut host.agent, trainer) else {
            return;
        };
        let is_current = |own: &&mut Transfer| own.exchange.group.attempt == packet.attempt;
        let Some(transfer) = trainer.transfer.as_mut().filter(is_current) else {
            return trainer.parked.push(packet);
        };
        let result = transfer.receive(packet);
        trainer.mean_is_whole |= result == Some(Ok(()));
        let of = (transfer.exchange.member(), &transfer.exchange.group.attempt);
        let now = agent.clock.read(self.now);
        (agent.averaging).exchange_progress(now, of, transfer.traffic.clone(), result);
        let packets = std::mem::take(&mut transfer.outbox);
        self.ship(index, packets);
    }

    /// Sends tensors over lanes. Each packet arrives exactly once, unless its path is cut.
    fn ship(&mut self, from: usize, packets: Vec<Packet>) {
        for packet in packets {
            let to = index_of(&packet.to.node.name);
            if let Some(delay) = self.network.lane(&mut self.rng, from, to) {
                self.after(delay, Event::Input(to, None, Input::Packet(packet)));
            }
        }
    }
}
