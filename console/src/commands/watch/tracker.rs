//! Decides which changes raise an alarm: each one once, and none that is over in a moment.
//!
//! Start at `Tracker::on_findings`. All times are counted from the start of the watch.

use std::collections::{BTreeMap, BTreeSet};

use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{Finding, Severity};
use zwerm_proto::Failure;

/// A finding counts as cleared when it has been gone this long.
const CLEAR_AFTER: Duration = Duration::from_secs(3);
/// Moving to another agent takes a moment, so a shorter outage is never an alarm.
const MIN_OUTAGE: Duration = Duration::from_secs(1);

/// A change that is worth telling someone.
pub enum Alarm {
    Opened(Finding),
    Cleared(Finding),
    Unreachable(Failure),
    Reachable,
}

impl Alarm {
    pub fn event(&self) -> &'static str {
        match self {
            Self::Opened(_) => "opened",
            Self::Cleared(_) => "cleared",
            Self::Unreachable(_) => "unreachable",
            Self::Reachable => "reachable",
        }
    }

    pub fn finding(&self) -> Option<&Finding> {
        match self {
            Self::Opened(finding) | Self::Cleared(finding) => Some(finding),
            _ => None,
        }
    }

    pub fn text(&self, cluster: &str) -> String {
        match self {
            Self::Opened(new) => format!("{cluster}: {}: {}", new.severity.as_str(), new.text),
            Self::Cleared(old) => format!("{cluster}: cleared (it was: {})", old.text),
            Self::Unreachable(failure) => format!("{cluster}: unreachable: {failure}"),
            Self::Reachable => format!("{cluster}: an agent answers again"),
        }
    }
}

struct TrackedFinding {
    finding: Finding,
    first_seen: Duration,
    last_seen: Duration,
    /// The gravest severity with which it has raised an alarm.
    raised_as: Option<Severity>,
}

/// A period in which no agent answers.
struct Outage {
    since: Duration,
    has_raised: bool,
}

/// Remembers the open findings and any outage, and which of them have raised an alarm.
pub struct Tracker {
    /// How long something must last before it raises an alarm.
    min_duration: Duration,
    min_severity: Severity,
    /// By the finding's id.
    open: BTreeMap<String, TrackedFinding>,
    outage: Option<Outage>,
}

impl Tracker {
    pub fn new(min_duration: Duration, min_severity: Severity) -> Self {
        Self {
            min_duration,
            min_severity,
            open: BTreeMap::new(),
            outage: None,
        }
    }

    /// Records that no agent could be reached. Returns an alarm once, when that has lasted long
    /// enough.
    pub fn on_lost(&mut self, now: Duration, failure: Failure) -> Option<Alarm> {
        let outage = self.outage.get_or_insert(Outage {
            since: now,
            has_raised: false,
        });
        if outage.has_raised || now - outage.since < self.min_duration.max(MIN_OUTAGE) {
            return None;
        }
        outage.has_raised = true;
        Some(Alarm::Unreachable(failure))
    }

    /// Takes the findings of a new cluster state, and returns the alarms that are due.
    pub fn on_findings(&mut self, now: Duration, findings: Vec<Finding>) -> Vec<Alarm> {
        let mut alarms = Vec::new();
        let outage = self.outage.take();
        if outage.as_ref().is_some_and(|outage| outage.has_raised) {
            alarms.push(Alarm::Reachable);
        }
        // A finding has not cleared if it is now listed as an effect of another finding, or has
        // only become less severe.
        let present: BTreeSet<_> = findings
            .iter()
            .flat_map(|finding| finding.effects.iter().chain([finding]))
            .map(|finding| finding.id.clone())
            .collect();
        let mut severe_enough = BTreeSet::new();
        for finding in findings {
            // The gravest severity sorts first.
            if finding.severity <= self.min_severity {
                severe_enough.insert(finding.id.clone());
                alarms.extend(self.track(now, finding));
            }
        }
        self.open.retain(|id, tracked| {
            if tracked.raised_as.is_none() {
                return severe_enough.contains(id);
            }
            // Nothing was seen during an outage, so that time does not count towards clearing.
            if present.contains(id) || outage.is_some() {
                tracked.last_seen = now;
            }
            let has_cleared = now - tracked.last_seen >= CLEAR_AFTER;
            if has_cleared {
                alarms.push(Alarm::Cleared(tracked.finding.clone()));
            }
            !has_cleared
        });
        alarms
    }

    /// Raises an alarm when the finding has lasted long enough, and again if it grows graver.
    fn track(&mut self, now: Duration, finding: Finding) -> Option<Alarm> {
        let earlier = self.open.remove(&finding.id);
        let first_seen = earlier.as_ref().map_or(now, |old| old.first_seen);
        let mut raised_as = earlier.and_then(|old| old.raised_as);
        let mut alarm = None;
        if now - first_seen >= self.min_duration
            && raised_as.is_none_or(|raised| finding.severity < raised)
        {
            raised_as = Some(finding.severity);
            alarm = Some(Alarm::Opened(finding.clone()));
        }
        let tracked = TrackedFinding {
            finding,
            first_seen,
            last_seen: now,
            raised_as,
        };
        self.open.insert(tracked.finding.id.clone(), tracked);
        alarm
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use zwerm_core::diagnosis::diagnose;

    use super::*;

    /// A character for each second: n0 is up, suspect (?) or down (!).
    fn alarms(min_duration: u64, seconds: &str) -> Vec<(usize, &'static str)> {
        let mut tracker = Tracker::new(Duration::from_secs(min_duration), Severity::Warning);
        let mut second = |(at, sign): (usize, char)| {
            let state = match sign {
                '!' => "down",
                '?' => "suspect",
                _ => "up",
            };
            let cluster_state =
                json!({ "cluster": "c", "via": "n1", "nodes": [{ "name": "n0", "state": state }] });
            let findings = diagnose(&serde_json::from_value(cluster_state).unwrap());
            let alarms = tracker
                .on_findings(Duration::from_secs(at as u64), findings)
                .into_iter();
            alarms.map(move |alarm| (at, alarm.event()))
        };
        seconds.chars().enumerate().flat_map(&mut second).collect()
    }

    #[test]
    fn a_finding_that_grows_graver_raises_another_alarm() {
        assert_eq!(alarms(0, ".?!?!"), [(1, "opened"), (2, "opened")]);
    }

    #[test]
    fn a_flapping_finding_raises_one_alarm_and_a_brief_one_none() {
        assert_eq!(
            alarms(0, ".!.!!..!......"),
            [(1, "opened"), (10, "cleared")]
        );
        assert_eq!(
            alarms(2, ".!!.!!.!!!...."),
            [(9, "opened"), (12, "cleared")]
        );
    }
}
