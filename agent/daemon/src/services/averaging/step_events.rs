//! Decides which steps and attempts go into the event log.

use std::sync::Arc;

use zwerm_core::averaging::{Fault, FaultKind, Outcome, StepStatus};
use zwerm_core::cluster::{Duration, Level, Moment, RunName};

use crate::node::clock;
use crate::node::events::EventLog;

/// Rounds can come hundreds a second. A run's uneventful ones are logged this often at most.
const ROUND_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct StepEvents {
    events: Arc<EventLog>,
    /// The runs that have had a round logged within that interval, and when.
    recently_logged: Vec<(RunName, Moment)>,
}

impl StepEvents {
    pub fn new(events: Arc<EventLog>) -> Self {
        Self {
            events,
            recently_logged: Vec::new(),
        }
    }

    pub fn attempt_failed(&self, run: &RunName, fault: &Fault) {
        if fault.kind != FaultKind::NotJoined {
            let text = format!("run {run}: an attempt was given up: {}", fault.text);
            self.events.log(Level::Warning, "attempt_failed", text);
        }
    }

    /// Logs how a step has ended. Rounds that went well at the first try are logged only now and
    /// then.
    pub fn step_finished(&mut self, step: &StepStatus) {
        let Some(outcome) = &step.outcome else { return };
        let level = match outcome {
            Outcome::Done(_) if step.retries == 0 && !self.is_due(&step.run) => return,
            Outcome::Done(_) | Outcome::Cancelled { .. } => Level::Info,
            _ => Level::Warning,
        };
        let kind = format!("step_{}", outcome.as_str());
        let took = step.elapsed;
        self.events.log(
            level,
            &kind,
            format!("run {}: {outcome} (step {}, {took})", step.run, step.id),
        );
    }

    /// Whether an uneventful round of that run should be logged now. If so, it notes that one has
    /// been.
    fn is_due(&mut self, run: &RunName) -> bool {
        let now = clock::now();
        self.recently_logged
            .retain(|(_, logged)| now - *logged < ROUND_LOG_INTERVAL);
        let due = self.recently_logged.iter().all(|(other, _)| other != run);
        if due {
            self.recently_logged.push((run.clone(), now));
        }
        due
    }
}
