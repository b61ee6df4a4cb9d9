//! `zwerm step`: list, trigger, cancel and set.

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use serde::Serialize;
use serde_json::json;
use zwerm_core::averaging::{CancelScope, StepChange, StepStatus};
use zwerm_core::cluster::{Duration, RunName, StepId, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::units::parse_duration;
use zwerm_proto::{Failure, FailureKind};

use super::sending::{print_dry_run, send_and_print};
use crate::client::Session;
use crate::operation::{AgentRequest, Operation, Planner, live_node_id, target_names};
use crate::options::GlobalOptions;
use crate::{output, show};

/// List, trigger, cancel or change steps
#[derive(Subcommand)]
pub enum Command {
    List(List),
    Trigger(Trigger),
    Cancel(Cancel),
    Set(Set),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::List(command) => command.run(global, &session.cluster_state),
            Self::Trigger(command) => command.run(global, session).await?,
            Self::Cancel(command) => command.run(global, session).await?,
            Self::Set(command) => command.run(global, session).await?,
        }
        Ok(())
    }
}

/// List the steps under way
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm step list --all --run gpt")]
pub struct List {
    /// Add those that ended recently
    #[arg(long)]
    all: bool,
    /// Only those of this run
    #[arg(long, value_name = "R")]
    run: Option<RunName>,
}

impl List {
    fn run(self, global: &GlobalOptions, cluster_state: &ClusterState) {
        let mut steps: Vec<_> = cluster_state.steps().collect();
        if self.all {
            let mut recent: Vec<_> = cluster_state
                .live()
                .flat_map(|node| &node.averaging.recent)
                .collect();
            recent.sort_by_key(|ended| ended.ended_ago);
            steps.extend(recent.into_iter().map(|ended| &ended.step));
        }
        steps.retain(|step| self.run.as_ref().is_none_or(|run| step.run == *run));
        if global.json {
            output::print_json(json!({ "steps": steps }));
        } else if steps.is_empty() {
            output::note("No step is under way.");
        } else {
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
            output::table(header, steps.into_iter().map(row));
        }
    }
}

fn row(step: &StepStatus) -> [String; 9] {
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
        show::bytes_moved(step),
        show::or_dash(step.rate.map(show::rate)),
        state,
    ]
}

/// Let waiting steps start their exchange
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm step trigger --run gpt")]
pub struct Trigger {
    #[command(flatten)]
    #[serde(flatten)]
    steps: Steps,
}

impl Operation for Trigger {
    const COMMAND: &str = "step trigger";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        self.steps
            .requests(planner, |step| Action::TriggerStep { step })
    }
}

impl Trigger {
    pub fn of_run(run: RunName) -> Self {
        Self {
            steps: Steps::of_run(run),
        }
    }

    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let requests = self.requests(&session.planner()?)?;
        if self.steps.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        send_and_print(global, session, &requests).await
    }
}

/// Cancel steps; their groupmates go on without them
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm step cancel n2:1:17 --yes")]
pub struct Cancel {
    #[command(flatten)]
    #[serde(flatten)]
    steps: Steps,
}

impl Operation for Cancel {
    const COMMAND: &str = "step cancel";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let scope = match self.steps.run {
            Some(_) => CancelScope::Group,
            None => CancelScope::Step,
        };
        self.steps
            .requests(planner, |step| Action::CancelStep { step, scope })
    }
}

impl Cancel {
    pub fn of_run(run: RunName) -> Self {
        Self {
            steps: Steps::of_run(run),
        }
    }

    pub fn of_step(id: StepId) -> Self {
        Self {
            steps: Steps {
                ids: vec![id],
                ..Steps::default()
            },
        }
    }

    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let requests = self.requests(&session.planner()?)?;
        if self.steps.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        let steps = count(requests.len(), "step");
        global.confirm(&format!("cancel {steps} on {}", target_names(&requests)))?;
        send_and_print(global, session, &requests).await
    }
}

// The steps that `trigger` or `cancel` is for: some by id, or all of one run.
#[derive(Args, Debug, Default, PartialEq, Serialize)]
#[command(group(ArgGroup::new("which").required(true)))]
struct Steps {
    /// As `zwerm step list` shows them
    #[arg(value_name = "ID", group = "which")]
    ids: Vec<StepId>,
    /// Every step under way in this run
    #[arg(long, value_name = "R", group = "which")]
    run: Option<RunName>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Steps {
    fn of_run(run: RunName) -> Self {
        Self {
            run: Some(run),
            ..Self::default()
        }
    }

    /// One request for each step, to the step's own agent.
    fn requests(
        &self,
        planner: &Planner,
        action: impl Fn(StepId) -> Action,
    ) -> Result<Vec<AgentRequest>, Failure> {
        let request = |id: &StepId| AgentRequest {
            target: id.node.clone(),
            action: action(id.clone()),
        };
        let Some(run) = &self.run else {
            for id in &self.ids {
                live_node_id(planner.cluster_state, &id.node.name)?;
            }
            return Ok(self.ids.iter().map(request).collect());
        };
        let requests: Vec<_> = planner
            .cluster_state
            .steps()
            .filter(|step| step.run == *run && planner.may_command(&step.node))
            .map(|step| request(&step.id))
            .collect();
        if requests.is_empty() {
            return Err(run_lacks(planner.cluster_state, run, "no step under way"));
        }
        Ok(requests)
    }
}

/// Change a step whose exchange has not begun
#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
#[command(after_help = "Example:\n  zwerm step set n2:1:17 --weight 32")]
pub struct Set {
    id: StepId,
    #[arg(long, value_name = "W", group = "change", allow_hyphen_values = true, value_parser = parse_weight)]
    weight: Option<f64>,
    /// When its member expects to be ready
    #[arg(long, value_name = "T", group = "change", value_parser = parse_duration)]
    scheduled_in: Option<Duration>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Set {
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        // The id names its agent, so the planner only checks this console's permission.
        session.planner()?;
        let change = StepChange {
            weight: self.weight,
            scheduled_in: self.scheduled_in,
        };
        let requests = [AgentRequest {
            target: self.id.node.clone(),
            action: Action::SetStep {
                step: self.id,
                change,
            },
        }];
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        send_and_print(global, session, &requests).await
    }
}

fn parse_weight(text: &str) -> Result<f64, String> {
    let weight = text
        .parse()
        .ok()
        .filter(|weight: &f64| weight.is_finite() && *weight >= 0.0);
    weight.ok_or_else(|| "a weight must be a finite number, and not negative".to_owned())
}

/// Builds the failure "run R has `lack`". Its hint depends on whether the run exists.
pub fn run_lacks(cluster_state: &ClusterState, run: &RunName, lack: &str) -> Failure {
    let runs = cluster_state.runs();
    let hint = if runs.iter().any(|known| known.name == run) {
        "`zwerm step list --all` shows its recent steps".to_owned()
    } else if runs.is_empty() {
        "no trainer is attached to any agent".to_owned()
    } else {
        format!("the runs are {}", list(runs.iter().map(|run| run.name)))
    };
    FailureKind::Failed
        .because(format!("run \"{run}\" has {lack}"))
        .hint(hint)
}
