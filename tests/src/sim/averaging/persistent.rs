//! The liveness invariant under one persistent fault: the nodes that the fault spares continue,
//! soon and together.

use zwerm_core::averaging::{Outcome, StepStatus};
use zwerm_core::cluster::Duration;

use super::environment::Environment;
use super::faults::FaultPattern;
use super::scenario::{COMPUTE, Conditions, PERSISTENT_FAULT};
use super::trainer::TrainerStep;
use crate::sim::violation::{Violation, require};

/// The time that a round's own messages and triggers may take.
const ROUND: Duration = Duration::from_millis(700);
/// The time from the start of the fault by which a flapping node has been lost three times and is
/// banned, so that it causes no more delay.
const DAMPED: Duration = Duration::from_secs(30);

impl Environment {
    /// Checks the duration and the group of a step that has just ended on node `index`.
    pub fn check_availability(
        &mut self,
        index: usize,
        status: &StepStatus,
        step: &TrainerStep,
    ) -> Result<(), Violation> {
        let Conditions::Persistent(pattern, (one, other)) = self.scenario.conditions else {
            return Ok(());
        };
        let began = self.scenario.faults[0].0;
        let nodes = self.scenario.trainers.len();
        // The fewest members that this node's round must have.
        let company = match pattern {
            FaultPattern::PairCut | FaultPattern::PairStall => nodes,
            FaultPattern::Split if index == one || index == other => 2,
            FaultPattern::Split => nodes - 2,
            _ if index == one => return Ok(()),
            _ => nodes - 1,
        };
        if step.started > began + PERSISTENT_FAULT {
            return Ok(());
        }
        let cost = match pattern {
            FaultPattern::Flapping if step.started > began + DAMPED => Duration::ZERO,
            _ => pattern.cost(),
        };
        let id = &step.id;
        let took = self.now - step.started;
        require!(
            took <= cost + COMPUTE + ROUND,
            "step {id} took {took} in {pattern:?}"
        );
        match &status.outcome {
            // The members take a moment to learn who can still reach whom.
            _ if step.started < began + cost + COMPUTE => {}
            Some(Outcome::Done(round)) if round.members.len() >= company => {
                self.invariants.coverage.worked_through.insert(pattern);
            }
            outcome => return Err(format!("step {id} ended in {outcome:?} in {pattern:?}")),
        }
        Ok(())
    }
}
