//! Finds trainers that hang, and names the function in which each differs from the others.
//!
//! A long pause is a hang only if other members have gone on, and it is much longer than any pause
//! in the same function that a member has come back from. Start at [`finding`].

use super::{Finding, FindingKind, Remedy, Run, RunMember};
use crate::cluster::{Duration, MemberName, NodeName, list};
use crate::inspection::{Frame, Origin, PastPause, Pause, Trainer, shared_depth};
use crate::tasks::RestartPolicy;

/// A pause may last this many times as long as a usual step, or as an earlier pause like it.
const PATIENCE: f64 = 5.0;
const SHORTEST_HANG: Duration = Duration::from_secs(10);
/// The most hung members that a finding describes.
const MAX_DESCRIBED: usize = 3;

/// A member whose trainer its agent can see.
#[derive(Clone, Copy)]
struct Seen<'a> {
    member: RunMember<'a>,
    trainer: &'a Trainer,
}

impl Seen<'_> {
    fn is_waiting(&self) -> bool {
        self.member.step().is_some_and(|step| step.loaded)
    }
}

struct Hang<'a> {
    seen: Seen<'a>,
    pause: &'a Pause,
    length: Duration,
    usual_step: Duration,
    /// How many of its outermost frames the other members have too.
    depth: usize,
    /// The members that have gone on.
    others: Vec<Seen<'a>>,
}

/// The finding for all of a run's trainers that hang.
pub(super) fn finding(run: &Run) -> Option<Finding> {
    let takes_part = |member: &&RunMember| !member.status.frozen && !member.is_catching_up();
    let members = run.trainers().filter(takes_part);
    let seen: Vec<_> = members
        .filter_map(|&member| {
            Some(Seen {
                member,
                trainer: member.trainer()?,
            })
        })
        .collect();
    let overdue: Vec<_> = seen
        .iter()
        .filter_map(|one| Hang::of(*one, &seen))
        .collect();
    // What most members do is no hang, though a quicker member has finished it.
    let is_common = |hang: &Hang| {
        let alike = overdue.iter().filter(|other| other.is_in_same_place(hang));
        2 * alike.count() > seen.len()
    };
    let hangs: Vec<_> = overdue.iter().filter(|hang| !is_common(hang)).collect();
    let first = hangs.first()?;

    let name = run.name;
    let described = || hangs.iter().take(MAX_DESCRIBED);
    let places: Vec<_> = described().map(|hang| hang.describe()).collect();
    let more = match &hangs[places.len()..] {
        [] => String::new(),
        rest => format!(
            "; so do {}",
            list(rest.iter().map(|hang| &hang.seen.trainer.member))
        ),
    };
    let text = format!(
        "run {name}: {}{more}, while {}",
        places.join("; "),
        first.describe_others()
    );
    let actions = remedies(run, &hangs);
    let remedy = match actions.first() {
        Some(action @ Remedy::RestartTask(..)) => {
            format!("`zwerm {}` restarts it, and it rejoins", action.line())
        }
        Some(action @ Remedy::Evict(..)) => {
            format!(
                "`zwerm {}` lets the others go on; then end or restart it",
                action.line()
            )
        }
        _ => "see its stack, and end or restart it".to_owned(),
    };
    let finding = Finding::new(
        format!("hung:{name}"),
        FindingKind::TrainerHung,
        text,
        remedy,
    )
    .in_run(name)
    .on(hangs.iter().map(|hang| hang.seen.member.node.name.clone()))
    .with_evidence(described().map(|hang| hang.evidence()));
    Some(finding.with_remedies(actions))
}

/// Where a paused trainer is, as evidence for another finding.
pub(super) fn whereabouts(member: &RunMember) -> Option<String> {
    let frame = most_telling(&member.trainer()?.pause.as_ref()?.frames)?;
    Some(format!("{} is in {frame}", member.status.name))
}

