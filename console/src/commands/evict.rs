//! `zwerm evict`.

use anyhow::Result;
use zwerm_core::averaging::{StepStatus, WaitKind};
use zwerm_core::cluster::{MemberName, RunName, list};
use zwerm_core::diagnosis::ClusterState;

use super::session::{Session, print_dry_run};
use crate::cli::{Evict, Global};
use crate::orders::Operation;
use crate::output;

pub async fn run(
    global: &Global,
    Evict {
        run,
        members,
        dry_run,
    }: Evict,
) -> Result<()> {
    let mut session = Session::open(global).await?;
    let orders = session.plan(&Operation::Evict(run.clone(), members.clone()))?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    if let Some(harm) = harm(&session.cluster_state, &run, &members) {
        output::confirm(global.yes, &format!("evict {}, {harm}", list(&members)))?;
    }
    Ok(session.perform(global, &orders).await?)
}

fn harm(cluster_state: &ClusterState, run: &RunName, members: &[MemberName]) -> Option<String> {
    let runs = cluster_state.runs();
    let run = runs.iter().find(|known| known.name == run)?;
    let is_needed = |step: &StepStatus| {
        step.wait
            .as_ref()
            .is_some_and(|wait| wait.kind == WaitKind::Quorum)
            && step.waiting_for.iter().any(|name| members.contains(name))
    };
    if run.steps().any(is_needed) {
        return Some(
            "though any rounds that they have had meanwhile will then be set aside".to_owned(),
        );
    }
    let mut attached = run
        .live()
        .filter(|member| members.contains(&member.status.name))
        .peekable();
    attached.peek()?;
    if let Some(step) = attached
        .filter_map(|member| member.step())
        .find(|step| step.loaded)
    {
        return Some(format!(
            "and cancel the step that {} has under way",
            step.member
        ));
    }
    let goes_on = run.goes_on_without(&members.iter().collect::<Vec<_>>());
    (!goes_on).then(|| format!("though run {} is then too small to go on", run.name))
}
