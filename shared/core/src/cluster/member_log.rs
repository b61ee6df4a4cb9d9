//! An agent's log of its members: how long their rounds took, how they left, and the faults that
//! they caused.
//!
//! Start at [`MemberLog`]. Every `at` is the agent's uptime and not an age, so that the
//! announcement changes only when something happens.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Duration, MemberName, RunName, TaskName, push_bounded};

/// The most rounds whose timings are kept for a member. Here and below, the oldest go first.
const MAX_TIMINGS: usize = 32;
/// The most members whose rounds are timed.
const MAX_TIMED: usize = 64;
const MAX_DEPARTURES: usize = 16;
const MAX_INCIDENTS: usize = 8;

/// Where one member's time went in one round. There are many, so each is serialized as four
/// numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u64, f32, f32, f32)", into = "(u64, f32, f32, f32)")]
pub struct RoundTiming {
    pub round: u64,
    /// The time from the end of the member's last step until it handed over its tensors.
    pub compute: Duration,
    /// The time from the handover until the last of its peers had handed over too.
    pub wait: Duration,
    /// The time that the exchange took.
    pub transfer: Duration,
}

impl RoundTiming {
    /// The length of the whole round.
    pub fn whole(&self) -> Duration {
        self.compute + self.wait + self.transfer
    }
}

impl From<(u64, f32, f32, f32)> for RoundTiming {
    fn from((round, compute, wait, transfer): (u64, f32, f32, f32)) -> Self {
        let [compute, wait, transfer] = [compute, wait, transfer].map(|s| f64::from(s).into());
        Self {
            round,
            compute,
            wait,
            transfer,
        }
    }
}

impl From<RoundTiming> for (u64, f32, f32, f32) {
    fn from(timing: RoundTiming) -> Self {
        let seconds = |span: Duration| span.as_secs_f64() as f32;
        let [compute, wait, transfer] = [timing.compute, timing.wait, timing.transfer].map(seconds);
        (timing.round, compute, wait, transfer)
    }
}

/// The timings of one member's latest rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberTimings {
    pub run: RunName,
    pub member: MemberName,
    /// The rounds, oldest first.
    #[serde(rename = "laps")]
    pub timings: VecDeque<RoundTiming>,
}

/// A member that has left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub run: RunName,
    pub member: MemberName,
    /// The trainer exited without closing the member.
    pub vanished: bool,
    /// The member had committed at least one round.
    #[serde(default)]
    pub had_rounds: bool,
    /// The exception that ended the trainer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception: Option<String>,
    /// The task that had started the trainer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskName>,
    pub at: Duration,
}

/// An operator has had a run stop waiting for a member, which has not stepped since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eviction {
    pub run: RunName,
    pub member: MemberName,
    /// The operator who evicted the member.
    pub by: String,
}

/// The classes of incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentKind {
    NotFinite,
    Mismatch,
    Drifted,
    /// The member's contribution to a round was left out.
    LeftOut,
    Other,
}

/// A step that failed by a fault of its own member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub run: RunName,
    pub member: MemberName,
    pub kind: IncidentKind,
    pub text: String,
    pub at: Duration,
}

/// The log of one agent, as it is announced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberLog {
    /// The timings of the attached members.
    pub timed: Vec<MemberTimings>,
    pub departures: VecDeque<Departure>,
    #[serde(rename = "mishaps")]
    pub incidents: VecDeque<Incident>,
    /// The evictions of attached members.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evictions: Vec<Eviction>,
}

impl MemberLog {
    pub fn timings(&self, run: &RunName, member: &MemberName) -> Option<&VecDeque<RoundTiming>> {
        let is_its = |timed: &&MemberTimings| (&timed.run, &timed.member) == (run, member);
        self.timed.iter().find(is_its).map(|timed| &timed.timings)
    }

    pub fn eviction(&self, run: &RunName, member: &MemberName) -> Option<&Eviction> {
        (self.evictions.iter()).find(|own| (&own.run, &own.member) == (run, member))
    }

    /// Ends a member's eviction, and returns whether it had one.
    pub fn end_eviction(&mut self, run: &RunName, member: &MemberName) -> bool {
        let is_its = |own: &mut Eviction| (&own.run, &own.member) == (run, member);
        self.evictions.extract_if(.., is_its).count() > 0
    }

    /// Forgets a member's departure, and returns whether it had one.
    pub fn forget_departure(&mut self, run: &RunName, member: &MemberName) -> bool {
        let before = self.departures.len();
        (self.departures).retain(|left| (&left.run, &left.member) != (run, member));
        self.departures.len() < before
    }

    /// Notes that a member has attached.
    pub fn arrive(&mut self, run: &RunName, member: &MemberName) {
        self.forget_departure(run, member);
        if self.timed.len() < MAX_TIMED && self.timings(run, member).is_none() {
            self.timed.push(MemberTimings {
                run: run.clone(),
                member: member.clone(),
                timings: VecDeque::new(),
            });
        }
    }

    /// Adds a round's timing, and drops any of the same or a later round.
    pub fn record(&mut self, run: &RunName, member: &MemberName, timing: RoundTiming) {
        let is_its = |timed: &&mut MemberTimings| (&timed.run, &timed.member) == (run, member);
        if let Some(timed) = self.timed.iter_mut().find(is_its) {
            timed.timings.retain(|earlier| earlier.round < timing.round);
            push_bounded(&mut timed.timings, timing, MAX_TIMINGS);
        }
    }

    /// Notes that a member has left. An evicted member does not count as vanished. When the list is
    /// full, orderly departures are forgotten first.
    pub fn depart(&mut self, mut left: Departure) {
        left.vanished &= !self.end_eviction(&left.run, &left.member);
        if self.departures.len() >= MAX_DEPARTURES
            && let Some(orderly) = self.departures.iter().position(|old| !old.vanished)
        {
            self.departures.remove(orderly);
        }
        (self.timed).retain(|timed| (&timed.run, &timed.member) != (&left.run, &left.member));
        push_bounded(&mut self.departures, left, MAX_DEPARTURES);
    }

    /// Records an incident, in place of the member's previous incident.
    pub fn note(&mut self, new: Incident) {
        (self.incidents).retain(|old| (&old.run, &old.member) != (&new.run, &new.member));
        push_bounded(&mut self.incidents, new, MAX_INCIDENTS);
    }
}
