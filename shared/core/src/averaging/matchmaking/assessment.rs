//! Decides when a matchmaker's next group is due, and which members it still waits for.
//!
//! Start at [`assess`]. The *pool* is the members that have asked for a group, and have none yet.

use std::collections::BTreeSet;

use crate::averaging::context::Context;
use crate::averaging::link_estimator::MEASUREMENT_TIMEOUT;
use crate::averaging::messages::GroupRequest;
use crate::averaging::{MAX_GROUP, MemberInfo, MemberRole};
use crate::cluster::{Duration, MemberId, MemberName, Moment, RunName};
use crate::tensor::Fingerprint;

/// A group that is due but incomplete waits this long for members that step at the same moment.
const SETTLE_TIME: Duration = Duration::from_millis(500);
/// The least time that members wait for new peers, before they are grouped with their previous
/// peers again.
const REGROUP_WAIT: Duration = Duration::from_secs(5);
/// A step waits for a link to be measured only if half of the time to its deadline is at least this
/// long.
const SPARE_TIME: Duration = Duration::from_secs(4);

/// A member that has asked the matchmaker for a group.
pub(super) struct Candidate {
    pub request: GroupRequest,
    /// When the member first asked.
    pub arrived: Moment,
    /// When the member last repeated its request.
    pub heard_at: Moment,
}

impl Candidate {
    pub fn member(&self) -> &MemberId {
        &self.request.ticket.member
    }

    /// When the member asked its group to start, if it did.
    fn scheduled(&self) -> Option<Moment> {
        self.request.scheduled_in.map(|span| self.heard_at + span)
    }

    fn halfway_to_deadline(&self) -> Moment {
        self.arrived + (self.heard_at + self.request.time_left - self.arrived) * 0.5
    }
}

/// How the pool compares with the group sizes that its members asked for.
pub(super) struct Assessment {
    /// The size below which no group starts.
    pub min: usize,
    /// The size at which a group is full.
    pub target: usize,
    /// The group size that candidates are told they wait for.
    pub need: usize,
    /// Members that have not asked for a group, and are waited for.
    pub missing: Vec<(MemberId, MemberName)>,
    /// The highest sequence number in the pool, which the group adopts.
    pub sequence: u64,
    /// When a group is due, or `None` if only more members can make it so.
    pub starts: Option<Moment>,
}

/// Assesses a pool, which is in order of arrival and not empty. `leader` is the run's schema, if
/// one has a plurality.
pub(super) fn assess(
    cx: &Context,
    run: &RunName,
    pool: &[Candidate],
    leader: Option<Fingerprint>,
) -> Assessment {
    let have = pool.len();
    let requests = || pool.iter().map(|candidate| &candidate.request);
    let min = requests()
        .map(|request| request.min)
        .max()
        .unwrap_or(1)
        .clamp(1, MAX_GROUP);
    let asked = requests().filter_map(|request| request.target).min();
    let target = asked.unwrap_or(MAX_GROUP).clamp(min, MAX_GROUP);
    let sequence = requests()
        .map(|request| request.sequence)
        .max()
        .unwrap_or(0);
    let present: BTreeSet<_> = pool.iter().map(Candidate::member).collect();
    let is_expected = |info: &&MemberInfo| {
        let has_tensors = info.role != MemberRole::Auxiliary;
        let fits_pool = leader.is_none_or(|leader| info.fingerprint == leader);
        let can_come = !info.frozen && !cx.bans.has(&info.id.node.name);
        has_tensors && fits_pool && can_come
    };
    let (excused, absent): (Vec<&MemberInfo>, Vec<_>) = (cx.directory.live(run))
        .filter(|info| !present.contains(&info.id))
        .filter(is_expected)
        .partition(|info| info.skipped && info.sequence > sequence);
    let left_over = asked.is_some() && absent.iter().all(|info| info.sequence > sequence);
    let end_of_assembly = || end_of_wait(pool, cx.config.assembly);
    let starts = match pool.iter().filter_map(Candidate::scheduled).min() {
        _ if have >= target => Some(cx.now),
        _ if have < min => None,
        _ if absent.is_empty() && asked.is_none() => Some(cx.now),
        Some(time) if absent.is_empty() => Some(time),
        Some(time) => Some(time.max(pool[min - 1].arrived + SETTLE_TIME)),
        // If the absent members are all past this sequence number, they have had this round in full
        // groups and may never step again. Then the pool waits only for the assembly time.
        None if !absent.is_empty() => left_over.then(end_of_assembly),
        // Everyone is here, and short of the target. In a run under way the others are gone.
        None if requests().any(|request| request.has_had_group) => Some(cx.now),
        // The others are also gone if this agent saw them all attach. Another agent's request does
        // not count, since it could arrive before the announcements of those members.
        None if requests()
            .any(|request| request.saw_all && request.ticket.member.node == cx.node) =>
        {
            Some(cx.now)
        }
        None => Some(end_of_assembly()),
    };
    // A member that sat this round out may be stepping again at this very moment.
    let starts = starts.map(|time| match have < target && !excused.is_empty() {
        true => time.max(pool[have - 1].arrived + SETTLE_TIME),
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
            .map(|info| (info.id.clone(), info.name.clone()))
            .collect(),
        sequence,
        starts,
    }
}

/// When to stop waiting for the members with whom the pool would mix best. Slow members are given
/// as long as one of their rounds takes.
pub(super) fn end_of_regroup_wait(pool: &[Candidate]) -> Moment {
    let pace = pool
        .iter()
        .map(|candidate| candidate.request.pace)
        .fold(REGROUP_WAIT, Duration::max);
    let due = pool
        .iter()
        .filter_map(|candidate| Some(candidate.scheduled()?.max(candidate.arrived + SETTLE_TIME)));
    due.fold(end_of_wait(pool, pace), Moment::min)
}

/// The candidates whose links are being measured, and until when a group waits for that.
pub(super) fn pending_measurements<'a>(
    now: Moment,
    candidates: impl Iterator<Item = &'a Candidate> + Clone,
) -> Option<(Vec<MemberName>, Moment)> {
    let hurried =
        |candidate: &Candidate| candidate.halfway_to_deadline() - candidate.arrived < SPARE_TIME;
    let measuring = candidates
        .clone()
        .filter(|candidate| candidate.request.measuring);
    let until = measuring
        .clone()
        .map(|candidate| candidate.heard_at + MEASUREMENT_TIMEOUT)
        .max()?;
    let until = candidates
        .clone()
        .map(Candidate::halfway_to_deadline)
        .fold(until, Moment::min);
    let names = measuring
        .map(|candidate| candidate.request.name.clone())
        .collect();
    (now < until && !{ candidates }.any(hurried)).then_some((names, until))
}

/// The time `wait` after the last arrival, but no later than halfway to any member's deadline.
pub(super) fn end_of_wait(pool: &[Candidate], wait: Duration) -> Moment {
    let last = pool
        .last()
        .map_or(Moment::START, |candidate| candidate.arrived);
    pool.iter()
        .map(Candidate::halfway_to_deadline)
        .fold(last + wait, Moment::min)
}
