//! `zwerm down`: stops the agents that `zwerm up` has started, with their tasks.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use futures::StreamExt;
use futures::future::join_all;
use zwerm_core::cluster::{NodeName, NodeState, count};
use zwerm_core::diagnosis::{RunMember, TaskPart};
use zwerm_core::tasks::StopCounts;
use zwerm_proto::command::{Action, NodeAction};
use zwerm_proto::host::HostReply;
use zwerm_proto::task::TaskAction;
use zwerm_proto::{Failure, FailureKind};

use super::meeting::Meeting;
use super::names::{self, Target};
use super::programs::Programs;
use super::progress::Progress;
use super::remote::{self, CONCURRENCY};
use crate::client::{Context, Host, HostList, Session};
use crate::commands::sending::print_results;
use crate::commands::task::Channel;
use crate::commands::train::safeguard;
use crate::operation::AgentRequest;
use crate::options::GlobalOptions;
use crate::output;

/// How long the remaining nodes get to notice that the others have stopped.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(15);

/// Stop the agents that `zwerm up` has started, and their tasks; their state folders stay
#[derive(Args)]
#[command(after_help = "\
A run that has no other trainers gives a checkpoint first. `zwerm up` brings a host back.

Example:
  zwerm down gpu3")]
pub struct Down {
    /// As given to `zwerm up`, or their nodes' names [default: all]
    #[arg(value_name = "HOST")]
    hosts: Vec<String>,
    /// In place of the one that `zwerm up` was given
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// Take no checkpoint first
    #[arg(long)]
    no_checkpoint: bool,
    /// Take a host off the list even if it cannot be reached, as when it is gone for good
    #[arg(long)]
    force: bool,
}

impl Down {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        let context = Context::load(&global.context_path()?)?;
        let list = HostList::load(&context)?;
        let known = &list.hosts;
        let targets = names::targets(&context, &list, &self.hosts, self.ssh_config.as_deref())?;
        let is_target = |node: &NodeName| targets.iter().any(|target| target.node == *node);
        let session = match targets.is_empty() {
            true => None,
            false => global.session().await.ok(),
        };
        let mut do_others_remain = false;
        let mut stopped_tasks = Vec::new();
        if let Some(session) = &session {
            do_others_remain = session
                .cluster_state
                .up()
                .any(|node| !is_target(&node.name));
            if !self.no_checkpoint {
                let is_ending = |member: &RunMember| member.depends_on(is_target);
                safeguard::checkpoint_before_ending(global, session, is_ending).await?;
            }
            stopped_tasks = stop_tasks(session, is_target).await;
        }
        // Without an agent to ask, no trainer can give a checkpoint.
        let if_idle = session.is_none() && !self.no_checkpoint && !global.yes;

        let progress = Progress::default();
        let stop = async |target: &Target| {
            let node = &target.node;
            let tasks = stopped_tasks.iter().filter(|own| *own == node).count();
            let text = self.stop(&context, target, tasks, if_idle, &progress).await;
            let text =
                text.map_err(|error| Failure::from_chain(error.context(node.clone()).as_ref()))?;
            Ok((node.clone(), format!("{node}: {text}")))
        };
        let results: Vec<Result<_, Failure>> = futures::stream::iter(&targets)
            .map(stop)
            .buffered(CONCURRENCY)
            .collect()
            .await;
        let stopped: Vec<_> = results.iter().flatten().map(|(node, _)| node).collect();
        close_tunnels(&context, known).await?;
        if do_others_remain && let Err(error) = forget(global, &stopped).await {
            output::note(format!(
                "warning: the other nodes still miss them: {error:#}"
            ));
        }
        if targets.is_empty() && !global.json {
            output::line("no host is up");
        }
        print_results(global, results)
    }

    /// Stops one host's agent, takes it off the list, and says what was done. That many of its
    /// tasks have been stopped already.
    async fn stop(
        &self,
        context: &Context,
        target: &Target,
        earlier_tasks: usize,
        if_idle: bool,
        progress: &Progress,
    ) -> Result<String> {
        let line = progress.line(&target.node);
        line.detail("stopping its agent and its tasks");
        let text = match remote::stop(target, if_idle).await {
            Ok(Some(HostReply::Stopped { tasks })) => {
                format!(
                    "stopped its agent and {}",
                    count(earlier_tasks + tasks, "task")
                )
            }
            Ok(_) => "it has no agent of this cluster".to_owned(),
            Err(error) if Failure::from_chain(error.as_ref()).kind == FailureKind::Unconfirmed => {
                let text = format!("{error}, and no agent can be asked for a checkpoint");
                bail!(
                    Failure::usage(text)
                        .hint("`zwerm status` says why; --no-checkpoint stops them anyway")
                )
            }
            Err(error) if self.force => {
                format!("taken off the list, though it may still run: {error:#}")
            }
            Err(error) => {
                let failure = Failure::from_chain(error.as_ref());
                bail!(failure.hint("if it is gone for good, --force takes it off the list"))
            }
        };
        HostList::update(context, |hosts| {
            hosts.retain(|host| host.folder != target.folder)
        })?;
        Ok(text)
    }
}

