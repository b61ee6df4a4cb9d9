//! The matchmaker of one run: it pools the members that seek a group, and decides when one starts.
//!
//! Any agent can be a matchmaker, and all that one knows is repeated to it every moment, so losing
//! it loses nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::config::SILENCE;
use super::context::Context;
use super::messages::{Answer, Pending, Seek, Ticket};
use super::mismatch::{Factions, Layouts};
use super::{Fault, Group, MAX_GROUP, MemberCard, Message, Seat, partition};
use crate::cluster::{AttemptId, MemberId, MemberName, Moment, RunName, Span};
use crate::tensor::{Fingerprint, Layout};

/// The most seekers of one run. Further ones are ignored, and ask again.
const MAX_POOL: usize = 4_096;
/// A group that is due but incomplete waits this long for members that step at the same moment.
const SETTLE: Span = Span::millis(500);
/// Seekers are told whom they wait for only after this long, which a quick round never takes.
const QUIET: Span = Span::millis(20);
/// How long an answer is kept, to be repeated to a member that asks again on the same ticket.
const RECALL: Span = Span::secs(30);
/// The most refusals of others that a member is told about.
const MAX_NOTICES: usize = 4;

struct Seeker {
    seek: Seek,
    arrived: Moment,
    heard: Moment,
}

impl Seeker {
    fn member(&self) -> &MemberId {
        &self.seek.ticket.member
    }

    fn scheduled(&self) -> Option<Moment> {
        self.seek.scheduled_in.map(|span| self.heard + span)
    }
}

/// A ticket that is no longer open. It has no answer if it was withdrawn.
struct Closed {
    ticket: u64,
    answer: Option<Answer>,
    at: Moment,
}

/// How the pool compares with what its members asked for.
struct Assessment {
    min: usize,
    /// The size at which a group is full.
    target: usize,
    need: usize,
    missing: Vec<MemberName>,
    turn: u64,
    starts: Option<Moment>,
}

pub(super) struct Matchmaker {
    run: RunName,
    /// In order of arrival.
    pool: Vec<Seeker>,
    closed: BTreeMap<MemberId, Closed>,
    layouts: Layouts,
    /// Refusals of others that each member has yet to be told about.
    notices: BTreeMap<MemberId, Vec<Fault>>,
    starts: Option<Moment>,
    /// What the pool was last told, and when it is to be told what has changed since.
    told: Option<(usize, Vec<MemberName>)>,
    tell_at: Option<Moment>,
}

