//! The safety invariants of averaging, checked against what only the simulator can see.
//!
//! The driver tells [`Invariants`] of each exchange, attempt and step, and calls [`step_is_sound`]
//! after each event.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use zwerm_core::averaging::commit::CommitState;
use zwerm_core::averaging::{Exchange, Outcome, Round, Schema, Stage, StepStatus, Wait, WaitKind};
use zwerm_core::cluster::{AttemptId, MemberId, MemberName, Moment, NodeId};
use zwerm_core::codec::DenseCodec;
use zwerm_core::tensor::{Dtype, Layout};

use super::faults::FaultPattern;
use super::trainer::{TrainerStep, values};
use crate::sim::violation::{Violation, require};

/// Counts what a run went through, so that a test can tell a clean run from an empty one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    pub events: u64,
    pub commits: u64,
    /// Commits by a member that had lost a peer.
    pub commits_after_loss: u64,
    /// Aborts by a member that held the whole result.
    pub late_aborts: u64,
    pub cancels: u64,
    pub timeouts: u64,
    pub failures: u64,
    /// Commits of a group in which two members could not speak to each other.
    pub commits_across_cuts: u64,
    /// Commits of a group that had an auxiliary member.
    pub assisted_commits: u64,
    /// How often a node was banned, for its lanes or for flapping.
    pub bans: u64,
    /// The faults during which a round was committed.
    pub worked_through: BTreeSet<FaultPattern>,
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.commits += other.commits;
        self.commits_after_loss += other.commits_after_loss;
        self.late_aborts += other.late_aborts;
        self.cancels += other.cancels;
        self.timeouts += other.timeouts;
        self.failures += other.failures;
        self.commits_across_cuts += other.commits_across_cuts;
        self.assisted_commits += other.assisted_commits;
        self.bans += other.bans;
        self.worked_through.extend(other.worked_through);
    }
}

/// What one member put into an attempt.
struct Contribution {
    weight: f64,
    tensors: Vec<u8>,
    gather: Vec<u8>,
}

/// All that happened in one attempt, on all nodes.
#[derive(Default)]
struct AttemptRecord {
    participants: Vec<(MemberId, MemberName)>,
    /// What each member with tensors put in.
    given: BTreeMap<MemberName, Contribution>,
    /// The members that came to hold the whole result.
    holders: BTreeSet<MemberId>,
    endings: BTreeMap<MemberId, CommitState>,
    /// Every member that any member gave up on.
    lost: BTreeSet<MemberName>,
    has_cuts: bool,
    /// The mean of the first member that committed, which all others must match.
    result: Option<Vec<u8>>,
}

/// The checker, which sees every member's inputs and outcomes.
#[derive(Default)]
pub struct Invariants {
    attempts: BTreeMap<AttemptId, AttemptRecord>,
    crashed: BTreeSet<NodeId>,
    pub coverage: Coverage,
}

impl Invariants {
    pub fn crashed(&mut self, node: NodeId) {
        self.crashed.insert(node);
    }

    /// Checks that a step may exchange, and records its contribution.
    pub fn exchange_began(
        &mut self,
        exchange: &Exchange,
        step: &TrainerStep,
    ) -> Result<(), Violation> {
        let id = &step.id;
        require!(
            step.loaded,
            "step {id} began to exchange before it was triggered"
        );
        require!(
            exchange.weight == step.weight,
            "step {id} exchanges with a stale weight"
        );
        let record = self
            .attempts
            .entry(exchange.group.attempt.clone())
            .or_default();
        let participants = exchange.group.participants.iter();
        record.participants = participants
            .map(|participant| (participant.ticket.member.clone(), participant.name.clone()))
            .collect();
        record.has_cuts = exchange
            .group
            .participants
            .iter()
            .any(|participant| !participant.cut_from.is_empty());
        if !exchange.has_tensors(exchange.rank) {
            return Ok(());
        }
        let tensors = step.tensors.clone();
        let gather = step.gather.clone();
        let contribution = Contribution {
            weight: step.weight,
            tensors,
            gather,
        };
        let earlier = record
            .given
            .insert(exchange.name(exchange.rank).clone(), contribution);
        require!(earlier.is_none(), "step {id} entered one attempt twice");
        Ok(())
    }

    /// Notes that a member holds the whole result.
    pub fn holds(&mut self, exchange: &Exchange) {
        let record = self
            .attempts
            .entry(exchange.group.attempt.clone())
            .or_default();
        record.holders.insert(exchange.member().clone());
    }

    /// Checks that nobody commits before all hold the result, and that the survivors agree.
    pub fn attempt_ended(
        &mut self,
        attempt: &AttemptId,
        member: MemberId,
        commit_state: CommitState,
        lost: Vec<MemberName>,
    ) -> Result<(), Violation> {
        let record = self.attempts.entry(attempt.clone()).or_default();
        if commit_state == CommitState::Committed {
            let all_hold = record.holders.len() == record.participants.len();
            require!(
                all_hold,
                "{member} committed {attempt} before all held the result"
            );
            self.coverage.commits_after_loss += u64::from(!lost.is_empty());
        }
        self.coverage.late_aborts +=
            u64::from(commit_state == CommitState::Aborted && record.holders.contains(&member));
        record.endings.insert(member, commit_state);
        record.lost.extend(lost);

        // Survivors must agree unless more went wrong than one member's crash.
        let crashed = |name: &MemberName| {
            record
                .participants
                .iter()
                .any(|(id, participant)| participant == name && self.crashed.contains(&id.node))
        };
        if record.lost.len() <= 1 && record.lost.iter().all(crashed) {
            let survivors = record
                .endings
                .iter()
                .filter(|(id, _)| !self.crashed.contains(&id.node));
            let endings: BTreeSet<_> = survivors.map(|(_, commit_state)| *commit_state).collect();
            let split = endings.contains(&CommitState::Committed)
                && endings.contains(&CommitState::Aborted);
            require!(
                !split,
                "the survivors of {attempt} disagree: {:?}",
                record.endings
            );
        }
        Ok(())
    }

