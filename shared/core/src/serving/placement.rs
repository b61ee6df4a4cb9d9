//! When a model's servers are told to move. One node decides for all, so that two never take the
//! same hole; it keeps nothing that the next could not do without.

use std::collections::BTreeMap;

use super::layout::{PlacementInput, Proposal, ServerSpec};
use super::status::Assignment;
use super::{Server, ServerState};
use crate::cluster::{Duration, Moment, NodeName, ServerId};

/// Servers that are ready wait this long for those that are still starting.
const STARTUP_WAIT: Duration = Duration::from_secs(15);
/// An order that has not been taken by then is planned anew.
const ASSIGNMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A move that closes no hole needs the same facts for this long, and this long since the last.
const STEADY: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_secs(30);

/// For one model.
#[derive(Default)]
pub struct Placement {
    assignments: Vec<(Assignment, Moment)>,
    /// The facts as last seen, since when they have held, and what follows from them.
    known: Option<(PlacementInput, Moment, Option<Proposal>)>,
    starting_since: Option<Moment>,
    last_move: Option<Moment>,
    /// The operator's requests that have been dealt with.
    rebalance_requests: BTreeMap<ServerId, u64>,
}

impl Placement {
    /// Of the model's servers on nodes that are not down.
    pub fn leader(servers: &[Server]) -> Option<&NodeName> {
        let alive = servers.iter().filter(|s| s.state != ServerState::Failed);
        alive.map(Server::node).min()
    }

    /// For a node that does not lead: if it comes to, earlier requests are not new to it.
    pub fn follow(&mut self, servers: &[Server]) {
        *self = Self::default();
        self.rebalance_requests = rebalance_requests(servers);
    }

    /// The operator's requests that have been dealt with, in all.
    pub fn answered(&self) -> &BTreeMap<ServerId, u64> {
        &self.rebalance_requests
    }

    /// The orders that stand. It may take some tenths of a second.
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

    fn decide(&mut self, now: Moment, all: &[Server]) {
        let mut servers: Vec<_> =
            (all.iter().filter(|s| s.state.counts() && s.shape.is_some())).collect();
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
        if self.known.as_ref().is_none_or(|known| known.0 != input) {
            self.known = Some((input.clone(), now, input.propose(false)));
        }
        let is_still = self.assignments.is_empty() && servers.iter().all(|s| s.span == s.target);
        let is_new = |s: &Server| {
            s.rebalance_requests > self.rebalance_requests.get(&s.id).copied().unwrap_or(0)
        };
        let is_asked = is_still && all.iter().any(is_new);
        let has_rested = self.last_move.is_none_or(|last| now - last >= REST);
        let proposal = match &self.known {
            _ if is_asked => input.propose(true),
            Some((_, since, Some(proposal))) => {
                let is_due = is_still && has_rested && now - *since >= STEADY;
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

/// Whether a server that has moved can let go of its former span: others serve it, and will stay.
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