impl Matchmaker {
    pub fn new(run: RunName) -> Self {
        Self {
            run,
            pool: Vec::new(),
            closed: BTreeMap::new(),
            layouts: Layouts::default(),
            notices: BTreeMap::new(),
            starts: None,
            told: None,
            tell_at: None,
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
                answer_to(cx, &ticket, answer);
            }
            return;
        }
        match self
            .pool
            .iter()
            .position(|seeker| *seeker.member() == ticket.member)
        {
            Some(index) if self.pool[index].seek.ticket.number > ticket.number => {}
            Some(index) => {
                let arrived = self.pool[index].arrived;
                self.pool[index] = Seeker {
                    seek,
                    arrived,
                    heard: now,
                };
                // A member that is still asking is answered, so that it knows that it is heard.
                self.tell_at = self.tell_at.or(Some(now + QUIET));
            }
            None if self.pool.len() < MAX_POOL => {
                self.pool.push(Seeker {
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
        self.pool
            .retain(|s| s.member() != member || s.seek.ticket.number > ticket.number);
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

    pub fn learn(&mut self, layout: Arc<Layout>) {
        self.layouts.learn(layout);
    }

    /// Starts every group that is due.
    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.closed.retain(|_, closed| now - closed.at < RECALL);
        self.pool.retain(|seeker| {
            now - seeker.heard < SILENCE && cx.directory.loss(&seeker.member().node).is_none()
        });
        self.starts = None;
        while !self.pool.is_empty() && self.serve_pool(cx) {}
        if self.pool.is_empty() {
            (self.starts, self.told, self.tell_at) = (None, None, None);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let silent = self.pool.iter().map(|seeker| seeker.heard + SILENCE).min();
        let forgotten = self.closed.values().map(|closed| closed.at + RECALL).max();
        [self.starts, self.tell_at, silent.or(forgotten)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn is_idle(&self) -> bool {
        self.pool.is_empty() && self.closed.is_empty()
    }

    /// Answers some of the pool for good if it can, and says whether it did.
    fn serve_pool(&mut self, cx: &mut Context) -> bool {
        let factions = self.factions(cx);
        let leader = factions.leader();
        if leader.is_some_and(|leader| self.seekers().any(|seek| seek.fingerprint != leader)) {
            return self.refuse_unlike(cx, &factions, leader);
        }
        let assessment = self.assess(cx, leader);
        if assessment.starts.is_some_and(|starts| starts <= cx.now) {
            let first = self.pool[0].seek.fingerprint;
            if self.seekers().any(|seek| seek.fingerprint != first) {
                return self.refuse_unlike(cx, &factions, None);
            }
            self.start_group(cx, &assessment);
            return true;
        }
        if self.refuse_if_stranded(cx, &assessment) {
            return true;
        }
        self.starts = assessment.starts;
        self.tell(cx, assessment);
        false
    }

    fn seekers(&self) -> impl Iterator<Item = &Seek> {
        self.pool.iter().map(|seeker| &seeker.seek)
    }

    fn factions(&mut self, cx: &Context) -> Factions {
        let mut factions = Factions::default();
        for card in cx.directory.live(&self.run) {
            factions.add(card.fingerprint, &card.id, &card.name, card.round);
        }
        for seek in self.seekers() {
            factions.add(
                seek.fingerprint,
                &seek.ticket.member,
                &seek.name,
                seek.round,
            );
        }
        self.layouts.prune(&factions);
        self.notices
            .retain(|member, _| cx.directory.live(&self.run).any(|c| c.id == *member));
        factions
    }

    fn assess(&self, cx: &Context, leader: Option<Fingerprint>) -> Assessment {
        let have = self.pool.len();
        let min = self
            .seekers()
            .map(|seek| seek.min)
            .max()
            .unwrap_or(1)
            .clamp(1, MAX_GROUP);
        let asked = self.seekers().filter_map(|seek| seek.target).min();
        let target = asked.unwrap_or(MAX_GROUP).clamp(min, MAX_GROUP);
        let turn = self.seekers().map(|seek| seek.turn).max().unwrap_or(0);
        let (excused, absent): (Vec<&MemberCard>, Vec<_>) = (cx.directory.live(&self.run))
            .filter(|card| leader.is_none_or(|leader| card.fingerprint == leader))
            .filter(|card| self.pool.iter().all(|seeker| *seeker.member() != card.id))
            .partition(|card| card.passed && card.turn > turn);
        let missing: Vec<_> = absent.iter().map(|card| card.name.clone()).collect();
        let left_over = asked.is_some() && absent.iter().all(|card| card.turn > turn);
        let scheduled = self.pool.iter().filter_map(Seeker::scheduled).min();
        let starts = match scheduled {
            _ if have >= target => Some(cx.now),
            _ if have < min => None,
            _ if missing.is_empty() && asked.is_none() => Some(cx.now),
            Some(time) if missing.is_empty() => Some(time),
            Some(time) => Some(time.max(self.pool[min - 1].arrived + SETTLE)),
            // The others have had this turn in full groups, and may never step again.
            None if !missing.is_empty() => left_over.then(|| self.end_of_assembly(cx)),
            // Everyone is here, and short of the target. In a run under way the others are gone.
            None if self.seekers().any(|seek| seek.seasoned) => Some(cx.now),
            None => Some(self.end_of_assembly(cx)),
        };
        // A member that sat this round out may be stepping again at this very moment.
        let starts = starts.map(|time| match have < target && !excused.is_empty() {
            true => time.max(self.pool[have - 1].arrived + SETTLE),
            false => time,
        });
        let need = if asked.is_some() {
            target
        } else {
            (have + missing.len()).clamp(min, target)
        };
        Assessment {
            min,
            target,
            need,
            missing,
            turn,
            starts,
        }
    }

    /// When to stop hoping to reach the target: a while after the last arrival,
    /// and no later than halfway to any member's deadline.
    fn end_of_assembly(&self, cx: &Context) -> Moment {
        let last = self.pool.last().map_or(cx.now, |seeker| seeker.arrived);
        let halfway = |s: &Seeker| s.arrived + (s.heard + s.seek.time_left - s.arrived) * 0.5;
        self.pool
            .iter()
            .map(halfway)
            .fold(last + cx.config.assembly, Moment::min)
    }

    fn start_group(&mut self, cx: &mut Context, assessment: &Assessment) {
        let size = self.pool.len().min(assessment.target);
        let mut seeks: Vec<_> = self.pool.drain(..size).map(|seeker| seeker.seek).collect();
        // The order of a sum decides its last bit, so it must not depend on who came first.
        seeks.sort_by(|a, b| a.name.cmp(&b.name));
        let local = seeks
            .iter()
            .position(|seek| seek.ticket.member.node == cx.node);
        let slices = partition::slices(seeks[0].bytes, size, local.unwrap_or(0));
        let seat = |(seek, slice): (Seek, _)| Seat {
            ticket: seek.ticket,
            name: seek.name,
            ready: seek.ready,
            slice,
            gather: seek.gather,
        };
        let group = Arc::new(Group {
            attempt: AttemptId {
                node: cx.node.clone(),
                serial: cx.serial(),
            },
            round: seeks
                .iter()
                .map(|seek| seek.round)
                .max()
                .unwrap_or(0)
                .saturating_add(1),
            turn: assessment.turn,
            seats: seeks.into_iter().zip(slices).map(seat).collect(),
        });
        for seat in &group.seats {
            let warnings = self.warnings(&seat.ticket.member);
            self.close(
                cx,
                &seat.ticket,
                Answer::Group {
                    group: group.clone(),
                    warnings,
                },
            );
        }
    }

    /// Refuses the seekers that differ from `leader`, or all of them if no layout leads.
    fn refuse_unlike(
        &mut self,
        cx: &mut Context,
        factions: &Factions,
        leader: Option<Fingerprint>,
    ) -> bool {
        let unlike = self
            .pool
            .iter()
            .filter(|seeker| Some(seeker.seek.fingerprint) != leader);
        let explain = |seeker: &Seeker| {
            let ours = (&seeker.seek.name, seeker.seek.fingerprint);
            let theirs = leader.or(factions.rival(ours.1))?;
            let fault = self
                .layouts
                .explain(cx, &self.run, factions, ours, theirs)?;
            Some((seeker.seek.ticket.clone(), fault))
        };
        let explained: Vec<_> = unlike.map(explain).collect();
        let Some(refusals) = explained.into_iter().collect::<Option<Vec<_>>>() else {
            self.tell_at = None;
            return false;
        };
        for (ticket, fault) in refusals {
            for (member, _) in leader
                .into_iter()
                .flat_map(|leader| factions.members(leader))
            {
                let notices = self.notices.entry(member.clone()).or_default();
                if notices.len() < MAX_NOTICES && notices.iter().all(|n| n.member != fault.member) {
                    notices.push(fault.clone());
                }
            }
            self.close(cx, &ticket, Answer::Refused { fault });
        }
        true
    }

    /// Refuses a pool that is below its minimum only because others were refused.
    fn refuse_if_stranded(&mut self, cx: &mut Context, assessment: &Assessment) -> bool {
        let have = self.pool.len();
        let notices = |seeker: &Seeker| self.notices.get(seeker.member()).map_or(0, Vec::len);
        let refused = self.pool.iter().map(notices).min().unwrap_or(0);
        if !assessment.missing.is_empty() || !(have + 1..=have + refused).contains(&assessment.min)
        {
            return false;
        }
        for seeker in std::mem::take(&mut self.pool) {
            if let Some(mut fault) = self.notices.get_mut(seeker.member()).and_then(Vec::pop) {
                fault.text +=
                    &format!("; without it, fewer than {} members remain", assessment.min);
                self.close(cx, &seeker.seek.ticket, Answer::Refused { fault });
            }
        }
        true
    }

    fn tell(&mut self, cx: &mut Context, assessment: Assessment) {
        let Assessment {
            need,
            missing,
            turn,
            starts,
            ..
        } = assessment;
        let news = (self.pool.len(), missing);
        if self.told.as_ref() != Some(&news) {
            self.tell_at = self.tell_at.or(Some(cx.now + QUIET));
        }
        if self.tell_at.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        for seeker in &self.pool {
            let pending = Pending {
                have: news.0,
                need,
                missing: news.1.iter().take(MAX_GROUP).cloned().collect(),
                starts_in: starts.map(|starts| starts - cx.now),
                turn,
                warnings: self.warnings(seeker.member()),
            };
            answer_to(cx, &seeker.seek.ticket, Answer::Pending(pending));
        }
        self.told = Some(news);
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
        self.pool.retain(|seeker| *seeker.member() != ticket.member);
        self.notices.remove(&ticket.member);
        let closed = Closed {
            ticket: ticket.number,
            answer: Some(answer.clone()),
            at: cx.now,
        };
        self.closed.insert(ticket.member.clone(), closed);
        answer_to(cx, ticket, answer);
    }
}

fn answer_to(cx: &mut Context, ticket: &Ticket, answer: Answer) {
    cx.send(
        &ticket.member.node,
        Message::Answer {
            ticket: ticket.clone(),
            answer,
        },
    );
}
