//! The demo's training text, which an agent converts and shuffles.

use std::path::Path;

use anyhow::{Context, Result};
use zwerm_proto::data::{DEFAULT_MEMORY, Rewrite, Task};

use crate::commands::job;
use crate::commands::session::Session;
use crate::orders::Operation;

const TEXT: &str = "sums.jsonl";
const SORTED: &str = "sums-sorted";
pub const SHUFFLED: &str = "sums-shuffled";
/// So that this small dataset has several blocks.
const BLOCK_SIZE: u64 = 4_096;

/// Returns what each job has done.
pub async fn prepare(session: &mut Session, data: &Path) -> Result<Vec<String>> {
    let sums = (0..100).flat_map(|a| (0..100).map(move |b| (a, b)));
    let lines = sums.map(|(a, b)| format!("{{\"text\": \"{a:02}+{b:02}={:03}\"}}\n", a + b));
    std::fs::write(data.join(TEXT), lines.collect::<String>()).context("cannot write the text")?;
    let rewrite = |source: &str, target: &str, seed| Rewrite {
        sources: vec![source.into()],
        target: target.into(),
        seed,
        memory: DEFAULT_MEMORY,
        block_size: Some(BLOCK_SIZE),
        ..Rewrite::default()
    };
    let (convert, shuffle) = (
        rewrite(TEXT, SORTED, None),
        rewrite(SORTED, SHUFFLED, Some(0)),
    );
    let mut done = Vec::new();
    for task in [Task::Convert(convert), Task::Shuffle(shuffle)] {
        let first = session
            .cluster_state
            .up()
            .take(1)
            .map(|node| node.name.clone());
        let (id, operation) = Operation::data(task, first.collect(), rand::random());
        let orders = session.plan(&operation)?;
        job::start(session, &id, &orders).await?;
        let shares = job::follow(session, &id).await?;
        done.extend(
            shares
                .into_iter()
                .map(|share| format!("job {id}: {}", share.text)),
        );
    }
    Ok(done)
}
