//! The log of this node's averaging and sharing members: how long their rounds take, and how they
//! fail, leave or are evicted. It is announced, for the diagnosis and the heatmaps.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{
    Departure, Duration, Eviction, Incident, IncidentKind, Level, MemberLog, MemberName, Moment,
    RoundTiming, RunName, TaskName,
};
use zwerm_proto::peer::topic;

use super::trainers::{Member, Trainers};
use crate::cluster::{Cluster, Observer};
use crate::node::clock;

/// The least time between two announcements of timings, as a share of the summaries' interval.
const MIN_ANNOUNCEMENT_GAP: f64 = 0.4;

/// Why a member was detached.
#[derive(Clone, Copy, PartialEq)]
pub enum LeaveReason {
    TrainerGone,
    TrainerClosed,
    JobEnded,
    Drained,
    AgentStopped,
}

impl LeaveReason {
    /// The reason as the rest of a sentence that starts with the member's name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::TrainerGone => "left: its trainer is gone",
            Self::TrainerClosed => "was closed by its trainer",
            Self::JobEnded => "left: its job has ended",
            Self::Drained => "left: its node is drained",
            Self::AgentStopped => "left: its agent was stopped",
        }
    }
}

pub struct RoundLog {
    cluster: Arc<Cluster>,
    state: Mutex<State>,
    pub trainers: Trainers,
}

#[derive(Default)]
struct State {
    member_log: MemberLog,
    timings: HashMap<(RunName, MemberName), Timing>,
    /// Timings are not announced again before this, since there may be hundreds of rounds a second.
    next_announcement: Moment,
    /// Nothing is announced until a first member has attached.
    is_in_use: bool,
}

#[derive(Default)]
struct Timing {
    last_step_ended: Option<Moment>,
    /// When the current step had the trainer's tensors.
    tensors_ready: Option<Moment>,
    had_rounds: bool,
}

impl RoundLog {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            state: Mutex::default(),
            trainers: Trainers::default(),
        }
    }

    /// Starts timing a trainer's member. Other members, such as a job's, are not timed.
    pub fn attached(&self, (run, member): Member, pid: Option<i32>) {
        if let Some(pid) = pid {
            self.trainers.attached((run, member), pid);
        }
        self.change(|state| {
            state
                .timings
                .insert((run.clone(), member.clone()), Timing::default());
            state.member_log.arrive(run, member);
        });
    }

    /// The trainer has finished computing, and has handed over its tensors.
    pub fn tensors_ready(&self, (run, member): Member) {
        self.trainers.entered_round((run, member));
        if let Some(timing) = self
            .state
            .lock()
            .timings
            .get_mut(&(run.clone(), member.clone()))
        {
            timing.tensors_ready.get_or_insert(clock::now());
        }
    }

    /// Records how a step's time was divided among computing, waiting and transfer. `round` is the
    /// round's number and its transfer time, if the step had one. A member's first step is not
    /// recorded, since its compute time would include the trainer's start-up.
    pub fn step_ended(&self, (run, member): Member, round: Option<(u64, Duration)>) {
        self.trainers
            .left_round((run, member), round.map(|(round, _)| round));
        let now = clock::now();
        let state = &mut *self.state.lock();
        let Some(timing) = state.timings.get_mut(&(run.clone(), member.clone())) else {
            return;
        };
        timing.had_rounds |= round.is_some();
        let previous_end = timing.last_step_ended.replace(now);
        let ready = timing.tensors_ready.take();
        if let (Some(previous_end), Some(ready), Some((round, transfer))) =
            (previous_end, ready, round)
        {
            let compute = ready - previous_end;
            let wait = now - ready - transfer;
            tracing::debug!(
                "run {run}, round {round}: {member} computed {compute}, waited {wait} and transferred {transfer}"
            );
            state.member_log.record(
                run,
                member,
                RoundTiming {
                    round,
                    compute,
                    wait,
                    transfer,
                },
            );
        }
    }

    /// A step failed, or a contribution was left out, through that member's fault.
    pub fn failed(&self, (run, member): Member, kind: IncidentKind, text: &str) {
        let incident = Incident {
            run: run.clone(),
            member: member.clone(),
            kind,
            text: text.to_owned(),
            at: clock::uptime(),
        };
        self.change(|state| state.member_log.note(incident));
    }

    /// Records and logs that a member has left.
    pub fn detached(&self, (run, member): Member, reason: LeaveReason) {
        let has_vanished = reason == LeaveReason::TrainerGone;
        let leaving = self.trainers.detached((run, member), has_vanished);
        let raised = leaving
            .exception
            .as_ref()
            .map_or(String::new(), |text| format!(", after raising {text}"));
        self.change(|state| {
            if let Some(timing) = state.timings.remove(&(run.clone(), member.clone())) {
                state.member_log.depart(Departure {
                    run: run.clone(),
                    member: member.clone(),
                    vanished: has_vanished && !leaving.is_expected,
                    exception: leaving.exception,
                    task: leaving.task,
                    had_rounds: timing.had_rounds,
                    at: clock::uptime(),
                });
            }
        });
        let text = format!("run {run}: {member} {}{raised}", reason.as_str());
        self.cluster
            .events
            .log(Level::Info, "member_detached", text);
    }

    /// Records that the operator `by` has evicted the member. Returns the command's answer.
    pub fn evicted(&self, (run, member): Member, by: &str) -> String {
        self.change(|state| {
            state.member_log.end_eviction(run, member);
            state.member_log.evictions.push(Eviction {
                run: run.clone(),
                member: member.clone(),
                by: by.to_owned(),
            });
        });
        format!("run {run} no longer waits for {member}, unless it steps again")
    }

    pub fn is_evicted(&self, (run, member): Member) -> bool {
        self.state.lock().member_log.eviction(run, member).is_some()
    }

    /// The trainer has stepped, which ends an eviction. Returns whether there was one.
    pub fn end_eviction(&self, (run, member): Member) -> bool {
        let was_evicted = self.is_evicted((run, member));
        if was_evicted {
            self.change(|state| state.member_log.end_eviction(run, member));
            let text =
                format!("run {run}: {member} was evicted, and is back: its trainer has stepped");
            self.cluster.events.log(Level::Info, "member_back", text);
        }
        was_evicted
    }

    /// Stops reporting the member's departure. Returns whether one was being reported.
    pub fn accept_loss(&self, (run, member): Member) -> bool {
        self.change(|state| state.member_log.forget_departure(run, member))
    }

    /// An operator has stopped or removed the task, and so accepts the loss of its members.
    pub fn forget_task(&self, name: &TaskName) {
        for (run, member) in self.trainers.forget_task(name) {
            self.accept_loss((&run, &member));
        }
    }

    /// Makes a change that is announced without delay.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        state.next_announcement = Moment::START;
        state.is_in_use = true;
        self.cluster.announcements.announce_soon();
        change(state)
    }
}

impl Observer for RoundLog {
    fn announce(&self) {
        let announcements = &self.cluster.announcements;
        let interval = announcements.interval();
        let now = clock::now();
        let state = &mut *self.state.lock();
        if state.is_in_use && now >= state.next_announcement {
            state.next_announcement = now + interval * MIN_ANNOUNCEMENT_GAP;
            announcements.announce(topic::MEMBER_LOG, &state.member_log);
        }
    }
}
