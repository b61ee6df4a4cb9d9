//! Matchmaking: one node of a run collects its members' requests, and forms their groups.
//!
//! A member repeats a `GroupRequest` until it is answered with a group or a refusal. Each request
//! carries a ticket, on which the member joins at most one group. The requests hold all that the
//! matchmaker needs, so its state is soft: if it is lost, the members ask its successor on new
//! tickets.
//!
//! `assessment` says when a group is due, `moshpit` who is in it, and `group_plan` who reduces
//! what. `mismatch` and `admission` refuse those that may not be in it.
//!
//! Start at [`Matchmaker::advance`].

mod admission;
mod assessment;
mod group_plan;
mod groups;
mod mismatch;
mod moshpit;

use std::collections::{BTreeMap, BTreeSet};

use self::admission::Obstacle;
use self::assessment::{Assessment, Candidate, assess};
use self::mismatch::Layouts;
use super::config::SILENCE_LIMIT;
use super::context::Context;
use super::messages::{Answer, GroupRequest, Pending, Ticket};
use super::{Fault, MAX_GROUP, MemberRole, Schema};
use crate::cluster::{Duration, MemberId, MemberName, Moment, RunName};

/// The most candidates of one run. Further requests are ignored, and their members ask again.
const MAX_POOL: usize = 4_096;
/// Candidates are told whom they wait for only after this long, which a quick round never takes.
const PENDING_DELAY: Duration = Duration::from_millis(20);
/// How long an answer is kept, to be repeated to a member that asks again on the same ticket.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// A ticket that is no longer open. It has no answer if it was withdrawn.
struct Closed {
    ticket: u64,
    answer: Option<Answer>,
    at: Moment,
}

/// The matchmaker of one run.
pub(super) struct Matchmaker {
    run: RunName,
    /// The candidates that have tensors, in order of arrival.
    pool: Vec<Candidate>,
    /// The auxiliary candidates, which join groups that others make up.
    auxiliaries: Vec<Candidate>,
    /// Members that others have waited for in vain, and that have not asked since.
    idle: BTreeSet<MemberId>,
    /// See [`moshpit::Grouper::opened`].
    opened: usize,
    /// Each member's latest closed ticket, so that a repeated request gets the same answer.
    closed: BTreeMap<MemberId, Closed>,
    layouts: Layouts,
    /// For each member, the refusals of other members that it has yet to be warned of.
    notices: BTreeMap<MemberId, Vec<Fault>>,
    /// When the next group is due, if time alone will make it so.
    starts: Option<Moment>,
    /// The pool's size and the missing members, as the candidates were last told.
    last_pending: Option<(usize, Vec<MemberName>)>,
    /// When the candidates are next sent a `Pending` answer.
    pending_due: Option<Moment>,
    /// When proxies were last asked for.
    asked: Option<Moment>,
}

impl Matchmaker {
    pub fn new(run: RunName) -> Self {
        Self {
            run,
            pool: Vec::new(),
            auxiliaries: Vec::new(),
            idle: BTreeSet::new(),
            opened: 0,
            closed: BTreeMap::new(),
            layouts: Layouts::default(),
            notices: BTreeMap::new(),
            starts: None,
            last_pending: None,
            pending_due: None,
            asked: None,
        }
    }

    /// Adds a request to the pool, or repeats the answer if its ticket is closed.
    pub fn on_request(&mut self, cx: &mut Context, request: GroupRequest) {
        let now = cx.now;
        let ticket = request.ticket.clone();
        if let Some(closed) = self.closed.get(&ticket.member)
            && closed.ticket >= ticket.number
        {
            if let Some(answer) = closed
                .answer
                .clone()
                .filter(|_| closed.ticket == ticket.number)
            {
                cx.answer(&ticket, answer);
            }
            return;
        }
        self.idle.remove(&ticket.member);
        let pending_delay = self.pending_delay();
        let pool = match request.role {
            MemberRole::Auxiliary => &mut self.auxiliaries,
            _ => &mut self.pool,
        };
        match pool
            .iter()
            .position(|candidate| *candidate.member() == ticket.member)
        {
            Some(index) if pool[index].request.ticket.number > ticket.number => {}
            Some(index) => {
                let arrived = pool[index].arrived;
                pool[index] = Candidate {
                    request,
                    arrived,
                    heard_at: now,
                };
                // A member that is still asking is answered, so that it knows that it is heard.
                self.pending_due = self.pending_due.or(Some(now + pending_delay));
            }
            None if pool.len() < MAX_POOL => {
                pool.push(Candidate {
                    request,
                    arrived: now,
                    heard_at: now,
                });
            }
            None => {}
        }
    }

    /// Closes a ticket with no answer.
    pub fn withdraw(&mut self, now: Moment, ticket: &Ticket) {
        let member = &ticket.member;
        self.retain_candidates(|s| s.member() != member || s.request.ticket.number > ticket.number);
        if self
            .closed
            .get(member)
            .is_none_or(|closed| closed.ticket < ticket.number)
        {
            let closed = Closed {
                ticket: ticket.number,
                answer: None,
                at: now,
            };
            self.closed.insert(member.clone(), closed);
        }
    }

    /// Takes a schema that was fetched to explain a mismatch.
    pub fn learn(&mut self, schema: Schema) {
        self.layouts.learn(schema);
    }