/// Stops those nodes' tasks while their agents still run, so that the other members know that the
/// trainers are gone and need no quorum with them. A gang stops on all its nodes. Returns a
/// node's name for each task.
async fn stop_tasks(session: &Session, is_target: impl Fn(&NodeName) -> bool) -> Vec<NodeName> {
    let mut parts = session.cluster_state.tasks();
    let is_affected =
        |part: &TaskPart| is_target(&part.node.name) || part.status.gang.iter().any(&is_target);
    parts.retain(|part| is_affected(part) && !part.status.state.has_ended());
    let stops = parts.iter().map(async |part| {
        let target = session.planner().ok()?.target(&part.node.name).ok()?;
        let stop = TaskAction::Stop {
            name: part.status.name.clone(),
            stops: StopCounts::new(),
        };
        Channel::new(session, target).ask(stop).await.ok()?;
        Some(part.node.name.clone())
    });
    join_all(stops).await.into_iter().flatten().collect()
}

/// Ends the tunnels from and to the hosts that have left. `before` is the list as it was.
async fn close_tunnels(context: &Context, before: &[Host]) -> Result<()> {
    let hosts = HostList::load(context)?.hosts;
    if hosts.is_empty() || before.iter().all(|host| host.gateways.is_empty()) {
        return Ok(());
    }
    let programs = Programs::find()?;
    let mut meeting = Meeting::new(context, &programs, &hosts);
    for left in before
        .iter()
        .filter(|old| hosts.iter().all(|host| host.folder != old.folder))
    {
        if let Err(error) = meeting.unauthorize(left).await {
            output::note(format!(
                "warning: the tunnel key of {} is still authorized: {error:#}",
                left.node
            ));
        }
    }
    for (node, failure) in meeting.replace_gateways().await {
        output::note(format!(
            "warning: {node} has lost a tunnel, which `zwerm up` may replace: {failure}"
        ));
    }
    Ok(())
}

/// Takes the nodes off the roster, so that the rest of the cluster is healthy without them.
async fn forget(global: &GlobalOptions, nodes: &[&NodeName]) -> Result<()> {
    let mut session = global.session().await?;
    let noticing = async {
        let is_live = |session: &Session, name| {
            session
                .cluster_state
                .node(name)
                .is_some_and(|node| node.state != NodeState::Down)
        };
        while nodes.iter().any(|name| is_live(&session, name)) {
            session.next_cluster_state().await?;
        }
        Ok::<_, Failure>(())
    };
    tokio::time::timeout(NOTICE_TIMEOUT, noticing)
        .await
        .ok()
        .transpose()?;
    let cluster_state = &session.cluster_state;
    if let Some(store) = cluster_state
        .stores
        .iter()
        .find(|store| nodes.contains(&&store.spec.home))
    {
        bail!(
            "store {} has its home on {}",
            store.spec.name,
            store.spec.home
        );
    }
    let target = session.planner()?.any_target()?;
    let request = |node: &&NodeName| AgentRequest {
        target: target.clone(),
        action: Action::Node {
            action: NodeAction::Forget,
            node: (*node).clone(),
        },
    };
    let requests: Vec<_> = nodes
        .iter()
        .filter(|node| cluster_state.node(node).is_some())
        .map(request)
        .collect();
    session.send_all(&requests).await?;
    Ok(())
}
