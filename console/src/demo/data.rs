//! The demo's training data: every sum of two numbers below 100, which an agent converts to a
//! dataset and shuffles.

use std::path::Path;

use anyhow::{Context, Result};
use zwerm_proto::data::{DEFAULT_MEMORY, Rewrite, Task};

use crate::client::Session;
use crate::commands::data::plan_job;
use crate::commands::following;

const TEXT: &str = "sums.jsonl";
const SORTED: &str = "sums-sorted";
/// The dataset that the trainers read, under the data root.
pub const SHUFFLED: &str = "sums-shuffled";
/// So that this small dataset has several blocks.
const BLOCK_SIZE: u64 = 4_096;

/// Writes the dataset under the data root `data`. Returns a line of report for each job.
pub async fn prepare(session: &mut Session, data: &Path) -> Result<Vec<String>> {
    let pairs = (0..100).flat_map(|a| (0..100).map(move |b| (a, b)));
    let lines = pairs.map(|(a, b)| format!("{{\"text\": \"{a:02}+{b:02}={:03}\"}}\n", a + b));
    std::fs::write(data.join(TEXT), lines.collect::<String>()).context("cannot write the text")?;
    let rewrite = |source: &str, target: &str, seed| Rewrite {
        sources: vec![source.into()],
        target: target.into(),
        seed,
        memory: DEFAULT_MEMORY,
        block_size: Some(BLOCK_SIZE),
        ..Rewrite::default()
    };
    let tasks = [
        Task::Convert(rewrite(TEXT, SORTED, None)),
        Task::Shuffle(rewrite(SORTED, SHUFFLED, Some(0))),
    ];
    let mut reports = Vec::new();
    for task in tasks {
        let node = session
            .cluster_state
            .up()
            .next()
            .map(|node| node.name.clone());
        let (id, requests) = plan_job(&session.planner()?, task, node.as_slice())?;
        following::start(session, &id, &requests).await?;
        for share in following::follow(session, &id).await? {
            reports.push(format!("job {id}: {}", share.text));
        }
    }
    Ok(reports)
}
