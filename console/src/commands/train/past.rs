//! What the agents remember of runs, which may have no members any more, and forgetting it.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::join_all;
use zwerm_core::cluster::{Duration, NodeState, RunName, latest, list};
use zwerm_core::diagnosis::NodeInfo;
use zwerm_core::training::{Sample, resample};
use zwerm_proto::console::Said;
use zwerm_proto::training::PastRun;
use zwerm_proto::{Failure, FailureKind};

use super::list::HISTORY;
use crate::cli::Global;
use crate::commands::session::{Session, print_dry_run};
use crate::orders::Operation;
use crate::output;
use crate::stream::{Question, Stream};

pub type PastRuns = BTreeMap<RunName, Past>;

pub struct Past {
    pub round: u64,
    /// Its members closed, as opposed to dying. It is not known of a run that has no identity.
    ended: Option<bool>,
    pub history: Vec<Sample>,
}

impl Past {
    pub fn state(&self) -> &'static str {
        match self.ended {
            Some(false) => "interrupted",
            Some(true) | None => "ended",
        }
    }

    pub fn loss(&self) -> Option<f64> {
        self.history.iter().rev().find_map(|sample| sample.loss)
    }

    fn of(accounts: &[PastRun]) -> Self {
        let tip = latest(accounts.iter().map(|own| &own.tip))
            .cloned()
            .unwrap_or_default();
        let curves = accounts.iter().flat_map(|own| &own.curves);
        let curves = curves.filter(|(history, _)| *history == tip.history);
        let curves: Vec<_> = curves
            .map(|(_, curve)| (curve, Duration::ZERO, false))
            .collect();
        let has_ended = |own: &PastRun| own.ended && own.tip.is_same(&tip);
        Self {
            round: tip.round,
            ended: (tip.history != 0).then(|| accounts.iter().any(has_ended)),
            history: resample(&curves, HISTORY),
        }
    }
}

/// From every node that is up. One that does not answer is named in a note.
pub async fn gather(session: &Session) -> PastRuns {
    let cluster_state = &session.cluster_state;
    let ask = async |node: &NodeInfo| -> Result<_, Failure> {
        let question = Question::past_runs(cluster_state, &node.name);
        match Stream::open(&session.link.access, question)
            .await?
            .next()
            .await?
        {
            Some(Said::PastRuns { runs }) => Ok(runs),
            _ => Ok(Vec::new()),
        }
    };
    let mut accounts = Vec::new();
    for answer in join_all(cluster_state.up().map(ask)).await {
        match answer {
            Ok(runs) => accounts.extend(runs),
            Err(failure) => output::note(format!("warning: the list may lack some: {failure}")),
        }
    }
    accounts.extend(
        cluster_state
            .checkpoints()
            .iter()
            .filter(|own| !own.checkpoint.set_aside)
            .map(|own| PastRun {
                run: own.checkpoint.run.clone(),
                tip: own.checkpoint.position.clone(),
                ended: own.checkpoint.ended,
                curves: Vec::new(),
            }),
    );
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    for account in accounts {
        by_run.entry(account.run.clone()).or_default().push(account);
    }
    by_run.retain(|_, all| {
        all.iter()
            .any(|own| own.tip.round > 0 || !own.curves.is_empty())
    });
    by_run
        .into_iter()
        .map(|(run, accounts)| (run, Past::of(&accounts)))
        .collect()
}

pub async fn forget(
    global: &Global,
    mut session: Session,
    run: RunName,
    only_set_aside: bool,
    dry_run: bool,
) -> Result<()> {
    let is_kept = session
        .cluster_state
        .checkpoints()
        .iter()
        .any(|own| own.checkpoint.run == run);
    if !is_kept && !gather(&session).await.contains_key(&run) {
        let failure = FailureKind::Failed.because(format!("no agent remembers a run \"{run}\""));
        return Err(failure
            .hint("`zwerm train list --all` shows the runs")
            .into());
    }
    let orders = session.plan(&Operation::ForgetRun {
        run,
        only_set_aside,
    })?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    if let Some(order) = orders.first() {
        output::confirm(global.yes, &order.action.to_string())?;
    }
    let down = session
        .cluster_state
        .nodes
        .iter()
        .filter(|node| node.state != NodeState::Up);
    let down: Vec<_> = down.map(|node| node.name.clone()).collect();
    session.perform(global, &orders).await?;
    if !down.is_empty() {
        output::note(format!(
            "warning: what is kept on {} stays: give this again when all are up",
            list(down)
        ));
    }
    Ok(())
}