fn innermost_of_script(frames: &[Frame]) -> Option<&Frame> {
    frames
        .iter()
        .rfind(|frame| frame.origin() == Origin::Script)
}

/// The innermost frame of the user's own code, or else the innermost.
fn most_telling(frames: &[Frame]) -> Option<&Frame> {
    innermost_of_script(frames).or(frames.last())
}

impl<'a> Hang<'a> {
    /// The member's hang, if its pause is one. `all` are the run's members.
    fn of(seen: Seen<'a>, all: &[Seen<'a>]) -> Option<Self> {
        let pause = seen
            .trainer
            .pause
            .as_ref()
            .filter(|it| !it.frames.is_empty())?;
        let length = seen.member.node.uptime() - pause.since;
        let slowest = || all.iter().filter_map(|one| one.trainer.usual_step).max();
        let usual_step = seen.trainer.usual_step.or_else(slowest)?;
        if length < (usual_step * PATIENCE).max(SHORTEST_HANG) {
            return None;
        }
        // A member that would have been seen to pause by now has stepped since. That counts only
        // against a trainer that stands still: one that is busy harms nobody until others wait.
        let has_gone_on = |other: &&Seen| {
            let is_in_time =
                |usual| other.is_waiting() || (pause.is_still && usual * PATIENCE <= length);
            other.trainer.pause.is_none() && other.trainer.usual_step.is_some_and(is_in_time)
        };
        let others: Vec<_> = all.iter().filter(has_gone_on).copied().collect();
        let depths = others
            .iter()
            .filter(|other| !other.trainer.stack.is_empty());
        let depth = depths
            .map(|other| shared_depth(&other.trainer.stack, &pause.frames))
            .max()?;

        let hang = Self {
            seen,
            pause,
            length,
            usual_step,
            depth,
            others,
        };
        let mut past_pauses = all.iter().flat_map(|one| &one.trainer.past_pauses);
        let is_known =
            past_pauses.any(|past| past.length * PATIENCE > length && hang.is_like(past));
        (!is_known).then_some(hang)
    }

    /// Whether that pause went through the function that this one is in. Every pause goes through
    /// the training loop's own function, so for one that stands still there the line counts too.
    fn is_like(&self, past: &PastPause) -> bool {
        let frames = self.own_frames();
        let place = innermost_of_script(frames).unwrap_or(&frames[0]);
        let needs_line = self.pause.is_still && self.depth >= self.pause.frames.len();
        past.visited
            .iter()
            .any(|frame| frame.is_same_function(place) && (!needs_line || frame.line == place.line))
    }

    /// The frames that the others lack. For a hang in the training loop itself, that is its frame.
    fn own_frames(&self) -> &[Frame] {
        let frames = &self.pause.frames;
        &frames[self.depth.min(frames.len() - 1)..]
    }

    fn is_in_same_place(&self, other: &Self) -> bool {
        match (
            self.pause.is_still && other.pause.is_still,
            self.own_frames(),
            other.own_frames(),
        ) {
            (true, ours, theirs) => {
                most_telling(ours)
                    .zip(most_telling(theirs))
                    .is_some_and(|(ours, theirs)| {
                        ours.is_same_function(theirs) && ours.line == theirs.line
                    })
            }
            (false, ours, theirs) => shared_depth(ours, theirs) > 0,
        }
    }

    /// Whether it cannot be merely slow: it has stepped before, and stands still outside the
    /// copies and updates of a round.
    fn is_certain(&self) -> bool {
        let caller = self
            .pause
            .frames
            .iter()
            .rfind(|frame| frame.origin() != Origin::Library);
        let is_in_zwerm = caller.is_some_and(|frame| frame.origin() == Origin::Zwerm);
        self.pause.is_still && self.seen.trainer.usual_step.is_some() && !is_in_zwerm
    }

    /// Such as `n1 has hung for 12s in next_batch > read_shard (data.py:40)`.
    fn describe(&self) -> String {
        let frames = self.own_frames();
        let telling = most_telling(frames).unwrap_or(&frames[0]);
        let path = match *telling == frames[0] {
            true => telling.to_string(),
            false => format!("{} > {telling}", frames[0].function),
        };
        let caller = match innermost_of_script(&self.pause.frames) {
            Some(caller) if caller != telling => format!(", called from {caller}"),
            _ => String::new(),
        };
        let verb = if self.is_certain() {
            "has hung for"
        } else {
            "has spent"
        };
        format!(
            "{} {verb} {} in {path}{caller}",
            self.seen.trainer.member, self.length
        )
    }

    fn describe_others(&self) -> String {
        let names = list(self.others.iter().map(|other| &other.trainer.member));
        match (self.others.iter().any(Seen::is_waiting), self.others.len()) {
            (true, 1) => format!("{names} waits in a round"),
            (true, _) => format!("{names} wait in a round"),
            (false, 1) => format!("{names} steps"),
            (false, _) => format!("{names} step"),
        }
    }

    fn evidence(&self) -> String {
        let calls: Vec<_> = self.own_frames().iter().map(Frame::to_string).collect();
        format!(
            "{}, pid {}, whose step takes {}, differs from the others in {}",
            self.seen.trainer.member,
            self.pause.pid,
            self.usual_step,
            calls.join(" > ")
        )
    }
}

