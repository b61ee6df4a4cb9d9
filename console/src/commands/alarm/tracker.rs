//! Which changes are worth an alarm: each once, and none that passes in a moment.

use std::collections::{BTreeMap, BTreeSet};

use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{Finding, Severity};
use zwerm_proto::Failure;

/// A finding has cleared when it has been gone this long.
const SETTLED: Duration = Duration::from_secs(3);

pub enum Change {
    Opened(Finding),
    Cleared(Finding),
    Unreachable(Failure),
    Reachable,
}

impl Change {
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

struct Tracked {
    finding: Finding,
    since: Duration,
    seen: Duration,
    /// The gravest that it has fired as.
    fired: Option<Severity>,
}

pub struct Tracker {
    lasting: Duration,
    least: Severity,
    open: BTreeMap<String, Tracked>,
    /// Since when no agent has answered, and whether that has fired.
    lost: Option<(Duration, bool)>,
    has_seen: bool,
}

impl Tracker {
    pub fn new(lasting: Duration, least: Severity) -> Self {
        Self {
            lasting,
            least,
            open: BTreeMap::new(),
            lost: None,
            has_seen: false,
        }
    }

    pub fn has_seen(&self) -> bool {
        self.has_seen
    }

    /// Moving to another agent takes a moment, and is no alarm.
    pub fn lose(&mut self, now: Duration, failure: Failure) -> Option<Change> {
        let (since, has_fired) = self.lost.get_or_insert((now, false));
        let is_due = now - *since >= self.lasting.max(Duration::from_secs(1));
        (is_due && !std::mem::replace(has_fired, true)).then_some(Change::Unreachable(failure))
    }

    pub fn see(&mut self, now: Duration, findings: Vec<Finding>) -> Vec<Change> {
        let (mut changes, lost) = (Vec::new(), self.lost.take());
        self.has_seen = true;
        changes.extend(
            lost.filter(|(_, has_fired)| *has_fired)
                .map(|_| Change::Reachable),
        );
        // One that has been put down to a cause, or has grown milder, has not cleared.
        let all = findings.iter().flat_map(|f| f.effects.iter().chain([f]));
        let present: BTreeSet<_> = all.map(|finding| finding.id.clone()).collect();
        let mut current = BTreeSet::new();
        for finding in findings.into_iter().filter(|f| f.severity <= self.least) {
            current.insert(finding.id.clone());
            let earlier = self.open.remove(&finding.id);
            let (since, mut fired) = earlier.map_or((now, None), |old| (old.since, old.fired));
            if now - since >= self.lasting && fired.is_none_or(|told| finding.severity < told) {
                fired = Some(finding.severity);
                changes.push(Change::Opened(finding.clone()));
            }
            let tracked = Tracked {
                finding,
                since,
                seen: now,
                fired,
            };
            self.open.insert(tracked.finding.id.clone(), tracked);
        }
        self.open.retain(|id, tracked| {
            if tracked.fired.is_none() {
                return current.contains(id);
            } else if present.contains(id) || lost.is_some() {
                tracked.seen = now;
            }
            let has_cleared = now - tracked.seen >= SETTLED;
            changes.extend(has_cleared.then(|| Change::Cleared(tracked.finding.clone())));
            !has_cleared
        });
        changes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use zwerm_core::diagnosis::diagnose;

    use super::*;

    /// A character for each second: n0 is up, suspect (?) or down (!).
    fn alarms(lasting: u64, seconds: &str) -> Vec<(usize, &'static str)> {
        let mut tracker = Tracker::new(Duration::from_secs(lasting), Severity::Warning);
        let mut second = |(at, sign): (usize, char)| {
            let state = match sign {
                '!' => "down",
                '?' => "suspect",
                _ => "up",
            };
            let cluster_state =
                json!({ "cluster": "c", "via": "n1", "nodes": [{ "name": "n0", "state": state }] });
            let findings = diagnose(&serde_json::from_value(cluster_state).unwrap());
            let changes = tracker
                .see(Duration::from_secs(at as u64), findings)
                .into_iter();
            changes.map(move |change| (at, change.event()))
        };
        seconds.chars().enumerate().flat_map(&mut second).collect()
    }

    #[test]
    fn what_grows_graver_fires_again() {
        assert_eq!(alarms(0, ".?!?!"), [(1, "opened"), (2, "opened")]);
    }

    #[test]
    fn what_comes_and_goes_fires_once_and_what_passes_never() {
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