    /// Starts every group that is due.
    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.closed
            .retain(|_, closed| now - closed.at < ANSWER_LIFETIME);
        self.retain_candidates(|candidate| {
            now - candidate.heard_at < SILENCE_LIMIT
                && cx.directory.why_lost(&candidate.member().node).is_none()
        });
        self.starts = None;
        while !self.pool.is_empty() && self.serve_pool(cx) {}
        if self.pool.is_empty() {
            self.starts = None;
            self.last_pending = None;
            if self.pending_due.take().is_some() {
                self.send_pending_to_auxiliaries(cx);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let candidates = self.pool.iter().chain(&self.auxiliaries);
        let silent = candidates
            .map(|candidate| candidate.heard_at + SILENCE_LIMIT)
            .min();
        let forgotten = self
            .closed
            .values()
            .map(|closed| closed.at + ANSWER_LIFETIME)
            .max();
        [self.starts, self.pending_due, silent.or(forgotten)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn is_idle(&self) -> bool {
        self.pool.is_empty() && self.auxiliaries.is_empty() && self.closed.is_empty()
    }

    /// Gives some candidates their final answer, and returns whether it did.
    ///
    /// In order: refuses candidates with the wrong schema, refuses candidates with a stale state,
    /// and starts the groups that are due. If none of that applies, tells the pool what it waits
    /// for.
    fn serve_pool(&mut self, cx: &mut Context) -> bool {
        let cohorts = self.cohorts(cx);
        let leader = cohorts.leader();
        if leader.is_some_and(|leader| {
            self.candidates()
                .any(|request| request.fingerprint != leader)
        }) {
            return self.refuse_mismatched(cx, &cohorts, leader);
        }
        let mut assessment = assess(cx, &self.run, &self.pool, leader);
        let mut obstacle = None;
        let due = assessment.starts.is_some_and(|starts| starts <= cx.now);
        let first = self.pool[0].request.fingerprint;
        let alike = self
            .candidates()
            .all(|request| request.fingerprint == first);
        if alike && self.refuse_stale(cx, due) {
            return true;
        }
        if due {
            if !alike {
                return self.refuse_mismatched(cx, &cohorts, None);
            }
            match self.start_groups(cx, &mut assessment) {
                Ok(()) => return true,
                Err(why) => obstacle = why,
            }
        } else if self.refuse_if_stranded(cx, &assessment) {
            return true;
        }
        if let Some(obstacle) = &obstacle {
            self.ask_for_proxies(cx, obstacle);
        }
        self.starts = assessment.starts;
        self.send_pending(cx, assessment, obstacle);
        false
    }

    /// Drops the candidates that are not `wanted`.
    fn retain_candidates(&mut self, wanted: impl Fn(&Candidate) -> bool) {
        self.pool.retain(&wanted);
        self.auxiliaries.retain(&wanted);
    }

    /// The delay before candidates are told of a change. It grows with the pool, as does the cost
    /// of telling them.
    fn pending_delay(&self) -> Duration {
        PENDING_DELAY * (1 + self.pool.len() / 16) as f64
    }

    fn candidates(&self) -> impl Iterator<Item = &GroupRequest> {
        self.pool.iter().map(|candidate| &candidate.request)
    }

    /// Sends the candidates a `Pending` answer, if one is due.
    fn send_pending(
        &mut self,
        cx: &mut Context,
        assessment: Assessment,
        obstacle: Option<Obstacle>,
    ) {
        let awaited = obstacle.iter().flat_map(|own| own.awaited.clone());
        let missing = assessment.missing.into_iter().map(|(_, name)| name);
        let summary = (
            self.pool.len(),
            awaited.chain(missing).take(MAX_GROUP).collect(),
        );
        if self.last_pending.as_ref() != Some(&summary) {
            self.pending_due = self.pending_due.or(Some(cx.now + self.pending_delay()));
        }
        if self.pending_due.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let avoided_nodes = cx.directory.avoided_nodes(&self.run);
        for candidate in &self.pool {
            let name = &candidate.request.name;
            let cut = avoided_nodes.get(&candidate.member().node.name);
            let barred = cut.map(|cut| {
                format!(
                    "the others to take {name} back: to them it {}",
                    cut.as_str()
                )
            });
            let pending = Pending {
                have: summary.0,
                need: assessment.need,
                missing: summary.1.clone(),
                starts_in: assessment.starts.map(|starts| starts - cx.now),
                sequence: assessment.sequence,
                warnings: self.warnings(candidate.member()),
                obstacle: obstacle.as_ref().map(|own| own.text.clone()).or(barred),
                lacks_quorum: obstacle.as_ref().is_some_and(|own| own.lacks_quorum),
            };
            cx.answer(&candidate.request.ticket, Answer::Pending(pending));
        }
        self.last_pending = Some(summary);
        self.send_pending_to_auxiliaries(cx);
    }

    fn send_pending_to_auxiliaries(&self, cx: &mut Context) {
        for candidate in &self.auxiliaries {
            let pending = Pending {
                obstacle: Some("a group that it can help".to_owned()),
                ..Pending::default()
            };
            cx.answer(&candidate.request.ticket, Answer::Pending(pending));
        }
    }

    fn warnings(&self, member: &MemberId) -> Vec<String> {
        self.notices
            .get(member)
            .into_iter()
            .flatten()
            .map(|fault| fault.text.clone())
            .collect()
    }

    /// Sends a ticket's final answer, and keeps it for repeats.
    fn close(&mut self, cx: &mut Context, ticket: &Ticket, answer: Answer) {
        self.retain_candidates(|candidate| *candidate.member() != ticket.member);
        self.notices.remove(&ticket.member);
        let closed = Closed {
            ticket: ticket.number,
            answer: Some(answer.clone()),
            at: cx.now,
        };
        self.closed.insert(ticket.member.clone(), closed);
        cx.answer(ticket, answer);
    }
}
