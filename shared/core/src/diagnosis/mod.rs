//! The picture of a whole cluster, and what is wrong in it.

mod causes;
mod checkpoints;
mod departures;
mod drain;
mod evidence;
mod findings;
mod graphs;
mod hardware;
mod jobs;
mod links;
mod listing;
mod models;
mod nodes;
mod oddities;
mod pace;
mod patch;
mod picture;
mod remedies;
mod runs;
mod serving;
mod sharing;
mod state;
mod steps;
mod stores;
#[cfg(test)]
mod tests;
mod training;

pub use checkpoints::Copies;
pub use drain::{Cost, Impact};
pub use findings::{Finding, FindingKind, Severity, is_healthy};
pub use graphs::{GraphMember, RunGraph};
pub use hardware::of_readings as hardware_findings;
pub use models::ServedModel;
pub use pace::Pacing;
pub use patch::{NodePatch, Part, Patch};
pub use picture::{NodePicture, Picture, Probed};
pub use remedies::{Effect, Remedy};
pub use runs::{Run, RunMember};
pub use state::of_faults as state_findings;
pub use stores::{StoreEndpoint, StorePicture};
pub use training::describe_loading;

/// What needs an operator's attention: each cause once, the gravest first.
pub fn diagnose(picture: &Picture) -> Vec<Finding> {
    let runs = picture.runs();
    let mut findings = nodes::findings(picture);
    findings.extend(links::cuts(picture));
    findings.extend(hardware::findings(picture));
    findings.extend(state::findings(picture));
    findings.extend(steps::findings(picture, &runs));
    findings.extend(pace::findings(picture, &runs));
    findings.extend(departures::findings(picture, &runs));
    findings.extend(training::findings(picture, &runs));
    findings.extend(checkpoints::findings(picture));
    findings.extend(sharing::findings(picture));
    findings.extend(serving::findings(picture));
    findings.extend(jobs::findings(picture));
    findings.extend(stores::findings(picture));
    findings.extend(oddities::findings(picture));
    let mut findings = causes::fold(findings);
    findings.sort_by_key(|finding| (finding.severity, finding.kind));
    for finding in &mut findings {
        evidence::complete(picture, &runs, finding);
        finding.rank_actions();
    }
    findings
}
