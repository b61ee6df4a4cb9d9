//! How a matchmaker's pool compares with what its members asked for: whom it lacks, and when a
//! group is due.

use std::collections::BTreeSet;

use crate::averaging::context::Context;
use crate::averaging::gauge::SURVEY_LIMIT;
use crate::averaging::messages::Seek;
use crate::averaging::{MAX_GROUP, MemberCard, MemberRole};
use crate::cluster::{Duration, MemberId, MemberName, Moment, RunName};
use crate::tensor::Fingerprint;

/// A group that is due but incomplete waits this long for members that step at the same moment.
const SETTLE: Duration = Duration::from_millis(500);
/// The least that members wait for new groupmates before they make do with old ones.
const PARTING: Duration = Duration::from_secs(5);
/// A step waits for a link to be measured only if half of its time is at least this.
const SPARE_TIME: Duration = Duration::from_secs(4);

pub(super) struct Seeker {
    pub seek: Seek,
    pub arrived: Moment,
    pub heard: Moment,
}

impl Seeker {
    pub fn member(&self) -> &MemberId {
        &self.seek.ticket.member
    }

    fn scheduled(&self) -> Option<Moment> {
        self.seek.scheduled_in.map(|span| self.heard + span)
    }

    fn halfway_to_deadline(&self) -> Moment {
        self.arrived + (self.heard + self.seek.time_left - self.arrived) * 0.5
    }
}

pub(super) struct Assessment {
    pub min: usize,
    /// The size at which a group is full.
    pub target: usize,
    pub need: usize,
    /// Members that have not asked for a group, and are waited for.
    pub missing: Vec<(MemberId, MemberName)>,
    pub turn: u64,
    pub starts: Option<Moment>,
}

/// `pool` is in order of arrival, and not empty. `leader` is the run's schema, if one leads.
pub(super) fn assess(
    cx: &Context,
    run: &RunName,
    pool: &[Seeker],
    leader: Option<Fingerprint>,
) -> Assessment {
    let (have, seeks) = (pool.len(), || pool.iter().map(|seeker| &seeker.seek));
    let min = seeks()
        .map(|seek| seek.min)
        .max()
        .unwrap_or(1)
        .clamp(1, MAX_GROUP);
    let asked = seeks().filter_map(|seek| seek.target).min();
    let target = asked.unwrap_or(MAX_GROUP).clamp(min, MAX_GROUP);
    let turn = seeks().map(|seek| seek.turn).max().unwrap_or(0);
    let present: BTreeSet<_> = pool.iter().map(Seeker::member).collect();
    let (excused, absent): (Vec<&MemberCard>, Vec<_>) = (cx.directory.live(run))
        .filter(|card| card.role != MemberRole::Auxiliary && !present.contains(&card.id))
        .filter(|card| leader.is_none_or(|leader| card.fingerprint == leader))
        .filter(|card| !card.frozen && !cx.bans.has(&card.id.node.name))
        .partition(|card| card.passed && card.turn > turn);
    let left_over = asked.is_some() && absent.iter().all(|card| card.turn > turn);
    let end_of_assembly = || end_of_wait(pool, cx.config.assembly);
    let starts = match pool.iter().filter_map(Seeker::scheduled).min() {
        _ if have >= target => Some(cx.now),
        _ if have < min => None,
        _ if absent.is_empty() && asked.is_none() => Some(cx.now),
        Some(time) if absent.is_empty() => Some(time),
        Some(time) => Some(time.max(pool[min - 1].arrived + SETTLE)),
        // The others have had this turn in full groups, and may never step again.
        None if !absent.is_empty() => left_over.then(end_of_assembly),
        // Everyone is here, and short of the target. In a run under way the others are gone.
        None if seeks().any(|seek| seek.seasoned) => Some(cx.now),
        // So they are if this agent has seen them attach. Another's word could come before their cards.
        None if seeks().any(|seek| seek.saw_all && seek.ticket.member.node == cx.node) => {
            Some(cx.now)
        }
        None => Some(end_of_assembly()),
    };
    // A member that sat this round out may be stepping again at this very moment.
    let starts = starts.map(|time| match have < target && !excused.is_empty() {
        true => time.max(pool[have - 1].arrived + SETTLE),
        false => time,
    });
    Assessment {
        min,
        target,
        need: if asked.is_some() {
            target
        } else {
            (have + absent.len()).clamp(min, target)
        },
        missing: absent
            .iter()
            .map(|card| (card.id.clone(), card.name.clone()))
            .collect(),
        turn,
        starts,
    }
}

/// When to stop waiting for the members with whom the pool would mix best. Those that keep a slow
/// pace are given as long as one round of that pace.
pub(super) fn end_of_parting(pool: &[Seeker]) -> Moment {
    let pace = pool
        .iter()
        .map(|seeker| seeker.seek.pace)
        .fold(PARTING, Duration::max);
    let due = pool
        .iter()
        .filter_map(|seeker| Some(seeker.scheduled()?.max(seeker.arrived + SETTLE)));
    due.fold(end_of_wait(pool, pace), Moment::min)
}

/// The seekers whose links are being measured, and until when a group waits for that.
pub(super) fn surveys<'a>(
    now: Moment,
    seekers: impl Iterator<Item = &'a Seeker> + Clone,
) -> Option<(Vec<MemberName>, Moment)> {
    let hurried = |seeker: &Seeker| seeker.halfway_to_deadline() - seeker.arrived < SPARE_TIME;
    let measuring = seekers.clone().filter(|seeker| seeker.seek.measuring);
    let until = measuring
        .clone()
        .map(|seeker| seeker.heard + SURVEY_LIMIT)
        .max()?;
    let until = seekers
        .clone()
        .map(Seeker::halfway_to_deadline)
        .fold(until, Moment::min);
    let names = measuring.map(|seeker| seeker.seek.name.clone()).collect();
    (now < until && !{ seekers }.any(hurried)).then_some((names, until))
}

/// That long after the last arrival, and no later than halfway to any member's deadline.
pub(super) fn end_of_wait(pool: &[Seeker], wait: Duration) -> Moment {
    let last = pool.last().map_or(Moment::START, |seeker| seeker.arrived);
    pool.iter()
        .map(Seeker::halfway_to_deadline)
        .fold(last + wait, Moment::min)
}
