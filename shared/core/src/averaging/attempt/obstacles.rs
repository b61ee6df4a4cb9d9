//! What holds an attempt up: a description while it waits, and a fault once it has waited too long.
//!
//! [`Attempt::blocker`] gives the description, and [`Attempt::obstacle`] the fault.

use super::Attempt;
use super::progress::Progress;
use crate::averaging::commit::CommitState;
use crate::averaging::context::Context;
use crate::averaging::status::Blocker;
use crate::averaging::{Cut, Fault, FaultKind, WaitKind};
use crate::cluster::{MemberName, list};

impl Attempt {
    /// Describes what the attempt is waiting for.
    pub fn blocker(&self, triggered: bool) -> Blocker {
        let short_of = |commit_state| {
            self.names(|rank| self.commit_states[rank] < commit_state && !self.is_lost(rank))
        };
        let (kind, who) = match (self.commit_state(), &self.progress) {
            (CommitState::Waiting, _) if triggered => {
                (WaitKind::Trainer, short_of(CommitState::Ready))
            }
            (CommitState::Waiting, _) => (WaitKind::Trigger, short_of(CommitState::Ready)),
            (CommitState::Ready, None) => (WaitKind::Peers, short_of(CommitState::Ready)),
            (CommitState::Ready, Some(progress)) => (WaitKind::Parts, self.laggards(progress)),
            (CommitState::Holding, _) => (WaitKind::Reports, short_of(CommitState::Holding)),
            (CommitState::Prepared, _) => (WaitKind::Reports, short_of(CommitState::Prepared)),
            _ => (WaitKind::Fences, short_of(CommitState::Fenced)),
        };
        let text = match kind {
            WaitKind::Trigger => "its trigger".to_owned(),
            WaitKind::Trainer => "its trainer to hand over the tensors".to_owned(),
            WaitKind::Peers => format!("{} to get a trigger and hand over the tensors", list(&who)),
            WaitKind::Parts if who.is_empty() => "its own work on the tensors".to_owned(),
            WaitKind::Parts => format!("tensors from {}", list(&who)),
            WaitKind::Reports => format!("{} to confirm the result", list(&who)),
            _ => format!("{} to say whether the round was committed", list(&who)),
        };
        Blocker { kind, who, text }
    }

    /// A reason to abort, if there is one. A member that has not reported may abort, since nobody
    /// can commit without it.
    pub(super) fn obstacle(&self, cx: &Context) -> Option<Fault> {
        self.first_loss().or_else(|| {
            let progress = self.progress.as_ref()?;
            if let Some((fault, at)) = &progress.broken {
                return (cx.now >= *at).then(|| fault.clone());
            }
            if !progress.has_stalled(cx.now, cx.config.stall, true) {
                return None;
            }
            let stuck = self.stuck(progress);
            progress
                .has_stalled(cx.now, cx.config.stall, !stuck.is_empty())
                .then(|| {
                    let blamed = match stuck.is_empty() {
                        true => self.laggards(progress),
                        false => stuck.iter().map(|&rank| self.name(rank).clone()).collect(),
                    };
                    let own = self.name(self.rank);
                    let quiet = cx.now - progress.moved_at;
                    let text = format!(
                        "nothing passed between {own} and {} for {quiet}",
                        list(&blamed)
                    );
                    Fault {
                        kind: FaultKind::Transfer,
                        member: blamed.into_iter().next(),
                        text,
                    }
                })
        })
    }

