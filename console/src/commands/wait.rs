//! `zwerm wait`: blocks until a condition holds.

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zwerm_core::cluster::{Duration, JobId, ModelName};
use zwerm_core::diagnosis::{ClusterState, diagnose, is_healthy};
use zwerm_proto::units::parse_duration;
use zwerm_proto::{Failure, FailureKind};

use super::job;
use super::parsing::parse_model;
use crate::client::{Connection, Incoming, Session, Subscription};
use crate::options::GlobalOptions;
use crate::{output, show};

/// The least timeout, so that `--timeout 0` still sees a condition that already holds.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Wait for a condition
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm wait --for nodes=4 --timeout 30s")]
pub struct Wait {
    /// nodes=N (at least N are up), healthy, job=ID, or serving=MODEL (every block has a server)
    #[arg(long = "for", value_name = "CONDITION", value_parser = parse_condition)]
    condition: Condition,
    #[arg(long, value_name = "T", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
}

#[derive(Clone)]
enum Condition {
    Nodes(usize),
    Healthy,
    Job(JobId),
    Serving(ModelName),
}

fn parse_condition(text: &str) -> Result<Condition, String> {
    let condition = match text.split_once('=') {
        None if text == "healthy" => Some(Condition::Healthy),
        Some(("nodes", number)) => number.parse().ok().map(Condition::Nodes),
        Some(("job", id)) => id.parse().ok().map(Condition::Job),
        Some(("serving", model)) => parse_model(model).ok().map(Condition::Serving),
        _ => None,
    };
    condition.ok_or_else(|| "expected nodes=N, healthy, job=ID or serving=MODEL".to_owned())
}

impl Wait {
    /// Waits for the condition. At the timeout it fails, and says what was still in the way.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let connection = global.connection(Subscription::StateOnly)?;
        let mut obstacle = "no agent has answered".to_owned();
        let waiting = self.wait(global, connection, &mut obstacle);
        match tokio::time::timeout(self.timeout.max(MIN_TIMEOUT).into(), waiting).await {
            Ok(result) => Ok(result?),
            Err(_) => {
                let text = format!("timed out after {}: {obstacle}", self.timeout);
                Err(FailureKind::TimedOut.because(text).into())
            }
        }
    }

    /// Waits for the condition, with no time limit. It keeps in `obstacle` why the condition does
    /// not hold yet, for the timeout's message.
    async fn wait(
        &self,
        global: &GlobalOptions,
        connection: Connection,
        obstacle: &mut String,
    ) -> Result<(), Failure> {
        match &self.condition {
            Condition::Job(id) => {
                let mut session = Session::begin(connection).await?;
                *obstacle = format!("job {id} is still running");
                return job::follow_and_print(global, &mut session, id).await;
            }
            Condition::Nodes(wanted) => {
                let check = |cluster_state: &ClusterState| match cluster_state.up().count() {
                    up if up >= *wanted => Ok(()),
                    up => Err(format!("{up} of the {wanted} nodes are up")),
                };
                until(connection, check, obstacle).await?;
            }
            Condition::Serving(name) => {
                let check = |cluster_state: &ClusterState| match cluster_state.model(name) {
                    model if model.is_complete() => Ok(()),
                    model => Err(format!("{name}: {}", show::model_state(&model))),
                };
                until(connection, check, obstacle).await?;
            }
            Condition::Healthy => {
                let check = |cluster_state: &ClusterState| match diagnose(cluster_state) {
                    findings if is_healthy(&findings) => Ok(()),
                    findings => Err(findings[0].text.clone()),
                };
                until(connection, check, obstacle).await?;
            }
        }
        if global.json {
            output::print_json(json!({ "met": true }));
        }
        Ok(())
    }
}

/// Returns when `check` passes. Keeps waiting while no agent answers, since the agents may still be
/// starting.
async fn until(
    mut connection: Connection,
    check: impl Fn(&ClusterState) -> Result<(), String>,
    obstacle: &mut String,
) -> Result<(), Failure> {
    loop {
        *obstacle = match connection.next().await {
            Incoming::ClusterState(cluster_state) => match check(&cluster_state) {
                Ok(()) => return Ok(()),
                Err(reason) => reason,
            },
            Incoming::Lost(failure) if failure.kind == FailureKind::Unreachable => failure.message,
            Incoming::Lost(failure) => return Err(failure),
            _ => continue,
        };
    }
}
