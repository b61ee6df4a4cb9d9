//! `zwerm node`: show, drain, resume and forget.

use std::time::Instant;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, NodeName, NodeState, list};
use zwerm_core::diagnosis::{ClusterState, Impact, NodeInfo};
use zwerm_proto::command::{Action, NodeAction};
use zwerm_proto::units::parse_duration;
use zwerm_proto::{Failure, FailureKind};

use super::sending::{print_dry_run, send_and_print};
use zwerm_core::diagnosis::RunMember;

use super::train::safeguard;
use crate::client::Session;
use crate::operation::serialize_duration;
use crate::operation::{AgentRequest, Operation, Planner, find_node};
use crate::options::GlobalOptions;
use crate::{output, show};

/// How long `resume` waits for the node to learn that it is no longer drained.
const RESUME_LIMIT: Duration = Duration::from_secs(20);
const DEFAULT_DRAIN_TIMEOUT: &str = "10m";

/// Show, drain, resume or forget a node
#[derive(Subcommand)]
pub enum Command {
    Show(Show),
    Drain(Drain),
    Resume(Resume),
    Forget(Forget),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::Show(command) => command.run(global, &session.cluster_state),
            Self::Drain(command) => command.run(global, session).await,
            Self::Resume(command) => command.run(global, session).await,
            Self::Forget(command) => command.run(global, session).await,
        }
    }
}

/// Show a node's agent, work, disks and GPUs
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm node show n2")]
pub struct Show {
    node: NodeName,
}

impl Show {
    fn run(self, global: &GlobalOptions, cluster_state: &ClusterState) -> Result<()> {
        let node = find_node(cluster_state, &self.node)?;
        if global.json {
            output::print_json(json!({ "node": node_document(cluster_state, node) }));
            return Ok(());
        }
        let reason = node
            .reason
            .as_ref()
            .map_or(String::new(), |reason| format!(": {reason}"));
        output::line(format!("{} is {}{reason}.", node.name, node.state.as_str()));
        for line in show::node_details(cluster_state, node) {
            output::line(line);
        }
        Ok(())
    }
}

/// A node's JSON, in `zwerm node show` and `zwerm nodes`.
pub fn node_document(cluster_state: &ClusterState, node: &NodeInfo) -> Value {
    let summary = node.summary.as_ref();
    json!({
        "name": node.name,
        "state": node.state,
        "reason": node.reason,
        "silent_for": node.silent_for,
        "incarnation": node.incarnation,
        "addresses": summary.map(|summary| &summary.addresses),
        "relays": summary.map(|summary| &summary.relays),
        "host": summary.map(|summary| &summary.host),
        "pid": summary.map(|summary| summary.pid),
        "version": summary.map(|summary| &summary.version),
        "uptime": summary.map(|summary| summary.uptime),
        "readings": node.readings(),
        "readings_age": node.summary_age,
        "drained": cluster_state.drains.contains_key(&node.name),
        "work": node.work(),
        "clock_offset": cluster_state.clock_offset(node),
        "settings": summary.map(|summary| &summary.settings),
    })
}

/// Take a node out of its runs, models and jobs; returns when it has finished what it had
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm node drain n2 --dry-run")]
pub struct Drain {
    node: NodeName,
    /// Only say what it would cost
    #[arg(long)]
    dry_run: bool,
    /// Return at once
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    /// Stop waiting after this long; the drain goes on
    #[arg(long, value_name = "T", default_value = DEFAULT_DRAIN_TIMEOUT, value_parser = parse_duration)]
    #[serde(serialize_with = "serialize_duration")]
    timeout: Duration,
}

impl Operation for Drain {
    const COMMAND: &str = "node drain";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        change_node(planner, &self.node, NodeAction::Drain)
    }
}

