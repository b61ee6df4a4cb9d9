//! What is promised while one trouble lasts: the nodes that it spares go on, soon and together.

use zwerm_core::averaging::{Outcome, StepStatus};
use zwerm_core::cluster::Duration;

use crate::sim::violation::{promise, Violation};
use super::faults::Trouble;
use super::scenario::{COMPUTE, LASTING, Weather};
use super::surroundings::Surroundings;
use super::trainer::Stepping;

/// What a round's own messages and triggers may take.
const ROUND: Duration = Duration::from_millis(700);
/// By this time a node that keeps coming and going has been lost three times, and costs no more.
const DAMPED: Duration = Duration::from_secs(30);

impl Surroundings {
    /// Holds a step of that node, which has just ended, to this.
    pub fn lasted(
        &mut self,
        index: usize,
        status: &StepStatus,
        step: &Stepping,
    ) -> Result<(), Violation> {
        let Weather::Lasting(trouble, (one, other)) = self.scenario.weather else {
            return Ok(());
        };
        let (began, nodes) = (self.scenario.faults[0].0, self.scenario.trainers.len());
        let company = match trouble {
            Trouble::PairCut | Trouble::PairStall => nodes,
            Trouble::Split if index == one || index == other => 2,
            Trouble::Split => nodes - 2,
            _ if index == one => return Ok(()),
            _ => nodes - 1,
        };
        if step.started > began + LASTING {
            return Ok(());
        }
        let cost = match trouble {
            Trouble::Flapping if step.started > began + DAMPED => Duration::ZERO,
            _ => trouble.cost(),
        };
        let (id, took) = (&step.id, self.now - step.started);
        promise!(
            took <= cost + COMPUTE + ROUND,
            "step {id} took {took} in {trouble:?}"
        );
        match &status.outcome {
            // The members take a moment to learn who can still reach whom.
            _ if step.started < began + cost + COMPUTE => {}
            Some(Outcome::Done(round)) if round.members.len() >= company => {
                self.promises.tally.worked_through.insert(trouble);
            }
            outcome => return Err(format!("step {id} ended in {outcome:?} in {trouble:?}")),
        }
        Ok(())
    }
}
