//! A simulated agent: the real sharing machine, under a driver that moves each pull's bytes at
//! once.
//!
//! [`World::deliver`] gives the machine its inputs, and [`World::carry_out`] handles its outputs.

use std::collections::BTreeMap;

use rand::RngExt;
use zwerm_core::cluster::{Duration, Incarnation, MemberId, Moment, NodeId, NodeState};
use zwerm_core::codec::{Contribution, Packet};
use zwerm_core::sharing::mixing::{ChunkSum, Scratch};
use zwerm_core::sharing::{Config, Output, Pull, PullError, Sharing};

use super::{Event, InjectedBug, VALUES, World};

/// About how long a pull from an unreachable node hangs, on average, before it fails as stalled.
const STALL: Duration = Duration::from_secs(10);

/// The agent's buffers for one member.
#[derive(Default)]
pub struct Attachment {
    /// The member's index in `World::trainers`.
    pub trainer: usize,
    /// CHOCO's public copy of the member's values.
    public: Vec<u8>,
    /// What the codec packed last, and for which attempt.
    packet: (u64, Packet),
    /// Counts the restarts of the sum, so that the pulls of an earlier one are ignored.
    generation: u64,
}

/// One incarnation of a simulated agent.
pub struct Agent {
    pub id: NodeId,
    pub machine: Sharing,
    pub attachments: BTreeMap<MemberId, Attachment>,
    pub is_frozen: bool,
    pub is_dead: bool,
    /// The version of the graph that the agent knows.
    pub version: u64,
    /// For each other node: its incarnation, its state, and when it was last heard.
    pub health: BTreeMap<usize, (NodeId, NodeState, Moment)>,
    /// For each other node, the number of the newest announcement that has been taken from it.
    pub announced: BTreeMap<usize, u64>,
    /// The last serial that was used for a member's or a step's id.
    pub serial: u64,
    /// The time of the earliest queued `Event::Tick`.
    alarm: Option<Moment>,
}

impl Agent {
    pub fn new(node: usize, incarnation: u64, now: Moment) -> Self {
        let id = NodeId {
            name: format!("n{node}").parse().unwrap(),
            incarnation: Incarnation(incarnation),
        };
        let config = Config {
            patience: Duration::from_secs(600),
            assembly: Duration::from_secs(15),
        };
        Self {
            machine: Sharing::new(now, id.clone(), config),
            id,
            attachments: BTreeMap::new(),
            is_frozen: false,
            is_dead: false,
            version: 0,
            health: BTreeMap::new(),
            announced: BTreeMap::new(),
            serial: 0,
            alarm: None,
        }
    }

    /// Whether the agent is running: neither frozen nor dead.
    pub fn runs(&self) -> bool {
        !self.is_frozen && !self.is_dead
    }
}

impl World {
    /// Gives an event to a node's machine.
    pub fn deliver(&mut self, node: usize, event: Event) {
        let now = self.now;
        match event {
            Event::Message(from, message) => {
                self.log(|| format!("{} -> {}: {:?}", message.from, message.to, message.body));
                self.agents[node].machine.receive(now, &from, *message);
            }
            Event::Infos(from, number, infos) => {
                let sender = self.node_of(&from);
                let latest = self.agents[node].announced.entry(sender).or_default();
                if number > *latest {
                    *latest = number;
                    self.agents[node].machine.infos_changed(now, &from, infos);
                }
            }
            Event::Graph(version) if version > self.agents[node].version => {
                let graph = (version, self.graphs[version as usize - 1].clone());
                self.agents[node].version = version;
                (self.agents[node].machine).graph_changed(now, &self.run, Some(graph));
            }
            Event::Packed(member, attempt, slot, publish) => {
                self.pack(node, &member, attempt, slot, publish)
            }
            Event::Pulled(generation, pull) => self.pull(node, generation, *pull),
            Event::Tick => {
                self.agents[node].alarm = None;
                self.agents[node].machine.tick(now);
            }
            Event::Graph(_) | Event::Beat | Event::Trainer(_) => {}
        }
    }

