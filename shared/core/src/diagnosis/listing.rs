//! Converts the status of sharing members to averaging's types, so that every list of runs, members
//! and steps includes them.
//!
//! Start at [`NodeInfo::with_sharing_listed`].

use super::NodeInfo;
use crate::averaging::{
    Fault, FaultKind, LastStep, Lineage, MemberRole, MemberStatus, Outcome, Round, Stage,
    StepStatus, Wait, WaitKind,
};
use crate::cluster::{AttemptId, Duration, MemberName, Position, RunName};
use crate::sharing::{self, Absence, Ending};

impl NodeInfo {
    /// Adds the sharing members to `self.averaging`. `averaging_age` becomes the lower of the two
    /// announcements' ages, and the members' times are shifted to match.
    pub fn with_sharing_listed(mut self) -> Self {
        if self.sharing.runs.is_empty() {
            return self;
        }
        let age = self.averaging_age.min(self.sharing_age);
        let older = |members: &mut [MemberStatus], by: Duration| {
            for member in members {
                member.round_ago = member.round_ago.map(|ago| ago + by);
                if let Some(last) = &mut member.last {
                    last.ended_ago = last.ended_ago + by;
                }
            }
        };
        let of_run = |run: &sharing::RunStatus| {
            (run.members.iter().map(|status| member(&run.run, status))).collect::<Vec<_>>()
        };
        let mut members: Vec<_> = self.sharing.runs.iter().flat_map(of_run).collect();
        older(&mut members, self.sharing_age - age);
        older(&mut self.averaging.members, self.averaging_age - age);
        let recent = members.iter().filter_map(|member| member.last.clone());
        self.averaging.recent.extend(recent);
        self.averaging.members.extend(members);
        self.averaging_age = age;
        self
    }
}

fn member(run: &RunName, status: &sharing::MemberStatus) -> MemberStatus {
    let step = |of| step(run, status, of);
    MemberStatus {
        missed_rounds: false,
        id: status.id.clone(),
        name: status.name.clone(),
        run: run.clone(),
        bytes: status.bytes,
        round: status.round,
        round_ago: status.round_ago,
        round_seconds: status.round_seconds,
        is_outcome_unknown: false,
        requested: status.requested,
        step: status.step.as_ref().map(step),
        last: status.last.as_ref().map(|last| LastStep {
            step: StepStatus {
                stage: Stage::Finished,
                outcome: Some(outcome(&status.name, last)),
                time_left: None,
                ..step(&last.step)
            },
            ended_ago: last.ended_ago,
        }),
        role: MemberRole::Full,
        codec: status.method.clone(),
        bandwidth: None,
        bandwidth_declared: false,
        share: None,
        frozen: status.absence == Some(Absence::Frozen),
        cuts: Default::default(),
        lineage: status.trains.then(|| Lineage {
            position: Position {
                round: status.round,
                ..Position::default()
            },
            ..Lineage::default()
        }),
        shares: Some(status.method.clone()),
        needs: None,
    }
}

fn step(run: &RunName, member: &sharing::MemberStatus, step: &sharing::StepStatus) -> StepStatus {
    use sharing::WaitKind::{Agreement, Assembly, Finish, Neighbours, Tensors, Trainer, Vertex};
    let (stage, kind) = match step.wait.as_ref().map_or(Tensors, |wait| wait.kind) {
        Assembly | Neighbours => (Stage::LookingForGroup, WaitKind::Members),
        Vertex => (Stage::LookingForGroup, WaitKind::Links),
        Agreement | Finish => (Stage::LookingForGroup, WaitKind::Reports),
        Trainer | Tensors => (Stage::RunningAllreduce, WaitKind::Parts),
    };
    let seconds = step.elapsed.as_secs_f64();
    StepStatus {
        id: step.id.clone(),
        run: run.clone(),
        node: member.name.node(),
        member: member.name.clone(),
        stage,
        waiting_for: step
            .wait
            .iter()
            .flat_map(|wait| &wait.who)
            .cloned()
            .collect(),
        wait: step.wait.as_ref().map(|wait| Wait {
            kind,
            text: wait.text.clone(),
            seconds: step.still_for,
        }),
        outcome: None,
        weight: 1.0,
        triggered: true,
        loaded: true,
        began_allreduce: step.bytes_moved > 0,
        allow_retries: true,
        retries: 0,
        last_fault: None,
        elapsed: step.elapsed,
        time_left: Some(step.time_left),
        has_deadline: step.has_deadline,
        scheduled_in: None,
        bytes_moved: step.bytes_moved,
        bytes_expected: member.bytes.saturating_mul(2 * member.edges.len() as u64),
        rate: (step.bytes_moved > 0 && seconds > 0.0)
            .then(|| (step.bytes_moved as f64 / seconds) as u64),
        warnings: Vec::new(),
    }
}

fn outcome(name: &MemberName, last: &sharing::LastStep) -> Outcome {
    let failed = |kind, text| Outcome::failed(Fault::of(kind, name, text));
    match last.ending.clone() {
        Ending::Done { round, with } => Outcome::Done(Round {
            position: None,
            number: round,
            attempt: AttemptId {
                node: last.step.id.node.clone(),
                serial: last.step.id.serial,
            },
            members: [name.clone()].into_iter().chain(with).collect(),
            gathered: Vec::new(),
            seconds: last.step.elapsed,
            weight: None,
            auxiliaries: Vec::new(),
            parents: Vec::new(),
        }),
        Ending::Cancelled { text } => Outcome::Cancelled { text },
        Ending::TimedOut { text } => Outcome::TimedOut { text },
        Ending::NotFinite { text, .. } => Outcome::Failed {
            fault: Fault::of(FaultKind::NotFinite, name, text),
            hint: None,
        },
        Ending::Mismatch { text } => failed(FaultKind::Mismatch, text),
    }
}
