//! Gathers what the agents remember of runs, including those that have no members any more.
//!
//! Start at `fetch`.

use std::collections::BTreeMap;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, NodeName, RunName, latest};
use zwerm_core::diagnosis::Copies;
use zwerm_core::training::{ChartPoint, NodeCurve, resample};
use zwerm_proto::Failure;
use zwerm_proto::console::{ReplyPart, Request};
use zwerm_proto::training::PastRun;

use crate::client::Session;
use crate::output;

/// The number of points in a run's loss history.
pub const HISTORY_POINTS: usize = 64;

pub type PastRuns = BTreeMap<RunName, RunHistory>;

/// One run, merged from all agents' records of it.
pub struct RunHistory {
    /// The furthest round that any agent knows of.
    pub round: u64,
    /// The run's members died without closing it.
    was_interrupted: bool,
    /// The points of the loss history, oldest first. These are not training samples.
    pub samples: Vec<ChartPoint>,
}

impl RunHistory {
    pub fn state(&self) -> &'static str {
        match self.was_interrupted {
            true => "interrupted",
            false => "ended",
        }
    }

    /// The last loss that was reported.
    pub fn loss(&self) -> Option<f64> {
        self.samples.iter().rev().find_map(|sample| sample.loss)
    }

    /// Merges the agents' records of one run. Only its newest history counts.
    fn merge(records: &[PastRun]) -> Self {
        let tip = latest(records.iter().map(|record| &record.tip))
            .cloned()
            .unwrap_or_default();
        // An earlier run of the same name has another history id.
        let curves: Vec<_> = records
            .iter()
            .flat_map(|record| &record.curves)
            .filter(|(history, _)| *history == tip.history)
            .map(|(_, curve)| NodeCurve {
                curve,
                age: Duration::ZERO,
                is_growing: false,
            })
            .collect();
        let was_closed = records
            .iter()
            .any(|record| record.ended && record.tip.is_same(&tip));
        // A run without a history id, such as a gossip run, does not record how it ended.
        let has_history_id = tip.history != 0;
        Self {
            round: tip.round,
            was_interrupted: has_history_id && !was_closed,
            samples: resample(&curves, HISTORY_POINTS),
        }
    }
}

/// Returns each run that has trained, from the records and checkpoints of all nodes that are up.
/// For a node that does not answer, it prints a warning.
pub async fn fetch(session: &Session) -> PastRuns {
    let mut records = Vec::new();
    let requests = session
        .cluster_state
        .up()
        .map(|node| fetch_from(session, &node.name));
    for answer in join_all(requests).await {
        match answer {
            Ok(runs) => records.extend(runs),
            Err(failure) => output::note(format!("warning: the list may lack some: {failure}")),
        }
    }
    for Copies { checkpoint, .. } in session.cluster_state.checkpoints() {
        if !checkpoint.set_aside {
            records.push(PastRun {
                run: checkpoint.run.clone(),
                tip: checkpoint.position.clone(),
                ended: checkpoint.ended,
                curves: Vec::new(),
            });
        }
    }
    let mut by_run: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for record in records {
        by_run.entry(record.run.clone()).or_default().push(record);
    }
    let has_trained = |record: &PastRun| record.tip.round > 0 || !record.curves.is_empty();
    by_run
        .into_iter()
        .filter(|(_, records)| records.iter().any(has_trained))
        .map(|(run, records)| (run, RunHistory::merge(&records)))
        .collect()
}

async fn fetch_from(session: &Session, node: &NodeName) -> Result<Vec<PastRun>, Failure> {
    let request = Request::PastRuns { node: node.clone() };
    match session.stream_unsigned(node, request).await?.next().await? {
        Some(ReplyPart::PastRuns { runs }) => Ok(runs),
        _ => Ok(Vec::new()),
    }
}
