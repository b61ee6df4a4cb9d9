//! `zwerm status` and `zwerm why`: the cluster's health, and the findings behind it.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zwerm_core::diagnosis::{Finding, Run, diagnose, is_healthy};

use super::UNHEALTHY;
use crate::options::GlobalOptions;
use crate::show::FindingPart;
use crate::{output, show};

/// Say whether the cluster is healthy; exits 3 if it is not
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm status --json")]
pub struct Status {}

impl Status {
    /// Prints a line for the cluster and for each run and model, and then the findings.
    pub async fn run(self, global: &GlobalOptions) -> Result<ExitCode> {
        let cluster_state = global.session().await?.cluster_state;
        let findings = diagnose(&cluster_state);
        let healthy = is_healthy(&findings);
        let runs = cluster_state.runs();
        let up = cluster_state.up().count();
        let total = cluster_state.nodes.len();
        if global.json {
            output::print_json(json!({
                "healthy": healthy,
                "cluster": cluster_state.cluster,
                "via": cluster_state.via,
                "nodes_up": up,
                "nodes_total": total,
                "runs": runs.iter().map(run_document).collect::<Value>(),
                "findings": findings,
            }));
        } else {
            let verdict = if healthy { "healthy" } else { "unhealthy" };
            output::line(format!(
                "cluster {} is {verdict}: {up} of {total} nodes up",
                cluster_state.cluster
            ));
            for run in &runs {
                output::line(show::run_line(run));
            }
            for model in cluster_state.models() {
                output::line(format!(
                    "model {}: {}",
                    model.name,
                    show::model_state(&model)
                ));
            }
            findings.iter().for_each(print_finding);
        }
        Ok(ExitCode::from(if healthy { 0 } else { UNHEALTHY }))
    }
}

fn run_document(run: &Run) -> Value {
    json!({
        "name": run.name,
        "members": run.live().map(|member| &member.status.name).collect::<Vec<_>>(),
        "round": run.round(),
        "stage": run.stage().0,
    })
}

/// Say what is wrong, and whom the cluster is waiting for
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm why")]
pub struct Why {}

impl Why {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let findings = diagnose(&global.session().await?.cluster_state);
        if global.json {
            output::print_json(json!({ "findings": findings }));
        } else if findings.is_empty() {
            output::line("Nothing needs attention.");
        } else {
            findings.iter().for_each(print_finding);
        }
        Ok(())
    }
}

fn print_finding(finding: &Finding) {
    output::line(format!("{}: {}", finding.severity.as_str(), finding.text));
    for (part, text) in show::finding_parts(finding) {
        output::line(match part {
            FindingPart::Effect => format!("  {text}"),
            FindingPart::Evidence => format!("  seen: {text}"),
            FindingPart::Remedy => format!("  try: {text}"),
            FindingPart::Action => format!("  run: {text}"),
        });
    }
}