impl Drain {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            dry_run: false,
            detach: false,
            timeout: parse_duration(DEFAULT_DRAIN_TIMEOUT).expect("a valid duration"),
        }
    }

    /// Drains the node, and unless detached waits until it has no work. It asks first if the drain
    /// would break something.
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let name = &self.node;
        if self.dry_run {
            return self.print_costs(global, &session.cluster_state);
        }
        let requests = self.requests(&session.planner()?)?;
        let costs = session
            .cluster_state
            .cost_of_draining(find_node(&session.cluster_state, name)?);
        let harms: Vec<_> = costs
            .iter()
            .filter(|cost| cost.impact == Impact::Breaks)
            .collect();
        if !harms.is_empty() {
            let texts: Vec<_> = harms.iter().map(|cost| cost.text.as_str()).collect();
            global.confirm(&format!("drain {name}, though {}", texts.join("; ")))?;
        }
        let is_ending =
            |member: &RunMember| member.is_of_task() && member.depends_on(|node| node == name);
        safeguard::checkpoint_before_ending(global, session, is_ending).await?;
        session.send_all(&requests).await?;
        if !self.detach {
            let obstacle = |node: &NodeInfo| match node.work() {
                _ if !knows_of_drain(node) => Some("has not heard of its drain".to_owned()),
                work => (!work.is_empty()).then(|| format!("still has {}", list(work))),
            };
            wait_for_node(session, name, self.timeout, obstacle).await?;
        }
        if global.json {
            output::print_json(json!({ "node": name, "drained": !self.detach, "costs": costs }));
            return Ok(());
        }
        let state = if self.detach {
            "is being drained"
        } else {
            "is drained"
        };
        output::line(format!(
            "{name} {state}; `zwerm node resume {name}` takes it back"
        ));
        for cost in harms {
            output::line(format!("  {}", show::cost(cost)));
        }
        Ok(())
    }

    /// For `--dry-run`: prints what the drain would do to each piece of the node's work.
    fn print_costs(&self, global: &GlobalOptions, cluster_state: &ClusterState) -> Result<()> {
        let name = &self.node;
        let costs = cluster_state.cost_of_draining(find_node(cluster_state, name)?);
        let safe = costs.iter().all(|cost| cost.impact != Impact::Breaks);
        if global.json {
            let document = json!({ "dry_run": true, "node": name, "safe": safe, "costs": costs });
            output::print_json(document);
            return Ok(());
        }
        output::line(match safe {
            _ if costs.is_empty() => format!("{name} has no work, and can be taken out."),
            true => format!("{name} can be taken out:"),
            false => format!("Taking {name} out would break something:"),
        });
        for cost in &costs {
            output::line(format!("  {}", show::cost(cost)));
        }
        Ok(())
    }
}

/// Undo a drain: its trainers rejoin, and it serves again
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm node resume n2")]
pub struct Resume {
    node: NodeName,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Operation for Resume {
    const COMMAND: &str = "node resume";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        change_node(planner, &self.node, NodeAction::Resume)
    }
}

impl Resume {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            dry_run: false,
        }
    }

    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        send_and_print(global, session, &requests).await?;
        let obstacle = |node: &NodeInfo| knows_of_drain(node).then(|| "has not heard".to_owned());
        wait_for_node(session, &self.node, RESUME_LIMIT, obstacle).await
    }
}

/// Remove a node that is down and will not come back, and free its name
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm node forget n2 --yes")]
pub struct Forget {
    node: NodeName,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Operation for Forget {
    const COMMAND: &str = "node forget";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let name = &self.node;
        let requests = change_node(planner, name, NodeAction::Forget)?;
        if find_node(planner.cluster_state, name)?.state != NodeState::Down {
            let hint = format!("`zwerm node drain {name}`, and stop its agent first");
            return Err(FailureKind::Failed
                .because(format!("{name} is not down"))
                .hint(hint));
        }
        if let Some(store) = planner.cluster_state.stores_at(name).first() {
            let failure =
                FailureKind::Failed.because(format!("{name} is the home of store {store}"));
            return Err(failure.hint(format!("`zwerm store close {store}` gives that up")));
        }
        Ok(requests)
    }
}

impl Forget {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            dry_run: false,
        }
    }

    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        global.confirm(&format!("remove {} from the cluster", self.node))?;
        send_and_print(global, session, &requests).await
    }
}

/// The request that drains, resumes or forgets a node. It goes to any agent, since all can write
/// the cluster's record of a node. So the node itself need not be up.
fn change_node(
    planner: &Planner,
    node: &NodeName,
    change: NodeAction,
) -> Result<Vec<AgentRequest>, Failure> {
    find_node(planner.cluster_state, node)?;
    planner.check_node(node)?;
    Ok(vec![AgentRequest {
        target: planner.any_target()?,
        action: Action::Node {
            action: change,
            node: node.clone(),
        },
    }])
}

fn knows_of_drain(node: &NodeInfo) -> bool {
    node.summary.as_ref().is_some_and(|summary| summary.drained)
}

/// Waits until `obstacle`, which says why the node is not ready, returns `None`. A node that is
/// down is not waited for, since it reads its record when it is back.
async fn wait_for_node(
    session: &mut Session,
    name: &NodeName,
    limit: Duration,
    obstacle: impl Fn(&NodeInfo) -> Option<String>,
) -> Result<()> {
    let bar = output::progress_bar();
    let began = Instant::now();
    session.refresh().await?;
    loop {
        let node = find_node(&session.cluster_state, name)?;
        let is_down = node.state == NodeState::Down;
        let Some(reason) = obstacle(node).filter(|_| !is_down) else {
            bar.finish_and_clear();
            if is_down {
                output::note(format!(
                    "{name} is down, and will hear of it when it is back"
                ));
            }
            return Ok(());
        };
        if Duration::from(began.elapsed()) >= limit {
            bail!(FailureKind::TimedOut.because(format!("after {limit}, {name} {reason}")));
        }
        output::show_progress(&bar, None, &format!("{name} {reason}"));
        session.next_cluster_state().await?;
    }
}
