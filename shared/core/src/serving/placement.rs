//! Decides when a model's servers are told to move. One leader decides for all, so that two servers
//! never take the same hole. Its state is soft, so any node can take over.
//!
//! The leader calls [`Placement::review`], and the other nodes [`Placement::follow`].

use std::collections::BTreeMap;

use super::layout::{PlacementInput, Proposal, ServerSpec};
use super::status::Assignment;
use super::{Server, ServerState};
use crate::cluster::{Duration, Moment, NodeName, ServerId};

/// Servers that are ready wait this long for the servers that are still starting.
const STARTUP_WAIT: Duration = Duration::from_secs(15);
/// An assignment that has not been taken up after this long is planned anew.
const ASSIGNMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A move that closes no hole is made only once its inputs have been unchanged for this long.
const STABLE_TIME: Duration = Duration::from_secs(5);
/// The least time between two moves, unless the second closes a hole.
const MOVE_INTERVAL: Duration = Duration::from_secs(30);

/// The leader's state for one model.
#[derive(Default)]
pub struct Placement {
    /// The assignments that their servers have yet to take up, each with when it was given.
    assignments: Vec<(Assignment, Moment)>,
    /// The last input, since when it has been unchanged, and the proposal for it.
    known: Option<(PlacementInput, Moment, Option<Proposal>)>,
    /// Since when some server has been starting, with no span yet.
    starting_since: Option<Moment>,
    last_move: Option<Moment>,
    /// How many of each server's rebalance requests have been handled.
    rebalance_requests: BTreeMap<ServerId, u64>,
}

impl Placement {
    /// The node that places the model: the first by name. `servers` are those on nodes that are not
    /// down.
    pub fn leader(servers: &[Server]) -> Option<&NodeName> {
        let alive = servers.iter().filter(|s| s.state != ServerState::Failed);
        alive.map(Server::node).min()
    }

    /// Resets the state on a node that is not the leader, so that it ignores earlier rebalance
    /// requests if it becomes the leader.
    pub fn follow(&mut self, servers: &[Server]) {
        *self = Self::default();
        self.rebalance_requests = rebalance_requests(servers);
    }

    /// How many of each server's rebalance requests have been handled.
    pub fn answered(&self) -> &BTreeMap<ServerId, u64> {
        &self.rebalance_requests
    }

    /// Plans if need be, and returns the assignments in force. This may take some tenths of a
    /// second.
    pub fn review(&mut self, now: Moment, servers: &[Server]) -> Vec<Assignment> {
        self.assignments.retain(|(assignment, given)| {
            let awaits =
                |s: &Server| s.id == assignment.server && s.assignments == assignment.after;
            now - *given < ASSIGNMENT_TIMEOUT && servers.iter().any(awaits)
        });
        let is_starting = |s: &Server| s.state == ServerState::Starting && s.target.is_none();
        let since = (servers.iter().any(is_starting)).then(|| self.starting_since.unwrap_or(now));
        self.starting_since = since;
        if since.is_none_or(|since| now - since >= STARTUP_WAIT) {
            self.decide(now, servers);
        }
        self.assignments
            .iter()
            .map(|(assignment, _)| assignment.clone())
            .collect()
    }

    /// Turns the current proposal into assignments, if it is urgent, due or asked for.
    fn decide(&mut self, now: Moment, all: &[Server]) {
        let mut servers: Vec<_> = (all
            .iter()
            .filter(|s| s.state.serves_now_or_soon() && s.shape.is_some()))
        .collect();
        let shape = servers
            .iter()
            .find(|s| s.state.serves())
            .or(servers.first());
        let shape = shape.and_then(|server| server.shape.as_ref());
        servers.retain(|server| server.shape.as_ref() == shape);
        let Some((shape, first)) = shape.zip(servers.first()) else {
            return;
        };
        let input = PlacementInput {
            blocks: shape.blocks,
            specs: servers.iter().map(|server| self.spec(server)).collect(),
            policy: first.policy,
            quality: first.quality,
            may_grow: servers.iter().any(|server| server.was_complete),
        };
        if self
            .known
            .as_ref()
            .is_none_or(|(known, ..)| *known != input)
        {
            self.known = Some((input.clone(), now, input.propose(false)));
        }
        let is_still = self.assignments.is_empty() && servers.iter().all(|s| s.span == s.target);
        let is_new = |s: &Server| {
            s.rebalance_requests > self.rebalance_requests.get(&s.id).copied().unwrap_or(0)
        };
        let is_asked = is_still && all.iter().any(is_new);
        let has_rested = self
            .last_move
            .is_none_or(|last| now - last >= MOVE_INTERVAL);
        let proposal = match &self.known {
            _ if is_asked => input.propose(true),
            Some((_, since, Some(proposal))) => {
                let is_due = is_still && has_rested && now - *since >= STABLE_TIME;
                (proposal.is_urgent || is_due).then(|| proposal.clone())
            }
            _ => None,
        };
        if is_asked {
            self.rebalance_requests = rebalance_requests(all);
        }
        let Some(Proposal { moves, reason, .. }) = proposal else {
            return;
        };
        for (index, span) in moves {
            let server = servers[index];
            if server.target.is_some() {
                self.last_move = Some(now);
            }
            let assignment = Assignment {
                server: server.id.clone(),
                after: server.assignments,
                span,
                reason: reason.clone(),
            };
            self.assignments
                .retain(|(earlier, _)| earlier.server != server.id);
            self.assignments.push((assignment, now));
        }
    }

    fn spec(&self, server: &Server) -> ServerSpec {
        let ordered = self.assignments.iter().find(|(o, _)| o.server == server.id);
        ServerSpec {
            target: ordered
                .map(|(assignment, _)| assignment.span)
                .or(server.target),
            length: server.length,
            room: server.room,
            pinned: server.pinned,
            speed: server.speed,
        }
    }
}

fn rebalance_requests(servers: &[Server]) -> BTreeMap<ServerId, u64> {
    let asking = servers
        .iter()
        .filter(|server| server.rebalance_requests > 0);
    asking
        .map(|s| (s.id.clone(), s.rebalance_requests))
        .collect()
}

/// Whether a server that has moved can drop its former span, because others serve it and will stay.
pub fn may_release(own: &Server, servers: &[Server]) -> bool {
    let others = servers.iter().filter(|server| server.id != own.id);
    let stays = |server: &Server| {
        let (span, target) = server.span.zip(server.target)?;
        span.overlap(target).filter(|_| server.state.serves())
    };
    let kept: Vec<_> = others.filter_map(stays).chain(own.span).collect();
    let mut blocks = own.former.unwrap_or_default().range();
    blocks.all(|block| kept.iter().any(|span| span.has(block)))
}
