//! The matchmaker of one run: it pools the members that seek a group, and decides when one starts.
//!
//! Any agent can be a matchmaker, and all that one knows is repeated to it every moment, so losing
//! it loses nothing. `assessment` says when a group is due, `moshpit` who is in it, `seating` who
//! reduces what, and `mismatch` and `vetting` who may not be in it.

mod assessment;
mod groups;
mod mismatch;
mod moshpit;
mod seating;
mod vetting;

use std::collections::{BTreeMap, BTreeSet};

use self::assessment::{Assessment, Seeker, assess};
use self::mismatch::Layouts;
use self::vetting::Obstacle;
use super::config::SILENCE;
use super::context::Context;
use super::messages::{Answer, Pending, Seek, Ticket};
use super::{Fault, MAX_GROUP, MemberRole, Schema};
use crate::cluster::{Duration, MemberId, MemberName, Moment, RunName};

/// The most seekers of one run. Further ones are ignored, and ask again.
const MAX_POOL: usize = 4_096;
/// Seekers are told whom they wait for only after this long, which a quick round never takes.
const QUIET: Duration = Duration::from_millis(20);
/// How long an answer is kept, to be repeated to a member that asks again on the same ticket.
const RECALL: Duration = Duration::from_secs(30);

/// A ticket that is no longer open. It has no answer if it was withdrawn.
struct Closed {
    ticket: u64,
    answer: Option<Answer>,
    at: Moment,
}

