//! The runs' graphs. Each is a record of the cluster, so every agent has them all on its disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{Duration, Moment, RecordKey, RecordVersion, RunName};
use zwerm_core::sharing::{StoredGraph, Topology};
use zwerm_proto::command::CommandResult;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::GraphEntry;
use zwerm_proto::{Failure, FailureKind};

use crate::cluster::Cluster;
use crate::node::clock;

const RECORD_PREFIX: &str = "graph/";
/// The most graphs in a cluster. They are limited because every console is sent all of them.
const MAX_GRAPHS: usize = 1_024;
const MAX_STORED_EDGES: usize = 262_144;
/// How long an agent goes on announcing that it has saved a graph.
const RECEIPT_LIFETIME: Duration = Duration::from_secs(60);

struct KnownGraph {
    version: RecordVersion,
    /// `None` if the graph has been cleared.
    graph: Option<StoredGraph>,
    /// When it reached this agent's disk, if it has.
    saved: Option<Moment>,
}

pub struct Graphs {
    cluster: Arc<Cluster>,
    known: Mutex<BTreeMap<RunName, KnownGraph>>,
}

fn run_of(key: &str) -> Option<RunName> {
    key.strip_prefix(RECORD_PREFIX)?.parse().ok()
}

fn edges(topology: &Topology) -> usize {
    match topology {
        Topology::Fixed { edges, .. } => edges.len(),
        _ => 0,
    }
}

impl Graphs {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            known: Mutex::default(),
        }
    }

    pub fn all(&self) -> Vec<StoredGraph> {
        let known = self.known.lock();
        known
            .values()
            .filter_map(|known| known.graph.clone())
            .collect()
    }

    /// Stores a run's graph or, with `None`, clears it. It blocks until that is on disk.
    pub fn set(&self, run: &RunName, topology: Option<Topology>, by: &str) -> CommandResult {
        if let Some(topology) = &topology {
            topology.check().map_err(Failure::usage)?;
            let mut others = self.all();
            others.retain(|stored| stored.run != *run);
            let stored: usize = others.iter().map(|stored| edges(&stored.topology)).sum();
            if others.len() >= MAX_GRAPHS || stored + edges(topology) > MAX_STORED_EDGES {
                let text = format!(
                    "a cluster stores {MAX_GRAPHS} graphs and {MAX_STORED_EDGES} edges at most"
                );
                return Err(FailureKind::Failed
                    .because(text)
                    .hint("`zwerm graph clear --run R` removes one"));
            }
        }
        let by = by.to_owned();
        let value = topology.map(|topology| Cbor.encode(&GraphEntry { topology, by }));
        self.cluster
            .records
            .write(format!("{RECORD_PREFIX}{run}"), value)?;
        Ok(format!("stored the graph of run {run}"))
    }

    /// Takes in the records that are new, and returns the graphs that have changed: each with its
    /// version, or `None` if it was cleared. An invalid record leaves its run as it was.
    pub fn refresh(&self) -> Vec<(RunName, Option<(u64, Topology)>)> {
        let known = &mut *self.known.lock();
        let news = self.cluster.roster.records_under(RECORD_PREFIX, |record| {
            let held = run_of(&record.key).and_then(|run| known.get(&run));
            held.is_none_or(|held| held.version != record.version)
        });
        let mut changes = Vec::new();
        for record in news {
            let Some(run) = run_of(&record.key) else {
                continue;
            };
            let graph = match record.value.map(|value| Cbor.decode::<GraphEntry>(&value)) {
                None => None,
                Some(Ok(GraphEntry { topology, by })) if topology.check().is_ok() => {
                    Some(StoredGraph {
                        run: run.clone(),
                        version: record.version.counter,
                        topology,
                        by,
                    })
                }
                Some(_) => continue,
            };
            let topology = graph.clone().map(|graph| (graph.version, graph.topology));
            changes.push((run.clone(), topology));

            known.insert(
                run,
                KnownGraph {
                    version: record.version,
                    graph,
                    saved: None,
                },
            );
        }
        changes
    }

    /// Records that these versions are on disk. Returns whether that newly covers any graph.
    pub fn mark_saved(&self, versions: &BTreeMap<RecordKey, RecordVersion>) -> bool {
        let mut is_news = false;
        for (run, known) in self.known.lock().iter_mut() {
            if known.saved.is_none()
                && versions.get(&format!("{RECORD_PREFIX}{run}")) == Some(&known.version)
            {
                known.saved = Some(clock::now());
                is_news = true;
            }
        }
        is_news
    }

    /// The version of each graph that was saved lately. `zwerm graph set` waits for these.
    pub fn recently_saved(&self) -> BTreeMap<RunName, u64> {
        let now = clock::now();
        let known = self.known.lock();
        let recent = known
            .iter()
            .filter(|(_, graph)| graph.saved.is_some_and(|at| now - at < RECEIPT_LIFETIME));
        recent
            .map(|(run, graph)| (run.clone(), graph.version.counter))
            .collect()
    }
}
