//! What an agent remembers of the members that it has had: how their rounds went, how they left,
//! and the faults that were theirs. Every `at` is the agent's uptime, so that nothing here changes
//! while nothing happens.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Duration, MemberName, RunName, push_within};

/// The oldest go first beyond these.
const MAX_TIMINGS: usize = 32;
const MAX_TIMED: usize = 64;
const MAX_DEPARTURES: usize = 16;
const MAX_INCIDENTS: usize = 8;

/// One member's round. It is written as four numbers, since there are many.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u64, f32, f32, f32)", into = "(u64, f32, f32, f32)")]
pub struct RoundTiming {
    pub round: u64,
    /// From the end of its last step until it handed over its tensors.
    pub compute: Duration,
    /// From then until the last of its partners had.
    pub wait: Duration,
    pub transfer: Duration,
}

impl RoundTiming {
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberTimings {
    pub run: RunName,
    pub member: MemberName,
    /// Oldest first.
    #[serde(rename = "laps")]
    pub timings: VecDeque<RoundTiming>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub run: RunName,
    pub member: MemberName,
    /// Its trainer went without closing it.
    pub vanished: bool,
    #[serde(default)]
    pub had_rounds: bool,
    pub at: Duration,
}

/// An operator has had a run stop waiting for a member, which has not stepped since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eviction {
    pub run: RunName,
    pub member: MemberName,
    pub by: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentKind {
    NotFinite,
    Mismatch,
    Drifted,
    /// Its contribution to a round was left out.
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberLog {
    /// Of the members that are attached.
    pub timed: Vec<MemberTimings>,
    pub departures: VecDeque<Departure>,
    #[serde(rename = "mishaps")]
    pub incidents: VecDeque<Incident>,
    /// Of members that are attached.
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

    /// Says whether it had been evicted.
    pub fn end_eviction(&mut self, run: &RunName, member: &MemberName) -> bool {
        let is_its = |own: &mut Eviction| (&own.run, &own.member) == (run, member);
        self.evictions.extract_if(.., is_its).count() > 0
    }

    /// Says whether it had left.
    pub fn forget_departure(&mut self, run: &RunName, member: &MemberName) -> bool {
        let before = self.departures.len();
        (self.departures).retain(|left| (&left.run, &left.member) != (run, member));
        self.departures.len() < before
    }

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

    pub fn record(&mut self, run: &RunName, member: &MemberName, timing: RoundTiming) {
        let is_its = |timed: &&mut MemberTimings| (&timed.run, &timed.member) == (run, member);
        if let Some(timed) = self.timed.iter_mut().find(is_its) {
            timed.timings.retain(|earlier| earlier.round < timing.round);
            push_within(&mut timed.timings, timing, MAX_TIMINGS);
        }
    }

    /// The end of a trainer that was evicted is no news. Orderly departures are forgotten first.
    pub fn depart(&mut self, mut left: Departure) {
        left.vanished &= !self.end_eviction(&left.run, &left.member);
        if self.departures.len() >= MAX_DEPARTURES
            && let Some(orderly) = self.departures.iter().position(|old| !old.vanished)
        {
            self.departures.remove(orderly);
        }
        (self.timed).retain(|timed| (&timed.run, &timed.member) != (&left.run, &left.member));
        push_within(&mut self.departures, left, MAX_DEPARTURES);
    }

    pub fn note(&mut self, new: Incident) {
        (self.incidents).retain(|old| (&old.run, &old.member) != (&new.run, &new.member));
        push_within(&mut self.incidents, new, MAX_INCIDENTS);
    }
}