pub(super) struct Matchmaker {
    run: RunName,
    /// In order of arrival.
    pool: Vec<Seeker>,
    /// They join groups that others make up.
    auxiliaries: Vec<Seeker>,
    /// Members that others have waited for in vain, and that have not asked since.
    idle: BTreeSet<MemberId>,
    /// See [`moshpit::Dealer::opened`].
    opened: usize,
    closed: BTreeMap<MemberId, Closed>,
    layouts: Layouts,
    /// Refusals of others that each member has yet to be told about.
    notices: BTreeMap<MemberId, Vec<Fault>>,
    starts: Option<Moment>,
    /// What the pool was last told, and when it is to be told what has changed since.
    told: Option<(usize, Vec<MemberName>)>,
    tell_at: Option<Moment>,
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
            told: None,
            tell_at: None,
            asked: None,
        }
    }

    pub fn seek(&mut self, cx: &mut Context, seek: Seek) {
        let (now, ticket) = (cx.now, seek.ticket.clone());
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
        let quiet = self.quiet();
        let pool = match seek.role {
            MemberRole::Auxiliary => &mut self.auxiliaries,
            _ => &mut self.pool,
        };
        match pool
            .iter()
            .position(|seeker| *seeker.member() == ticket.member)
        {
            Some(index) if pool[index].seek.ticket.number > ticket.number => {}
            Some(index) => {
                let arrived = pool[index].arrived;
                pool[index] = Seeker {
                    seek,
                    arrived,
                    heard: now,
                };
                // A member that is still asking is answered, so that it knows that it is heard.
                self.tell_at = self.tell_at.or(Some(now + quiet));
            }
            None if pool.len() < MAX_POOL => {
                pool.push(Seeker {
                    seek,
                    arrived: now,
                    heard: now,
                });
            }
            None => {}
        }
    }

    pub fn withdraw(&mut self, now: Moment, ticket: &Ticket) {
        let member = &ticket.member;
        self.keep(|s| s.member() != member || s.seek.ticket.number > ticket.number);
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

    pub fn learn(&mut self, schema: Schema) {
        self.layouts.learn(schema);
    }

    /// Starts every group that is due.
    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.closed.retain(|_, closed| now - closed.at < RECALL);
        self.keep(|seeker| {
            now - seeker.heard < SILENCE && cx.directory.loss(&seeker.member().node).is_none()
        });
        self.starts = None;
        while !self.pool.is_empty() && self.serve_pool(cx) {}
        if self.pool.is_empty() {
            (self.starts, self.told) = (None, None);
            if self.tell_at.take().is_some() {
                self.tell_auxiliaries(cx);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let seekers = self.pool.iter().chain(&self.auxiliaries);
        let silent = seekers.map(|seeker| seeker.heard + SILENCE).min();
        let forgotten = self.closed.values().map(|closed| closed.at + RECALL).max();
        [self.starts, self.tell_at, silent.or(forgotten)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn is_idle(&self) -> bool {
        self.pool.is_empty() && self.auxiliaries.is_empty() && self.closed.is_empty()
    }

    /// Answers some of the pool for good if it can, and says whether it did.
    fn serve_pool(&mut self, cx: &mut Context) -> bool {
        let factions = self.factions(cx);
        let leader = factions.leader();
        if leader.is_some_and(|leader| self.seekers().any(|seek| seek.fingerprint != leader)) {
            return self.refuse_unlike(cx, &factions, leader);
        }
        let mut assessment = assess(cx, &self.run, &self.pool, leader);
        let mut obstacle = None;
        let due = assessment.starts.is_some_and(|starts| starts <= cx.now);
        let first = self.pool[0].seek.fingerprint;
        let alike = self.seekers().all(|seek| seek.fingerprint == first);
        if alike && self.refuse_stale(cx, due) {
            return true;
        }
        if due {
            if !alike {
                return self.refuse_unlike(cx, &factions, None);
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
        self.tell(cx, assessment, obstacle);
        false
    }

    fn keep(&mut self, wanted: impl Fn(&Seeker) -> bool) {
        self.pool.retain(&wanted);
        self.auxiliaries.retain(&wanted);
    }

    /// A large pool is told its news less often, since each telling is that much more work.
    fn quiet(&self) -> Duration {
        QUIET * (1 + self.pool.len() / 16) as f64
    }

    fn seekers(&self) -> impl Iterator<Item = &Seek> {
        self.pool.iter().map(|seeker| &seeker.seek)
    }

    fn tell(&mut self, cx: &mut Context, assessment: Assessment, obstacle: Option<Obstacle>) {
        let awaited = obstacle.iter().flat_map(|own| own.awaited.clone());
        let missing = assessment.missing.into_iter().map(|(_, name)| name);
        let news = (
            self.pool.len(),
            awaited.chain(missing).take(MAX_GROUP).collect(),
        );
        if self.told.as_ref() != Some(&news) {
            self.tell_at = self.tell_at.or(Some(cx.now + self.quiet()));
        }
        if self.tell_at.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let outcasts = cx.directory.outcasts(&self.run);
        for seeker in &self.pool {
            let name = &seeker.seek.name;
            let cut = outcasts.get(&seeker.member().node.name);
            let barred = cut.map(|cut| {
                format!(
                    "the others to take {name} back: to them it {}",
                    cut.as_str()
                )
            });
            let pending = Pending {
                have: news.0,
                need: assessment.need,
                missing: news.1.clone(),
                starts_in: assessment.starts.map(|starts| starts - cx.now),
                turn: assessment.turn,
                warnings: self.warnings(seeker.member()),
                obstacle: obstacle.as_ref().map(|own| own.text.clone()).or(barred),
                lacks_quorum: obstacle.as_ref().is_some_and(|own| own.lacks_quorum),
            };
            cx.answer(&seeker.seek.ticket, Answer::Pending(pending));
        }
        self.told = Some(news);
        self.tell_auxiliaries(cx);
    }

    fn tell_auxiliaries(&self, cx: &mut Context) {
        for seeker in &self.auxiliaries {
            let pending = Pending {
                obstacle: Some("a group that it can help".to_owned()),
                ..Pending::default()
            };
            cx.answer(&seeker.seek.ticket, Answer::Pending(pending));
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

    fn close(&mut self, cx: &mut Context, ticket: &Ticket, answer: Answer) {
        self.keep(|seeker| *seeker.member() != ticket.member);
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
