//! Drives a step's current attempt, and decides whether a failed attempt is retried.

use super::{Phase, Step};
use crate::averaging::attempt::Ending;
use crate::averaging::context::Context;
use crate::averaging::member::Member;
use crate::averaging::search::Search;
use crate::averaging::{Fault, FaultKind, Group, MemberRole, Outcome, Participant};
use crate::cluster::Duration;

impl Step {
    /// Advances the current attempt, if there is one. Returns the outcome if the step ends.
    pub(super) fn advance_attempt(
        &mut self,
        cx: &mut Context,
        member: &mut Member,
    ) -> Option<Outcome> {
        let Phase::Grouped(attempt) = &mut self.phase else {
            return None;
        };
        let offer = self.has_tensors.then_some(&self.options);
        if member.frozen && !self.has_tensors {
            let text = format!("{} was lost: its trainer is frozen or evicted", member.name);
            attempt.abort(Fault::of(FaultKind::Lost, &member.name, text));
        }
        let ending = attempt.advance(cx, offer, member);
        self.began_allreduce |= attempt.is_exchanging();
        let ending = ending?;
        attempt.conclude(cx, member, &ending);
        match ending {
            Ending::Committed => Some(Outcome::Done(attempt.round(cx.now))),
            Ending::Unknown(fault) => {
                member.is_outcome_unknown = true;
                Some(Outcome::failed(fault))
            }
            Ending::Aborted(Fault {
                kind: FaultKind::CalledOff,
                text,
                ..
            }) => Some(Outcome::Cancelled { text }),
            Ending::Aborted(fault) => {
                let group = attempt.group.clone();
                self.retry(cx, member, fault, &group)
                    .err()
                    .map(Outcome::failed)
            }
        }
    }

    /// Looks for a new group, unless the fault ends the step.
    fn retry(
        &mut self,
        cx: &mut Context,
        member: &Member,
        mut fault: Fault,
        group: &Group,
    ) -> Result<(), Fault> {
        let is_own_fault = fault.member.as_ref() == Some(&member.name);
        let group_size = group
            .participants
            .iter()
            .filter(|participant| participant.role != MemberRole::Auxiliary)
            .count();
        let cannot_reduce = |participant: &Participant| {
            participant.role == MemberRole::Client
                || Some(&participant.name) == fault.member.as_ref()
        };
        match fault.kind {
            // The group never came together, so this was no try: look again even if retries are not
            // allowed, and count none.
            FaultKind::NotJoined => {}
            // Another attempt would have the same weights, or the same tensors of this member.
            FaultKind::ZeroWeights => return Err(fault),
            FaultKind::NotFinite if is_own_fault => return Err(fault),
            // The member at fault will not be in the next group, so the rest must do without it.
            FaultKind::NotFinite if group.participants.iter().all(cannot_reduce) => {
                fault.text += "; without it, only clients remain";
                return Err(fault);
            }
            FaultKind::NotFinite if group_size <= member.spec.min => {
                fault.text += &format!(
                    "; without it, fewer than {} members remain",
                    member.spec.min
                );
                return Err(fault);
            }
            _ if !self.options.allow_retries => return Err(fault),
            _ => {
                self.retries += 1;
                self.last_fault = Some(fault);
            }
        }
        let pause = backoff(self.retries);
        self.phase = Phase::Looking(Search::new(cx, &member.spec.run, &member.id, pause));
        Ok(())
    }
}

/// The pause before the next search. One or two faults are retried at once. More suggest a lasting
/// fault, so the pause doubles from 50 ms up to 1.6 s.
fn backoff(retries: u32) -> Duration {
    match retries {
        0..=2 => Duration::ZERO,
        _ => Duration::from_millis(50 << (retries - 3).min(5)),
    }
}