    /// Records a failed transfer against the nodes whose lanes this member saw fail, which may get
    /// them banned. A peer that leaves during a stall is blamed for its own lane, or its next step
    /// would stall again.
    pub(super) fn blame_lanes(&self, cx: &mut Context, fault: &Fault) {
        let Some(progress) = self.progress.as_ref().filter(|_| !self.has_reported()) else {
            return;
        };
        // Blame nobody while a peer is silent: it stalls every lane, and a reducer that loses it
        // closes its own lanes.
        if self
            .other_ranks()
            .any(|rank| cx.bans.is_silent(&self.node(rank).name))
        {
            return;
        }
        let has_left = fault.kind == FaultKind::Left;
        let stalled = match has_left {
            true => progress.has_begun_to_stall(cx.now, cx.config.stall),
            false => progress.has_nearly_stalled(cx.now, cx.config.stall),
        };
        let broke = progress
            .broken
            .as_ref()
            .is_some_and(|(own, _)| own == fault);
        let ranks = match broke {
            true => self
                .other_ranks()
                .filter(|&rank| Some(self.name(rank)) == fault.member.as_ref())
                .collect(),
            false if stalled => self.stuck(progress),
            false => Vec::new(),
        };
        let answers = |&rank: &usize| !has_left || Some(self.name(rank)) == fault.member.as_ref();
        let others = ranks.into_iter().filter(answers);
        // A reducer that gives up on one stalled lane also closes its other lanes, which are
        // healthy.
        let stuck = self.stuck(progress);
        for rank in others.filter(|&rank| self.node(rank) != self.node(self.rank)) {
            let node = self.node(rank);
            let stalled = stalled && stuck.contains(&rank);
            let ban = cx.bans.lane_failed(cx.now, node, stalled);
            cx.log_ban(node, Cut::Lanes, ban);
        }
    }

    /// The ranks whose lanes to this member are at fault in a stall.
    fn stuck(&self, progress: &Progress) -> Vec<usize> {
        progress
            .traffic
            .stuck(|rank| self.commit_states[rank] >= CommitState::Holding)
    }

    /// The members that owe this member the most bytes.
    fn laggards(&self, progress: &Progress) -> Vec<MemberName> {
        progress
            .traffic
            .laggards()
            .into_iter()
            .map(|rank| self.name(rank).clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::averaging::attempt::Ending;
    use crate::averaging::member::Member;
    use crate::averaging::messages::Ticket;
    use crate::averaging::{Config, Group, MemberSpec, Participant, StepOptions};
    use crate::cluster::{Duration, HealthChange, Moment, NodeState};
    use crate::tensor::{Dtype, Layout};

    fn participant(rank: usize) -> Participant {
        Participant {
            ticket: Ticket {
                member: format!("n{rank}:1:1").parse().unwrap(),
                number: 1,
            },
            name: format!("n{rank}").parse().unwrap(),
            ready: true,
            slice: 64 * rank..64 * (rank + 1),
            gather: Default::default(),
            role: Default::default(),
            cut_from: Vec::new(),
            parent: None,
            grid_line: None,
        }
    }

    /// Whom n0 avoids, when it has waited 4 s for a part from n1 and its lane to `broken` breaks.
    fn avoided(broken: usize, silent: Option<usize>) -> Vec<String> {
        let Participant { ticket, name, .. } = participant(0);
        let cx = &mut Context::new(Moment::START, ticket.member.node.clone(), Config::default());
        let layout = Arc::new(Layout::vector(Dtype::F32, 48).unwrap());
        let spec = MemberSpec::new("r".parse().unwrap(), layout);
        let member = &mut Member::new(ticket.member.clone(), name, spec, 0);
        let group = Group {
            attempt: "n0:1:2".parse().unwrap(),
            round: 1,
            sequence: 0,
            participants: (0..3).map(participant).collect(),
            outline: None,
            next: None,
            electorate: None,
        };
        let mut attempt = Attempt::join(cx.now, group.into(), &ticket, member).unwrap();
        attempt.advance(cx, Some(&StepOptions::default()), member);
        let mut traffic = attempt.exchange.traffic();
        traffic.owed[2].part_bytes = 0;
        attempt.progress(cx.now, traffic);

        cx.now = cx.now + Duration::from_secs(4);
        if let Some(rank) = silent {
            let change = HealthChange {
                node: attempt.node(rank).clone(),
                state: NodeState::Suspect,
                reason: None,
            };
            cx.bans.health_changed(cx.now, &change);
        }
        let fault = attempt.exchange.lane_fault(broken, &"it was reset");
        attempt.exchange_ended(cx, Err(fault.clone()));
        attempt.conclude(cx, member, &Ending::Aborted(fault));
        cx.bans.all().map(|(node, _)| node.to_string()).collect()
    }

    #[test]
    fn a_lane_that_breaks_in_a_stall_is_avoided_only_if_it_was_the_one_that_stalled() {
        assert_eq!(avoided(1, None), ["n1"]);
        assert_eq!(avoided(2, None), [""; 0]);
    }

    #[test]
    fn no_lane_is_avoided_while_a_peer_is_silent() {
        assert_eq!(avoided(1, Some(2)), [""; 0]);
    }
}
