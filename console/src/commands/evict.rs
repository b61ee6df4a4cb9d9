//! `zwerm evict`: has a run stop waiting for some of its members.

use anyhow::Result;
use clap::Args;
use zwerm_core::averaging::{StepStatus, WaitKind};
use zwerm_core::cluster::{MemberName, RunName, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use super::sending::{print_dry_run, send_and_print};
use super::step::run_lacks;
use crate::operation::{AgentRequest, Planner};
use crate::options::GlobalOptions;

/// Have a run go on without a member whose trainer hangs
#[derive(Args)]
#[command(after_help = "\
The trainer's process is left alone, and rejoins if it steps again. For a trainer that has crashed,
this clears the finding.

Example:
  zwerm evict --run gpt n5")]
pub struct Evict {
    #[arg(long, value_name = "R")]
    run: RunName,
    /// As `zwerm members` shows them
    #[arg(value_name = "MEMBER", required = true)]
    members: Vec<MemberName>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Evict {
    /// Sends an eviction for each member. It asks first if that would harm the run.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let mut session = global.session().await?;
        let planner = session.planner()?;
        let requests = self
            .members
            .iter()
            .map(|member| self.request(&planner, member))
            .collect::<Result<Vec<_>, _>>()?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        if let Some(harm) = self.harm(&session.cluster_state) {
            global.confirm(&format!("evict {}, {harm}", list(&self.members)))?;
        }
        send_and_print(global, &mut session, &requests).await
    }

    /// The request that evicts one member. It usually goes to the member's own agent. But a run
    /// that lacks its quorum cannot reach that agent, so then it goes to a node that is waiting for
    /// the member.
    fn request(&self, planner: &Planner, member: &MemberName) -> Result<AgentRequest, Failure> {
        let cluster_state = planner.cluster_state;
        let waiting = cluster_state
            .live()
            .flat_map(|node| &node.averaging.members)
            .filter_map(|other| other.step.as_ref())
            .find(|step| step.run == self.run && lacks_quorum_without(step, member));
        let node = match waiting {
            Some(step) => step.node.clone(),
            None => {
                self.check_is_member(cluster_state, member)?;
                member.node()
            }
        };
        Ok(AgentRequest {
            target: planner.target(&node)?,
            action: Action::Evict {
                run: self.run.clone(),
                member: member.clone(),
            },
        })
    }

    /// Fails unless the member is attached to the run, or has vanished without leaving it.
    fn check_is_member(
        &self,
        cluster_state: &ClusterState,
        member: &MemberName,
    ) -> Result<(), Failure> {
        let run = &self.run;
        let mut known = Vec::new();
        for node in &cluster_state.nodes {
            let attached = node
                .averaging
                .members
                .iter()
                .filter(|member| member.run == *run);
            known.extend(attached.map(|member| &member.name));
            let vanished = node
                .member_log
                .departures
                .iter()
                .filter(|departure| departure.run == *run && departure.vanished);
            known.extend(vanished.map(|departure| &departure.member));
        }
        if known.is_empty() {
            return Err(run_lacks(cluster_state, run, "no member"));
        }
        if !known.contains(&member) {
            let failure =
                FailureKind::Failed.because(format!("run \"{run}\" has no member {member}"));
            return Err(failure.hint(format!("its members are {}", list(&known))));
        }
        Ok(())
    }

    /// What the eviction would cost, in words that follow "This will evict n5,". `None` if nothing.
    fn harm(&self, cluster_state: &ClusterState) -> Option<String> {
        let runs = cluster_state.runs();
        let run = runs.iter().find(|run| *run.name == self.run)?;
        let is_needed_for_quorum =
            |member| run.steps().any(|step| lacks_quorum_without(step, member));
        if self.members.iter().any(is_needed_for_quorum) {
            let harm = "though any rounds that they have had meanwhile will then be set aside";
            return Some(harm.to_owned());
        }
        let attached: Vec<_> = run
            .live()
            .filter(|member| self.members.contains(&member.status.name))
            .collect();
        if attached.is_empty() {
            return None;
        }
        let mut steps = attached.iter().filter_map(|member| member.step());
        if let Some(step) = steps.find(|step| step.loaded) {
            return Some(format!(
                "and cancel the step that {} has under way",
                step.member
            ));
        }
        let goes_on = run.goes_on_without(&self.members.iter().collect::<Vec<_>>());
        (!goes_on).then(|| format!("though run {} is then too small to go on", run.name))
    }
}

/// Whether the step lacks a quorum, and `member` is among the members that it waits for.
fn lacks_quorum_without(step: &StepStatus, member: &MemberName) -> bool {
    let wait = step.wait.as_ref();
    wait.is_some_and(|wait| wait.kind == WaitKind::Quorum) && step.waiting_for.contains(member)
}
