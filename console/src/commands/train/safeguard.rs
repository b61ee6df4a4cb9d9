//! Has a run give a checkpoint before a command ends the last trainers that hold its state.

use anyhow::Result;
use zwerm_core::averaging::Lineage;
use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{FindingKind, Run, RunMember, diagnose};

use super::save::{take_checkpoint, up_to_date_member};
use crate::client::Session;
use crate::options::GlobalOptions;
use crate::output;

/// A checkpoint is given this long, plus two of the run's steps and the time to write it.
const BASE_LIMIT: Duration = Duration::from_secs(30);
/// The bytes of parameters that a slow disk saves in a second, with their optimizer's state.
const SLOWEST_SAVING_RATE: f64 = 10e6;

/// Takes a checkpoint of each run whose state only members that `is_ending` hold. If one gives
/// none, this asks whether its latest rounds may be lost.
pub async fn checkpoint_before_ending(
    global: &GlobalOptions,
    session: &Session,
    is_ending: impl Fn(&RunMember) -> bool,
) -> Result<()> {
    let cluster_state = &session.cluster_state;
    for run in cluster_state.runs() {
        let name = run.name;
        let holds_state = |member: &&RunMember| {
            let lineage = member.status.lineage.as_ref();
            let is_kept = |it: &Lineage| it.quorum.is_some() || run.shares();
            lineage.is_some_and(|it| is_kept(it) && !it.follows) && member.status.round > 0
        };
        let holders: Vec<_> = run.trainers().filter(holds_state).collect();
        let survives = |member: &&RunMember| !is_ending(member) && !member.status.frozen;
        if !holders.iter().any(|member| is_ending(member)) || holders.iter().any(survives) {
            continue;
        }
        let cause = match take(session, &run).await {
            Ok(round) => {
                output::note(format!("run {name} has a checkpoint of round {round}"));
                continue;
            }
            Err(error) => error,
        };
        let checkpoints = cluster_state
            .checkpoints()
            .into_iter()
            .map(|copies| copies.checkpoint);
        let kept =
            checkpoints.filter(|checkpoint| checkpoint.run == *name && !checkpoint.set_aside);
        let first_lost = kept
            .map(|checkpoint| checkpoint.position.round)
            .max()
            .unwrap_or(0)
            + 1;
        if first_lost <= run.round() {
            let rounds = format!("rounds {first_lost} to {}", run.round());
            global.confirm(&format!(
                "lose {rounds} of run {name}, which gives no checkpoint ({cause})"
            ))?;
            output::note(format!("warning: run {name} has no checkpoint of {rounds}"));
        }
    }
    Ok(())
}

/// Returns the checkpoint's round.
async fn take(session: &Session, run: &Run<'_>) -> Result<u64> {
    // A trainer gives a checkpoint between steps, and so not while it waits in a round.
    let findings = diagnose(&session.cluster_state);
    let mut all = findings
        .iter()
        .flat_map(|finding| finding.effects.iter().chain([finding]));
    let is_waiting =
        all.any(|it| it.kind == FindingKind::LongWait && it.run.as_ref() == Some(run.name));
    let is_paused = |member: &RunMember| {
        member
            .trainer()
            .is_some_and(|trainer| trainer.pause.is_some())
    };
    let is_held_up = is_waiting && run.trainers().any(is_paused);
    anyhow::ensure!(
        !is_held_up,
        "it waits for a trainer; after `zwerm evict` it would give one"
    );
    anyhow::ensure!(!run.shares(), "agents keep none in gossip mode");
    let node = up_to_date_member(&session.cluster_state, run.name)?;
    let node = node.ok_or_else(|| anyhow::anyhow!("its trainers are frozen"))?;
    let steps = run
        .trainers()
        .filter_map(|member| member.trainer()?.usual_step);
    let bytes = run
        .trainers()
        .map(|member| member.status.bytes)
        .max()
        .unwrap_or(0);
    let limit = BASE_LIMIT
        + steps.max().unwrap_or_default() * 2.0
        + (bytes as f64 / SLOWEST_SAVING_RATE).into();
    Ok(take_checkpoint(session, run.name, &node, limit.into())
        .await?
        .position
        .round)
}