    /// Checks a finished step. `mean` is the member's second buffer.
    pub fn step_finished(
        &mut self,
        status: &StepStatus,
        step: &TrainerStep,
        mean: Option<&[u8]>,
        schema: &Schema,
    ) -> Result<(), Violation> {
        let id = &step.id;
        let cancelled = matches!(status.outcome, Some(Outcome::Cancelled { .. }));
        require!(
            status.stage == Stage::Finished,
            "step {id} ended in stage {:?}",
            status.stage
        );
        require!(
            cancelled || !step.cancelled,
            "step {id} outlived a cancel that came in time"
        );
        match &status.outcome {
            Some(Outcome::Done(round)) => {
                self.coverage.commits += 1;
                let mean = mean.ok_or_else(|| format!("step {id} is done without an exchange"))?;
                self.check_result(round, mean, schema)?;
            }
            Some(Outcome::Cancelled { .. }) => self.coverage.cancels += 1,
            Some(Outcome::TimedOut { .. }) => self.coverage.timeouts += 1,
            Some(Outcome::Failed { .. }) => self.coverage.failures += 1,
            _ => return Err(format!("step {id} ended without an outcome")),
        }
        Ok(())
    }

    /// Checks that a committed round is the weighted mean of its members, and the same on all.
    fn check_result(
        &mut self,
        round: &Round,
        mean: &[u8],
        Schema { layout, codec }: &Schema,
    ) -> Result<(), Violation> {
        let attempt = &round.attempt;
        let record = self.attempts.entry(attempt.clone()).or_default();
        let named = round.members.iter().eq(record.given.keys());
        require!(
            named,
            "{attempt} names {:?}, which are not those that gave",
            round.members
        );
        let gathered = round.gathered.iter().map(|bytes| &bytes[..]);
        let whole = gathered.eq(record.given.values().map(|given| &given.gather[..]));
        require!(whole, "{attempt} garbled the gathered data");
        let weight: f64 = record.given.values().map(|given| given.weight).sum();
        require!(
            round.weight == Some(weight),
            "{attempt} gives the weight {:?} for {weight}",
            round.weight
        );
        self.coverage.commits_across_cuts += u64::from(record.has_cuts);
        self.coverage.assisted_commits += u64::from(!round.auxiliaries.is_empty());
        if let Some(result) = &record.result {
            require!(mean == result, "{attempt} has two results");
            return Ok(());
        }
        let expected = plain_mean(&record.given, layout);
        // A codec rounds twice, each time by half a step of values up to 128.
        let near = |(got, exact): (f64, f64)| (got - exact).abs() <= 1.01;
        let right = match codec {
            DenseCodec::None => mean == expected,
            _ => values(layout, mean)
                .into_iter()
                .zip(values(layout, &expected))
                .all(near),
        };
        require!(
            right,
            "{attempt} committed something other than the weighted mean"
        );
        record.result = Some(mean.to_vec());
        Ok(())
    }
}

/// Checks that a step under way keeps its deadline, and can say what it waits for.
pub fn step_is_sound(
    now: Moment,
    status: &StepStatus,
    step: &TrainerStep,
) -> Result<(), Violation> {
    let id = &step.id;
    let explained = status
        .wait
        .as_ref()
        .is_some_and(|wait| !wait.text.is_empty());
    require!(
        explained && status.time_left.is_some(),
        "step {id} cannot explain its wait"
    );
    let deciding = |wait: &Wait| matches!(wait.kind, WaitKind::Reports | WaitKind::Fences);
    let for_nobody = status.wait.as_ref().is_some_and(deciding) && status.waiting_for.is_empty();
    require!(
        !for_nobody,
        "step {id} still waits, though all who could answer have"
    );
    require!(
        step.deadline.is_none_or(|at| now < at),
        "step {id} outlived its deadline"
    );
    require!(
        status.began_allreduce == step.began,
        "step {id} is wrong about having begun"
    );
    require!(
        status.triggered || !step.loaded,
        "step {id} forgot its trigger"
    );
    Ok(())
}

/// The reference mean, computed one element at a time. The sums are exact, so bits must match.
fn plain_mean(given: &BTreeMap<MemberName, Contribution>, layout: &Layout) -> Vec<u8> {
    let total: f64 = given.values().map(|member| member.weight).sum();
    let mut mean = Vec::new();
    for chunk in layout.chunks(0..layout.bytes(), layout.bytes().next_multiple_of(8)) {
        let mut sums = vec![0f64; chunk.range.len() / chunk.dtype.size()];
        for member in given.values().filter(|member| member.weight > 0.0) {
            let values = chunk.dtype.values(&member.tensors[chunk.range.clone()]);
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += member.weight * value;
            }
        }
        for sum in sums {
            match chunk.dtype {
                Dtype::F64 => mean.extend((sum / total).to_le_bytes()),
                _ => mean.extend(((sum / total) as f32).to_le_bytes()),
            }
        }
    }
    mean
}