/// The commands that may end the hangs, the best first.
fn remedies(run: &Run, hangs: &[&Hang]) -> Vec<Remedy> {
    let hung: Vec<_> = hangs.iter().map(|hang| hang.seen.member).collect();
    let names: Vec<&MemberName> = hung.iter().map(|member| &member.status.name).collect();
    let owned = || names.iter().copied().cloned().collect();
    let is_certain = hangs.iter().all(|hang| hang.is_certain());
    let restart = restart_of(
        &hung,
        if is_certain {
            Doubt::None
        } else {
            Doubt::MayBeHealthy
        },
    );
    let mut actions = Vec::from_iter(restart.clone());
    if run.goes_on_without(&names) {
        actions.push(Remedy::Evict(run.name.clone(), owned()));
    }
    actions.push(Remedy::ShowStacks(run.name.clone(), owned()));
    // A data loader's workers show only among the task's processes.
    if let Some(Remedy::RestartTask(task, nodes) | Remedy::RetryTask(task, nodes)) = restart {
        actions.push(Remedy::ShowTaskStacks(task, nodes));
    }
    actions.sort_by_key(Remedy::effect);
    actions
}

/// Whether members that seem to be out of action may in fact be working.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    None,
    MayBeHealthy,
}

/// The restart of those members' trainers, if one task has started them all. It is a repair unless
/// there is a doubt, or it would end other members too.
pub(super) fn restart_of(members: &[RunMember], doubt: Doubt) -> Option<Remedy> {
    let name = members.first()?.trainer()?.task.as_ref()?;
    let is_meant = |trainer: &Trainer| {
        members
            .iter()
            .any(|member| member.trainer() == Some(trainer))
    };
    let mut nodes: Vec<NodeName> = Vec::new();
    let mut spares_others = true;
    for member in members {
        let node = member.node;
        let task = node.tasks.iter().find(|task| task.name == *name)?;
        if member.trainer()?.task.as_ref() != Some(name) {
            return None;
        }
        let mut siblings = node
            .trainers
            .iter()
            .filter(|it| it.task.as_ref() == Some(name));
        spares_others &= task.restart != RestartPolicy::Gang && siblings.all(is_meant);
        if !nodes.contains(&node.name) {
            nodes.push(node.name.clone());
        }
    }
    Some(match spares_others && doubt == Doubt::None {
        true => Remedy::RestartTask(name.clone(), nodes),
        false => Remedy::RetryTask(name.clone(), nodes),
    })
}
