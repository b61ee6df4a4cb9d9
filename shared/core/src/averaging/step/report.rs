//! Describes a step: its status, what it waits for, and why it timed out.

use super::{Phase, Step};
use crate::averaging::attempt::Attempt;
use crate::averaging::context::Context;
use crate::averaging::member::Member;
use crate::averaging::status::Blocker;
use crate::averaging::{Outcome, Stage, StepStatus, Wait, WaitKind};
use crate::cluster::Moment;

impl Step {
    /// The step's status while it is under way.
    pub fn status(&self, cx: &Context, member: &Member, now: Moment) -> StepStatus {
        let blocker = self.blocker(member, now);
        let attempt = match &self.phase {
            Phase::Looking(_) => None,
            Phase::Grouped(attempt) => Some(&**attempt),
        };
        let moved = attempt.and_then(Attempt::moved);
        let still_since = attempt
            .and_then(Attempt::moved_at)
            .unwrap_or(self.stage_began);
        // A trainer without a timeout starts its step again for as long as it lacks a quorum.
        let own_limit = (blocker.kind != WaitKind::Quorum).then(|| self.timeout_at(cx));
        StepStatus {
            id: self.id.clone(),
            run: member.spec.run.clone(),
            node: cx.node.name.clone(),
            member: member.name.clone(),
            stage: self.stage,
            waiting_for: blocker.who,
            wait: Some(Wait {
                kind: blocker.kind,
                text: blocker.text,
                seconds: now - still_since,
            }),
            outcome: None,
            weight: self.options.weight,
            triggered: self.triggered,
            loaded: self.has_tensors,
            began_allreduce: self.began_allreduce,
            allow_retries: self.options.allow_retries,
            retries: self.retries,
            last_fault: self.last_fault.clone(),
            elapsed: now - self.started,
            time_left: self.trainer_deadline.or(own_limit).map(|at| at - now),
            has_deadline: self.options.timeout.is_some() || self.trainer_deadline.is_some(),
            scheduled_in: self.scheduled.map(|time| time - now),
            bytes_moved: moved.map_or(0, |(bytes, _)| bytes),
            bytes_expected: attempt.map_or(0, |attempt| attempt.expected),
            rate: moved
                .filter(|&(bytes, since)| bytes > 0 && now > since)
                .map(|(bytes, since)| (bytes as f64 / (now - since).as_secs_f64()) as u64),
            warnings: self.warnings.clone(),
        }
    }

    /// The step's final status.
    pub(super) fn finished(&self, cx: &Context, member: &Member, outcome: Outcome) -> StepStatus {
        StepStatus {
            stage: Stage::Finished,
            outcome: Some(outcome),
            waiting_for: Vec::new(),
            wait: None,
            time_left: None,
            scheduled_in: None,
            ..self.status(cx, member, cx.now)
        }
    }

    fn blocker(&self, member: &Member, now: Moment) -> Blocker {
        match &self.phase {
            _ if member.frozen && !self.has_tensors => Blocker {
                kind: WaitKind::Trainer,
                who: vec![member.name.clone()],
                text: "its trainer, which is frozen or evicted".to_owned(),
            },
            _ if self.trains && !self.has_tensors => Blocker {
                kind: WaitKind::Compute,
                who: vec![member.name.clone()],
                text: "its trainer, which is computing".to_owned(),
            },
            Phase::Looking(search) => search.blocker(now),
            Phase::Grouped(attempt) => attempt.blocker(self.triggered),
        }
    }

    pub(super) fn timeout_text(&self, cx: &Context, member: &Member) -> String {
        let after = match self.options.timeout {
            Some(timeout) => timeout.to_string(),
            None => format!("{} without progress", cx.config.patience),
        };
        let name = &member.name;
        let run = &member.spec.run;
        let wait = self.blocker(member, cx.now).text;
        let mut text =
            format!("{name} timed out in run \"{run}\" after {after}, waiting for {wait}");
        for earlier in self
            .last_fault
            .iter()
            .map(|fault| &fault.text)
            .chain(&self.warnings)
        {
            text += &format!("; before that, {earlier}");
        }
        text
    }
}
