//! Describes a member: its trainer's next instruction, its status, its traffic and its events.
//!
//! Start at [`Member::instruction`] and [`Member::status`].

use super::attempt::{Attempt, Edge, Phase};
use super::{Context, Instruction, Member, SavedState};
use crate::cluster::{Duration, Level, MemberName, Moment, StepId, list};
use crate::sharing::membership::Membership;
use crate::sharing::{
    Config, EdgeState, EdgeStatus, LastStep, MemberStatus, StepStatus, Vertex, Wait, WaitKind,
};

/// A rate is averaged over one to two windows of this length.
const WINDOW: Duration = Duration::from_secs(5);
/// The most edges in a status. Edges with a fault come first.
const MAX_SHOWN: usize = 128;

/// The bytes exchanged with one vertex.
pub struct Traffic {
    sent: u64,
    received: u64,
    /// The time and the value of `sent` at the start of the previous window, and of the current
    /// window.
    marks: [(Moment, u64); 2],
}

impl Traffic {
    /// The bytes sent a second, over the last one to two windows.
    fn rate(&self, now: Moment) -> u64 {
        let is_stale = now - self.marks[1].0 > WINDOW;
        let (then, sent) = self.marks[usize::from(is_stale)];
        ((self.sent - sent) as f64 / (now - then).as_secs_f64().max(1.0)) as u64
    }
}

impl Member {
    /// Counts bytes sent to and received from `vertex`.
    pub fn count(&mut self, now: Moment, vertex: Vertex, sent: u64, received: u64) {
        let traffic = self.traffic.entry(vertex).or_insert(Traffic {
            sent: 0,
            received: 0,
            marks: [(now, 0); 2],
        });
        if now - traffic.marks[1].0 > WINDOW {
            traffic.marks = [traffic.marks[1], (now, traffic.sent)];
        }
        traffic.sent += sent;
        traffic.received += received;
        if let Some(step) = &mut self.step {
            step.bytes_moved += sent + received;
            step.last_progress = now;
        }
    }

    /// The trainer's next instruction for `step`, or `None` if that step is unknown.
    pub fn instruction(&self, now: Moment, step: &StepId) -> Option<Instruction> {
        if self.step_id() != Some(step) {
            let (.., ending) = self
                .last
                .as_ref()
                .filter(|(_, status, _)| status.id == *step)?;
            let ending = ending.clone();
            return Some(Instruction::Ended { ending });
        }
        let occupant = &self.info.occupant;
        let saved_state = || SavedState {
            name: occupant.name.clone(),
            vertex: occupant.vertex,
            ledger: self.ledger.clone(),
        };
        Some(match self.attempt() {
            Some(attempt) if attempt.phase == Phase::Loading => Instruction::Load {
                attempt: attempt.number,
                round: attempt.round,
                vertex: occupant.vertex,
                neighbours: attempt.edges.iter().map(|edge| edge.vertex).collect(),
                slot: attempt.slot,
                held: self.ledger.slots(),
                saved_state: saved_state(),
            },
            Some(attempt) if attempt.is_ready() => Instruction::Take {
                attempt: attempt.number,
                round: attempt.round,
                has_sum: attempt.inflows().next().is_some(),
                edges: self.edges(now),
                compensated: attempt
                    .payments
                    .iter()
                    .map(|(to, _)| to.name.clone())
                    .collect(),
                sent: self.traffic.iter().map(|(at, t)| (*at, t.sent)).collect(),
                saved_state: saved_state(),
            },
            _ => Instruction::Wait { wait: self.wait()? },
        })
    }

    /// What the step is waiting for.
    pub(super) fn wait(&self) -> Option<Wait> {
        let step = self.step.as_ref()?;
        let Some(attempt) = &step.attempt else {
            return step.wait.clone();
        };
        let own = |kind, text: &str| Wait {
            kind,
            who: vec![self.info.occupant.name.clone()],
            text: text.to_owned(),
        };
        let of = |is_it: fn(&Edge) -> bool| -> Vec<MemberName> {
            let edges = attempt.edges.iter().filter(|edge| is_it(edge));
            edges
                .filter_map(|edge| Some(edge.occupant.as_ref()?.name.clone()))
                .collect()
        };
        let late = of(|edge| edge.state == EdgeState::Waiting);
        let moving = attempt
            .inflows()
            .filter(|(_, inflow)| !inflow.is_fully_added);
        let sources: Vec<_> = moving.map(|(occupant, _)| occupant.name.clone()).collect();
        let (kind, text, who) = match attempt.phase {
            Phase::Loading => return Some(own(WaitKind::Trainer, "its trainer's tensors")),
            Phase::Packing => return Some(own(WaitKind::Tensors, "its tensors to be packed")),
            Phase::Ready => return Some(own(WaitKind::Trainer, "its trainer to take the result")),
            Phase::Exchanging if !late.is_empty() => {
                let text = format!("{} to step into round {}", list(&late), attempt.round);
                (WaitKind::Neighbours, text, late)
            }
            Phase::Exchanging if !sources.is_empty() => {
                let text = format!("tensors from {}", list(&sources));
                (WaitKind::Tensors, text, sources)
            }
            Phase::Exchanging => {
                let takers = of(|edge| edge.reader_attempt.is_some());
                let text = format!("{} to receive its tensors", list(&takers));
                (WaitKind::Tensors, text, takers)
            }
        };
        Some(Wait { kind, who, text })
    }