    /// Carries out a node's outputs, and queues a tick for its next deadline.
    pub fn carry_out(&mut self, node: usize) {
        while let Some(output) = self.agents[node].machine.poll() {
            let latency = self.latency();
            let attachments = &mut self.agents[node].attachments;
            match output {
                Output::Send(message) => {
                    let from = self.agents[node].id.clone();
                    let to = self.node_of(&message.to.node);
                    let is_cut = self.cuts.contains(&(node.min(to), node.max(to)));
                    if !is_cut && !self.rng.random_bool(self.loss) {
                        // Without faults, messages stay in order, as on a lane.
                        let latency = if self.is_unreliable {
                            latency
                        } else {
                            self.delay
                        };
                        self.post(latency, to, Event::Message(from, message));
                    }
                }
                Output::Pack {
                    member,
                    attempt,
                    slot,
                    publish,
                } => {
                    self.trainers[attachments[&member].trainer].is_packing = true;
                    self.post(
                        latency * 0.1,
                        node,
                        Event::Packed(member, attempt, slot, publish),
                    );
                }
                Output::Restart { member, kept } => {
                    let Some(attachment) = attachments.get_mut(&member) else {
                        continue;
                    };
                    attachment.generation += 1;
                    if !kept {
                        self.trainers[attachment.trainer].sum.fill(0);
                    }
                }
                Output::Halt { member } => {
                    attachments.entry(member).and_modify(|a| a.generation += 1);
                }
                Output::Pull(pull) => {
                    let generation = attachments[&pull.request.asker].generation;
                    self.post(latency * 3.0, node, Event::Pulled(generation, pull));
                }
                Output::Instruction(_) => {}
                Output::AnnouncementChanged => self.gossip_infos(node),
                Output::Event { kind, text, .. } => {
                    self.log(|| text);
                    self.written_off |= kind == "edge_written_off";
                    self.coverage.compensations += u64::from(kind == "edge_compensated");
                }
            }
        }
        let agent = &mut self.agents[node];
        if let Some(due) = agent.machine.next_deadline()
            && agent.alarm.is_none_or(|alarm| due < alarm)
        {
            agent.alarm = Some(due);
            self.post(due - self.now, node, Event::Tick);
        }
    }

    /// Carries out `Output::Pack`: sketches and encodes a slot's values, and tells the machine.
    fn pack(&mut self, node: usize, member: &MemberId, attempt: u64, slot: usize, publish: bool) {
        let Some(attachment) = self.agents[node].attachments.get_mut(member) else {
            return;
        };
        let trainer = &mut self.trainers[attachment.trainer];
        let values = &mut trainer.slots[slot];
        trainer.is_packing = false;
        let result = self.mixer.sketch(values).map(|_| {
            attachment.public.resize(8 * VALUES, 0);
            if publish {
                attachment.public.copy_from_slice(values);
            }
            attachment.packet = (
                attempt,
                self.mixer.pack(attempt, values, &mut attachment.public),
            );
        });
        self.agents[node]
            .machine
            .packed(self.now, member, attempt, result);
    }

    /// Carries out a pull, which may break or stall.
    fn pull(&mut self, node: usize, generation: u64, pull: Pull) {
        let asker = pull.request.asker.clone();
        let attachment = self.agents[node].attachments.get(&asker);
        if attachment.is_none_or(|attachment| attachment.generation != generation) {
            return;
        }
        let source = self.node_of(&pull.request.source.node);
        let broken = || PullError::Broken("the lane broke".to_owned());
        let result = if self.agents[source].is_dead {
            Err((broken(), false))
        } else if !self.reaches(node, source) && self.rng.random_bool(0.98) {
            return self.post(
                STALL * 0.02,
                node,
                Event::Pulled(generation, Box::new(pull)),
            );
        } else if !self.reaches(node, source) {
            Err((PullError::Stalled("the lane stalled".to_owned()), false))
        } else {
            let breaks = source != node && self.rng.random_bool(self.breakage);
            self.coverage.broken_pulls += u64::from(breaks);
            match self.add(node, source, &pull, breaks) {
                None => Err((PullError::Refused, false)),
                Some(()) if breaks => {
                    Err((broken(), self.bug != Some(InjectedBug::KeepsBrokenFlows)))
                }
                Some(()) => Ok(()),
            }
        };
        self.log(|| format!("{pull:?}: {result:?}"));
        self.agents[node]
            .machine
            .pulled(self.now, &asker, pull.number, result);
    }

    /// Adds the pulled flow to the asker's sum, or only its first half if the pull `breaks`.
    /// Returns `None` if the source no longer has the tensors.
    fn add(&mut self, node: usize, source: usize, pull: &Pull, breaks: bool) -> Option<()> {
        let side = |node: usize, member, attempt, (slot, round): (usize, u64)| {
            let attachment = self.agents[node].attachments.get(member)?;
            let (packed, packet) = &attachment.packet;
            let side = Contribution {
                values: &self.trainers[attachment.trainer].slots[slot],
                round,
                packet: if *packed == attempt { packet } else { &[] },
            };
            Some((attachment.trainer, side))
        };
        let request = &pull.request;
        let [sending, adding] = &mut [(); 2].map(|()| Scratch::default());
        let held = self.agents[source]
            .machine
            .source(&request.source, request.attempt)?;
        let (_, theirs) = side(source, &request.source, request.attempt, held)?;
        let (own, ours) = side(node, &request.asker, pull.attempt, (pull.slot, pull.round))?;
        let frame = self.mixer.encode(0, request.form, theirs, sending)?;
        let mut sum = self.trainers[own].sum.clone();
        let is_payment = pull.attempt != self.trainers[own].loaded;
        let into = ChunkSum {
            bytes: &mut sum,
            is_blank: false,
        };
        let added = self
            .mixer
            .add_flow((0, request.form), ours, frame, pull.weight, into, adding);
        assert_eq!(added, Ok(()));
        if !(is_payment && self.bug == Some(InjectedBug::SkipsPayments)) {
            let added = if breaks { 4 * VALUES } else { 8 * VALUES };
            self.trainers[own].sum[..added].copy_from_slice(&sum[..added]);
        }
        Some(())
    }
}
