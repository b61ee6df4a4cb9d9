//! Moves a server from the span that it has to its target span.
//!
//! It serves the old span while it loads the new one, and afterwards until other servers cover it.
//! If its memory cannot hold both, it keeps only their overlap, lets the requests on the other
//! blocks finish, and then loads.

use zwerm_core::cluster::{Duration, Level, Moment};
use zwerm_core::serving::{Blocks, Server, ServerState, may_release};
use zwerm_proto::Failure;
use zwerm_proto::serving::Fit;

use super::reservation::Reservation;
use super::{LocalServer, State};
use crate::node::clock;
use crate::services::serving::Serving;

/// After this long, requests on blocks that must make room are sent elsewhere.
const FINISH_TIMEOUT: Duration = Duration::from_secs(120);
/// A former span is dropped after this long, even if nobody else serves it.
const FORMER_SPAN_TIMEOUT: Duration = Duration::from_secs(600);
/// A server that could not load its new span stays where it is for this long.
const PIN_AFTER_FAILURE: Duration = Duration::from_secs(300);

pub struct SpanMover {
    fit: Fit,
    /// The spans that the worker was last told to hold.
    requested: Vec<Blocks>,
    /// The worker has loaded those spans.
    is_held: bool,
    /// When the target or the span last changed.
    since: Moment,
    failed: Option<Moment>,
}

impl SpanMover {
    pub fn new(fit: Fit) -> Self {
        Self {
            fit,
            requested: Vec::new(),
            is_held: false,
            since: clock::now(),
            failed: None,
        }
    }

    /// The worker reports that it holds those spans.
    pub fn held(&mut self, spans: Vec<Blocks>) {
        self.is_held = spans == self.requested;
    }

    /// The worker could not load its target, so the server stays where it is. It is an error if it
    /// has no span at all.
    pub fn not_held(
        &mut self,
        host: &LocalServer,
        serving: &Serving,
        failure: Failure,
    ) -> Result<(), Failure> {
        let card = &mut host.state.lock().card;
        let span = card.span.ok_or_else(|| failure.clone())?;
        (card.target, card.reason) = (Some(span), format!("it could not move: {failure}"));
        let text = format!(
            "{} stays with blocks {span} of {}: {failure}",
            card.label(),
            card.model
        );
        (serving.cluster.events).log(Level::Warning, "move_failed", text);
        self.failed = Some(clock::now());
        Ok(())
    }

    /// Takes in the leader's order, and brings the server's status up to date. Returns the spans
    /// that the worker should hold, if those have changed.
    pub fn update(
        &mut self,
        host: &LocalServer,
        serving: &Serving,
        servers: &[Server],
        is_frozen: bool,
    ) -> Option<Vec<Blocks>> {
        let (now, assignment) = (clock::now(), serving.assignment_for(&host.card(), servers));
        let state = &mut *host.state.lock();
        let (before, card) = (state.card.clone(), &mut state.card);
        if let Some(Reservation { fit, .. }) = &state.reservation {
            (self.fit.memory, self.fit.room, card.room) = (fit.memory, fit.room, fit.room);
        }
        card.pinned =
            host.job.span.is_some() || self.failed.is_some_and(|at| now - at < PIN_AFTER_FAILURE);
        let fits = |span: Blocks| self.fit.shape.all().covers(span) && span.len() <= self.fit.room;
        if let Some(assignment) =
            assignment.filter(|assignment| !card.pinned && fits(assignment.span))
        {
            let (label, model, to, reason) = (
                card.label(),
                &card.model,
                assignment.span,
                &assignment.reason,
            );
            let from = card
                .target
                .map_or(String::new(), |span| format!(" from {span}"));
            let text = format!("{label} goes{from} to blocks {to} of {model}: {reason}");
            let kind = if card.target.is_some() {
                "server_moved"
            } else {
                "server_placed"
            };
            serving.cluster.events.log(Level::Info, kind, text);
            (card.target, card.reason, card.former) = (Some(to), assignment.reason, None);
            (card.assignments, self.since) = (card.assignments + 1, now);
        }
        if card.former.is_some()
            && (may_release(card, servers) || now - self.since >= FORMER_SPAN_TIMEOUT)
        {
            card.former = None;
        }
        let is_served = |block| {
            servers
                .iter()
                .flat_map(Server::served)
                .any(|s| s.has(block))
        };
        card.was_complete |= self.fit.shape.all().range().all(is_served);
        let wanted = self.advance(state, now);
        if is_frozen {
            state.evict(|_| true);
        }
        let card = &mut state.card;
        card.state = match card.span {
            _ if card.state == ServerState::Draining => card.state,
            _ if is_frozen => ServerState::Frozen,
            None if card.state == ServerState::Restarting => card.state,
            None => ServerState::Joining,
            span if span == card.target => ServerState::Online,
            _ => ServerState::Moving,
        };
        if card.span.is_some() && card.span == card.target {
            (card.text, card.progress) = (String::new(), None);
        }
        let spare = self.fit.memory.saturating_sub(self.bytes(&wanted));
        card.cache_total = spare.min(self.fit.cache);
        if *card != before {
            serving.notify_changed();
        }
        if card.state == ServerState::Online && state.last_span != card.span {
            state.last_span = card.span;
            serving.file.save_soon();
        }
        let is_new = std::mem::replace(&mut self.requested, wanted.clone()) != wanted;
        self.is_held &= !is_new;
        is_new.then_some(wanted)
    }

    /// Takes the next step of a move. Returns the spans that the worker should hold now.
    fn advance(&mut self, state: &mut State, now: Moment) -> Vec<Blocks> {
        let Some(target) = state.card.target else {
            return Vec::new();
        };
        let (used, card) = (state.cache_used(), &mut state.card);
        if card.span != card.target
            && self.is_held
            && self.requested.iter().any(|s| s.covers(target))
        {
            card.former = card.span.replace(target).filter(|old| !target.covers(*old));
            (state.has_served, self.since) = (true, now);
        }
        let all: Vec<_> = [Some(target), card.span, card.former]
            .into_iter()
            .flatten()
            .collect();
        if card.span == card.target || self.requested == all {
            return all;
        }
        let sessions = state.sessions.values().map(|slot| slot.blocks);
        let in_use: Vec<_> = sessions.filter(|blocks| !target.covers(*blocks)).collect();
        let has_room = |spans: &[Blocks]| {
            self.count(spans) <= self.fit.room && self.bytes(spans) + used <= self.fit.memory
        };
        if has_room(&[&all[..], &in_use].concat()) {
            return all;
        }
        card.span = card.span.and_then(|span| span.overlap(target));
        if in_use.is_empty() {
            return [Some(target), card.span].into_iter().flatten().collect();
        }
        card.text = "waiting for requests to finish, to make room".to_owned();
        if now - self.since >= FINISH_TIMEOUT {
            state.evict(|blocks| !target.covers(blocks));
        }
        state.card.span.into_iter().collect()
    }

    /// How many distinct blocks those spans have.
    fn count(&self, spans: &[Blocks]) -> usize {
        let blocks = self.fit.shape.all().range();
        blocks.filter(|&b| spans.iter().any(|s| s.has(b))).count()
    }

    fn bytes(&self, spans: &[Blocks]) -> u64 {
        self.count(spans) as u64 * self.fit.block_bytes
    }
}
