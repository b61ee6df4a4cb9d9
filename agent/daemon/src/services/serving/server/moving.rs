//! Moves a server from the span that it has to its target span.
//!
//! It serves the old span while it loads the new one, and afterwards until other servers cover it.
//! If its memory cannot hold both, it keeps only their overlap, lets the requests on the other
//! blocks finish, and then loads.

use zwerm_core::cluster::{Duration, Level, Moment};
use zwerm_core::serving::{Assignment, Blocks, Server, ServerState, may_release};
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

/// Moves one server. In its status, `span` is what it serves, `target` what it should serve, and
/// `former` the previous span, which it still serves too.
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

/// Makes the span that the placement leader has ordered the server's target, and logs that.
fn accept_assignment(serving: &Serving, status: &mut Server, assignment: Assignment) {
    let Assignment {
        span: to, reason, ..
    } = assignment;
    let (kind, from) = match status.target {
        Some(span) => ("server_moved", format!(" from {span}")),
        None => ("server_placed", String::new()),
    };
    let text = format!(
        "{} goes{from} to blocks {to} of {}: {reason}",
        status.label(),
        status.model
    );
    serving.cluster.events.log(Level::Info, kind, text);
    status.target = Some(to);
    status.reason = reason;
    status.former = None;
    status.assignments += 1;
}

/// The state that follows from the server's spans. Draining outranks all else.
fn next_state(status: &Server, is_frozen: bool) -> ServerState {
    match status.span {
        _ if status.state == ServerState::Draining => status.state,
        _ if is_frozen => ServerState::Frozen,
        None if status.state == ServerState::Restarting => status.state,
        None => ServerState::Joining,
        span if span == status.target => ServerState::Online,
        _ => ServerState::Moving,
    }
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
        local_server: &LocalServer,
        serving: &Serving,
        failure: Failure,
    ) -> Result<(), Failure> {
        let status = &mut local_server.state.lock().status;
        let span = status.span.ok_or_else(|| failure.clone())?;
        status.target = Some(span);
        status.reason = format!("it could not move: {failure}");
        let text = format!(
            "{} stays with blocks {span} of {}: {failure}",
            status.label(),
            status.model
        );
        (serving.cluster.events).log(Level::Warning, "move_failed", text);
        self.failed = Some(clock::now());
        Ok(())
    }

    /// Takes in the leader's order, and brings the server's status up to date. Returns the spans
    /// that the worker should hold, if those have changed.
    pub fn update(
        &mut self,
        local_server: &LocalServer,
        serving: &Serving,
        servers: &[Server],
        is_frozen: bool,
    ) -> Option<Vec<Blocks>> {
        let now = clock::now();
        let assignment = serving.assignment_for(&local_server.status(), servers);
        let state = &mut *local_server.state.lock();
        let before = state.status.clone();
        let status = &mut state.status;
        if let Some(Reservation { fit, .. }) = &state.reservation {
            self.fit.memory = fit.memory;
            self.fit.room = fit.room;
            status.room = fit.room;
        }
        status.pinned = local_server.job.span.is_some()
            || self.failed.is_some_and(|at| now - at < PIN_AFTER_FAILURE);
        let fits = |span: Blocks| self.fit.shape.all().covers(span) && span.len() <= self.fit.room;
        if let Some(assignment) = assignment
            && !status.pinned
            && fits(assignment.span)
        {
            accept_assignment(serving, status, assignment);
            self.since = now;
        }
        if status.former.is_some()
            && (may_release(status, servers) || now - self.since >= FORMER_SPAN_TIMEOUT)
        {
            status.former = None;
        }
        let is_served = |block| {
            servers
                .iter()
                .flat_map(Server::served_spans)
                .any(|s| s.has(block))
        };
        status.was_complete |= self.fit.shape.all().range().all(is_served);
        let wanted = self.advance(state, now);
        if is_frozen {
            state.evict(|_| true);
        }
        let status = &mut state.status;
        status.state = next_state(status, is_frozen);
        if status.span.is_some() && status.span == status.target {
            status.text = String::new();
            status.progress = None;
        }
        let spare = self.fit.memory.saturating_sub(self.bytes(&wanted));
        status.cache_total = spare.min(self.fit.cache);
        if *status != before {
            serving.notify_changed();
        }
        if status.state == ServerState::Online && state.last_span != status.span {
            state.last_span = status.span;
            serving.file.save_soon();
        }
        let is_new = std::mem::replace(&mut self.requested, wanted.clone()) != wanted;
        self.is_held &= !is_new;
        is_new.then_some(wanted)
    }

    /// Takes the next step of a move. Returns the spans that the worker should hold now.
    fn advance(&mut self, state: &mut State, now: Moment) -> Vec<Blocks> {
        let Some(target) = state.status.target else {
            return Vec::new();
        };
        let used = state.cache_used();
        let status = &mut state.status;
        if status.span != status.target
            && self.is_held
            && self.requested.iter().any(|s| s.covers(target))
        {
            status.former = status
                .span
                .replace(target)
                .filter(|old| !target.covers(*old));
            state.has_served = true;
            self.since = now;
        }
        let all: Vec<_> = [Some(target), status.span, status.former]
            .into_iter()
            .flatten()
            .collect();
        if status.span == status.target || self.requested == all {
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
        status.span = status.span.and_then(|span| span.overlap(target));
        if in_use.is_empty() {
            return [Some(target), status.span].into_iter().flatten().collect();
        }
        status.text = "waiting for requests to finish, to make room".to_owned();
        if now - self.since >= FINISH_TIMEOUT {
            state.evict(|blocks| !target.covers(blocks));
        }
        state.status.span.into_iter().collect()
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
