//! The state of the whole cluster, and the diagnosis of what is wrong in it.
//!
//! [`diagnose`] collects the findings of each area, and folds symptoms under their causes. The
//! other exports are views of a [`ClusterState`] by run, graph, model or store.

mod causes;
mod checkpoints;
mod cluster_state;
mod config_drift;
mod departures;
mod drain;
mod evidence;
mod findings;
mod graphs;
mod hangs;
mod hardware;
mod jobs;
mod links;
mod listing;
mod models;
mod nodes;
mod pace;
mod patch;
mod remedies;
mod runs;
mod serving;
mod sharing;
mod state_folder;
mod steps;
mod stores;
mod tasks;
#[cfg(test)]
mod tests;
mod training;

pub use checkpoints::Copies;
pub use cluster_state::{ClusterState, NodeInfo, Probed};
pub use drain::{Cost, Impact};
pub use findings::{Finding, FindingKind, Severity, is_healthy};
pub use graphs::{GraphMember, RunGraph};
pub use hardware::hardware_findings;
pub use models::ServedModel;
pub use pace::Pacing;
pub use patch::{NodePatch, Part, Patch};
pub use remedies::{Effect, Remedy};
pub use runs::{Run, RunMember};
pub use state_folder::of_faults as state_findings;
pub use stores::{StoreEndpoint, StoreInfo};
pub use tasks::TaskPart;
pub use training::describe_loading;

/// Finds what needs an operator's attention: each cause once, the gravest first.
pub fn diagnose(cluster: &ClusterState) -> Vec<Finding> {
    let runs = cluster.runs();
    let mut findings = nodes::findings(cluster);
    findings.extend(links::cuts(cluster));
    findings.extend(hardware::findings(cluster));
    findings.extend(state_folder::findings(cluster));
    findings.extend(steps::findings(cluster, &runs));
    findings.extend(runs.iter().filter_map(hangs::finding));
    findings.extend(tasks::findings(cluster));
    findings.extend(pace::findings(cluster, &runs));
    findings.extend(departures::findings(cluster, &runs));
    findings.extend(training::findings(cluster, &runs));
    findings.extend(checkpoints::findings(cluster));
    findings.extend(sharing::findings(cluster));
    findings.extend(serving::findings(cluster));
    findings.extend(jobs::findings(cluster));
    findings.extend(stores::findings(cluster));
    findings.extend(config_drift::findings(cluster));
    let mut findings = causes::fold(findings);
    findings.sort_by_key(|finding| (finding.severity, finding.kind));
    for finding in &mut findings {
        evidence::complete(cluster, &runs, finding);
        finding.rank_actions();
    }
    findings
}
