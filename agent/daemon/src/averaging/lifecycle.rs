//! Members that come and go without a word from a trainer: the agent's own auxiliaries, those whose
//! trainer stops or dies, and all of them when the agent is stopped or drained.

use std::sync::Arc;

use zwerm_core::averaging::{CancelScope, MemberCard, MemberSpec, Outcome, Stage, StepOptions};
use zwerm_core::cluster::{Duration, Level, MemberName, RunName};
use zwerm_local::Process;
use zwerm_proto::{Failure, FailureKind};

use super::{AveragingService, Membership};
use crate::{clock, vigil};

/// How long an auxiliary rests after a step that failed.
const REST: Duration = Duration::from_millis(250);
/// How long a stopping agent lets an exchange go on, so that the round is not wasted.
const LAST_ROUND: Duration = Duration::from_secs(5);
/// For the trainers to take their last results, and the last messages to leave.
const LAST_WORDS: Duration = Duration::from_millis(50);

impl Membership {
    /// Returns when the node is drained and this member is in no exchange.
    pub(super) async fn dismissed(&mut self) {
        loop {
            self.service.cluster.until_drained(true).await;
            if !self.service.is_exchanging(&self.card) {
                return self.parting = vigil::DRAINED;
            }
            clock::sleep(LAST_WORDS).await;
        }
    }
}

impl AveragingService {
    /// Reduces for a run as an auxiliary member, whenever the node is not drained.
    pub(super) async fn assist(self: Arc<Self>, run: RunName) {
        let mut assisted = Ok(());
        while assisted.is_ok() {
            self.cluster.until_drained(false).await;
            assisted = self.assist_until_drained(&run).await;
        }
        if let (Err(failure), Ok(())) = (assisted, self.check_staying()) {
            let text = format!("run {run} cannot be assisted: {failure}");
            self.cluster.events.log(Level::Error, "assist_failed", text);
        }
    }

    async fn assist_until_drained(self: &Arc<Self>, run: &RunName) -> Result<(), Failure> {
        let mut spec = MemberSpec::auxiliary(run.clone());
        // A name that leaves the node's own to its trainer.
        spec.resume.name = Some(MemberName::nth(&self.cluster.node.name, 0));
        let mut membership = self.attach(spec, None).await?;
        let options = StepOptions {
            timeout: Some(Duration::from_secs(86_400)),
            ..StepOptions::default()
        };
        loop {
            let step = self.start_step(&membership.card.id, options.clone(), None)?;
            let ended = tokio::select! {
                biased;
                () = membership.dismissed() => return Ok(()),
                ended = self.wait(&step.id, Duration::MAX, |step| step.outcome.is_some()) => ended?,
            };
            if !matches!(ended.outcome, Some(Outcome::Done(_))) {
                clock::sleep(REST).await;
            }
        }
    }

    pub(super) async fn watch_trainer(self: Arc<Self>, card: MemberCard, process: Process) {
        // It may have taken a step between two looks, which clears the mark.
        let judge = |frozen: bool| {
            self.drive(|machine, now| {
                if machine.is_frozen(&card.id) == Some(!frozen) {
                    machine.trainer_frozen(now, &card.id, frozen);
                }
            })
        };
        vigil::keep(
            (&self.cluster, &self.timekeeper),
            (&card.run, &card.name),
            process,
            judge,
        )
        .await;
        self.detach(&card, vigil::TRAINER_GONE);
    }

    /// Has its run go on without that member until it steps again. Says whether it is here.
    pub fn evict(&self, run: &RunName, name: &MemberName, by: &str) -> bool {
        let evicted = self.command(|machine, now| {
            let mut cards = machine.cards().into_iter();
            let Some(card) = cards.find(|card| (&card.run, &card.name) == (run, name)) else {
                return Ok(false);
            };
            // A step that still lacks its tensors only stands aside, and goes on if they come.
            if let Some(step) = machine
                .member(now, &card.id)?
                .step
                .filter(|step| step.loaded)
            {
                machine.cancel(now, &step.id, CancelScope::Step, by)?;
            }
            machine.trainer_frozen(now, &card.id, true);
            Ok(true)
        });
        evicted.unwrap_or(false)
    }

    /// Detaches every member, each as soon as it is not in an exchange.
    pub async fn leave(self: &Arc<Self>) {
        self.inner.lock().leaving = true;
        let until = clock::now() + LAST_ROUND;
        loop {
            let changed = self.step_finished.notified();
            let cards = self.drive(|machine, _| machine.cards());
            if cards.is_empty() {
                self.records_saved().await;
                return clock::sleep(LAST_WORDS).await;
            }
            let free: Vec<_> = cards
                .iter()
                .filter(|card| clock::now() >= until || !self.is_exchanging(card))
                .collect();
            free.iter()
                .for_each(|card| self.detach(card, vigil::AGENT_STOPPED));
            if free.is_empty() {
                tokio::time::timeout(LAST_WORDS.into(), changed).await.ok();
            }
        }
    }

    fn is_exchanging(&self, card: &MemberCard) -> bool {
        let status = self.drive(|machine, now| machine.member(now, &card.id));
        let step = status.ok().and_then(|status| status.step);
        step.is_some_and(|step| step.stage == Stage::RunningAllreduce)
    }

    /// For trainers. Unlike them, a job that is under way outlasts a drain.
    pub fn check_welcome(&self) -> Result<(), Failure> {
        self.check_staying().and(self.cluster.check_undrained())
    }

    pub fn check_staying(&self) -> Result<(), Failure> {
        match self.inner.lock().leaving {
            true => Err(FailureKind::Unreachable.because("the agent is stopping")),
            false => Ok(()),
        }
    }
}