    pub(super) fn step_status(&self, now: Moment, config: &Config) -> Option<StepStatus> {
        let step = self.step.as_ref()?;
        Some(StepStatus {
            id: step.id.clone(),
            wait: self.wait(),
            elapsed: now - step.began,
            still_for: now - step.last_progress,
            time_left: step
                .deadline
                .unwrap_or(step.last_progress + config.patience)
                - now,
            has_deadline: step.deadline.is_some(),
            bytes_moved: step.bytes_moved,
        })
    }

    /// The edges of the open attempt, or else of the last round.
    pub(super) fn edges(&self, now: Moment) -> Vec<EdgeStatus> {
        let describe = |edge: &Edge| EdgeStatus {
            vertex: edge.vertex,
            member: edge.occupant.as_ref().map(|occupant| occupant.name.clone()),
            state: edge.state,
            weight: (edge.inflow.as_ref()).map_or(0.0, |inflow| inflow.flow.weight),
            sent: 0,
            received: 0,
            rate: 0,
        };
        let mut edges = match self.attempt().filter(|attempt| attempt.has_sent_offers()) {
            Some(attempt) => attempt.edges.iter().map(describe).collect(),
            None => self.last_edges.clone(),
        };
        for edge in &mut edges {
            if let Some(traffic) = self.traffic.get(&edge.vertex) {
                edge.sent = traffic.sent;
                edge.received = traffic.received;
                edge.rate = traffic.rate(now);
            }
        }
        edges
    }

    /// Logs how a completed round differed from the previous round.
    pub(super) fn report_round(
        &mut self,
        cx: &mut Context,
        attempt: &Attempt,
        edges: Vec<EdgeStatus>,
    ) {
        let own = &self.info.occupant.name;
        let round = attempt.round;
        for edge in &edges {
            let mut before = self.last_edges.iter().filter(|e| e.vertex == edge.vertex);
            let before = before.next().map(|edge| edge.state);
            let Some(name) = edge.member.as_ref().filter(|_| before != Some(edge.state)) else {
                continue;
            };
            let cause = match edge.state {
                EdgeState::Lost => "its node is down",
                EdgeState::Frozen => "its trainer is frozen",
                EdgeState::NotFinite => "its tensors are not finite",
                _ => continue,
            };
            let text = format!("{own} had round {round} without {name}: {cause}");
            cx.log_event(Level::Warning, "neighbour_dropped", text);
        }
        for (occupant, inflow) in &attempt.payments {
            let then = self
                .ledger
                .held_slot(inflow.flow.own_attempt)
                .map_or(0, |hold| hold.round);
            let name = &occupant.name;
            let text =
                format!("{own} has evened out round {then}, in which only {name} used their edge");
            cx.log_event(Level::Info, "edge_compensated", text);
        }
        if let Some((donor, _)) = attempt.edge_inflows().next().filter(|_| attempt.adopts) {
            let text = format!(
                "{own} took on the tensors of {} in round {round}",
                donor.name
            );
            cx.log_event(Level::Info, "state_loaded", text);
        }
        self.last_edges = edges;
    }

    /// The member's status for the console. `room` is the number of vertices that members may
    /// occupy.
    pub fn status(
        &self,
        now: Moment,
        config: &Config,
        membership: &Membership,
        room: Vertex,
    ) -> MemberStatus {
        let mut edges = self.edges(now);
        edges.sort_by_key(|edge| !edge.state.is_fault());
        edges.truncate(MAX_SHOWN);
        edges.sort_by_key(|edge| edge.vertex);
        // Leave out the accounts of neighbours that are only finishing their round.
        let open = self.ledger.unsettled(|token| self.update_of(token));
        let unsettled = open.filter(|(_, peer, u)| {
            u.balance.is_one_sided() || membership.find(peer.token).is_none()
        });
        let occupant = &self.info.occupant;
        let is_placed = occupant.vertex < room
            && Some(self.info.schema) == membership.schema
            && membership
                .occupants
                .get(&occupant.vertex)
                .is_none_or(|holder| holder == occupant);
        MemberStatus {
            id: occupant.id.clone(),
            name: occupant.name.clone(),
            vertex: is_placed.then_some(occupant.vertex),
            method: self.spec.method.to_string(),
            bytes: self.spec.layout.bytes() as u64,
            trains: self.spec.trains,
            absence: self.info.absence,
            requested: self.requested,
            round: self.last_round,
            round_ago: self.last_round_time.map(|(ended, _)| now - ended),
            round_seconds: self.last_round_time.map(|(_, took)| took),
            step: self.step_status(now, config),
            last: self.last.clone().map(|(ended, step, ending)| LastStep {
                step,
                ending,
                ended_ago: now - ended,
            }),
            edges,
            sent: self.traffic.values().map(|traffic| traffic.sent).sum(),
            unsettled: unsettled.map(|(.., u)| u).take(MAX_SHOWN).collect(),
        }
    }
}
