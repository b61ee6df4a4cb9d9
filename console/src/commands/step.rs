//! `zwerm step`: list, trigger, cancel and set.

use anyhow::Result;
use serde_json::json;
use zwerm_core::averaging::{StepChange, StepStatus};
use zwerm_core::cluster::{RunName, count, list};
use zwerm_core::diagnosis::ClusterState;

use super::session::{Session, print_dry_run};
use crate::cli::{Global, StepCommand, Steps};
use crate::orders::{Operation, Selection};
use crate::{output, show};

pub async fn run(global: &Global, command: StepCommand) -> Result<()> {
    let mut session = Session::open(global).await?;
    let selection = |Steps { ids, run, .. }| run.map_or(Selection::Steps(ids), Selection::Run);
    let (dry_run, operation) = match command {
        StepCommand::List { all, run } => {
            print_steps(global, &session.cluster_state, all, run.as_ref());
            return Ok(());
        }
        StepCommand::Trigger(steps) => (steps.dry_run, Operation::Trigger(selection(steps))),
        StepCommand::Cancel(steps) => (steps.dry_run, Operation::Cancel(selection(steps))),
        StepCommand::Set {
            id,
            weight,
            scheduled_in,
            dry_run,
        } => (
            dry_run,
            Operation::Set(
                id,
                StepChange {
                    weight,
                    scheduled_in,
                },
            ),
        ),
    };
    let orders = session.plan(&operation)?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    if let Operation::Cancel(_) = operation {
        let nodes = list(orders.iter().map(|order| &order.target.name));
        let deed = format!("cancel {} on {nodes}", count(orders.len(), "step"));
        output::confirm(global.yes, &deed)?;
    }
    Ok(session.perform(global, &orders).await?)
}

fn print_steps(global: &Global, cluster_state: &ClusterState, all: bool, run: Option<&RunName>) {
    let recent = cluster_state
        .live()
        .filter(|_| all)
        .flat_map(|node| &node.averaging.recent);
    let mut recent: Vec<_> = recent.collect();
    recent.sort_by_key(|last| last.ended_ago);
    let steps = cluster_state
        .steps()
        .chain(recent.into_iter().map(|last| &last.step));
    let steps: Vec<_> = steps
        .filter(|step| run.is_none_or(|run| step.run == *run))
        .collect();
    if global.json {
        return output::document(json!({ "steps": steps }));
    }
    if steps.is_empty() {
        return output::note("No step is under way.");
    }
    let row = |step: &&StepStatus| {
        let state = match (&step.wait, &step.outcome) {
            (_, Some(outcome)) => format!("({}: {outcome})", outcome.as_str()),
            (wait, None) => show::or_dash(wait.as_ref().map(|wait| &wait.text)),
        };
        [
            step.id.to_string(),
            step.run.to_string(),
            step.member.to_string(),
            step.stage.as_str().to_owned(),
            show::weight(step.weight),
            show::or_dash(step.time_left),
            show::moved(step),
            show::or_dash(step.rate.map(show::rate)),
            state,
        ]
    };
    let header = [
        "ID",
        "RUN",
        "MEMBER",
        "STAGE",
        "WEIGHT",
        "LEFT",
        "MOVED",
        "RATE",
        "WAITING FOR",
    ];
    output::table(header, steps.iter().map(row));
}
