//! Carrying out a command on this agent, after checking who gave it and what it was meant for.

use std::collections::VecDeque;

use parking_lot::Mutex;
use zwerm_core::averaging::CancelScope;
use zwerm_core::cluster::{Level, NodeId, NodeName, Role};
use zwerm_net::Domain;
use zwerm_proto::command::{Action, Command, CommandId, CommandResult, ServeDeed};
use zwerm_proto::handshake::Signed;
use zwerm_proto::{Failure, FailureKind};

use crate::agent::Agent;

/// How many commands are remembered, so that a repeat gets the same answer and does nothing.
const MEMORY: usize = 4_096;

#[derive(Default)]
pub struct Commands {
    done: Mutex<VecDeque<(CommandId, CommandResult)>>,
}

impl Commands {
    pub fn signed(&self, agent: &Agent, signed: &Signed) -> CommandResult {
        let (command, by) = check_signed(agent, signed)?;
        self.once(agent, command, by.as_str())
    }

    pub fn local(&self, agent: &Agent, mut command: Command, user: u32) -> CommandResult {
        check_local(agent, &command)?;
        if let Action::CancelStep { scope, .. } = &mut command.action {
            *scope = CancelScope::Step;
        }
        self.once(agent, command, &format!("local user {user}"))
    }

    fn once(
        &self,
        agent: &Agent,
        Command { id, target, action }: Command,
        by: &str,
    ) -> CommandResult {
        check_target(agent, &target)?;
        let mut done = self.done.lock();
        if let Some((_, result)) = done.iter().find(|(earlier, _)| *earlier == id) {
            return result.clone();
        }
        agent
            .cluster
            .events
            .log(Level::Info, "command", format!("{by} asked to {action}"));
        let result = carry_out(agent, action, by);
        if done.len() == MEMORY {
            done.pop_front();
        }
        done.push_back((id, result.clone()));
        result
    }
}

/// The role that counts is the signer's, not that of the agent which passed the command on.
pub fn check_signed(agent: &Agent, signed: &Signed) -> Result<(Command, NodeName), Failure> {
    let cluster = &agent.cluster;
    let (command, signer): (Command, _) = cluster.credential.verify(Domain::Command, signed)?;
    cluster.roster.check_person(&signer)?;
    if signer.role != Role::Operator {
        let (name, role) = (&signer.name, signer.role);
        let text = format!("{name} has the role {role}, and may not {}", command.action);
        cluster.events.log(Level::Warning, "command_denied", &text);
        return Err(FailureKind::Denied
            .because(text)
            .hint("commands need the role operator"));
    }
    Ok((command, signer.name))
}

pub fn check_local(agent: &Agent, command: &Command) -> Result<(), Failure> {
    let (own, target) = (&agent.cluster.node.name, &command.target.name);
    let beyond = match &command.action {
        _ if own != target => format!("not {target}"),
        Action::SetGraph { .. } => "and a graph is the whole cluster's".to_owned(),
        Action::Serve {
            deed: ServeDeed::Rebalance { .. },
        } => "and a rebalance moves others".to_owned(),
        _ => return Ok(()),
    };
    Err(FailureKind::Denied
        .because(format!(
            "the socket of {own} commands that node alone, {beyond}"
        ))
        .hint("use an operator's --context"))
}

pub fn check_target(agent: &Agent, target: &NodeId) -> Result<(), Failure> {
    let text = || format!("{} has restarted since that command was given", target.name);
    (*target == agent.cluster.node)
        .then_some(())
        .ok_or_else(|| FailureKind::Failed.because(text()))
}

fn carry_out(agent: &Agent, action: Action, by: &str) -> CommandResult {
    let (averaging, node) = (&agent.averaging, &agent.cluster.node.name);
    if let Some(result) = agent.sharing.command(&action, by) {
        return result;
    }
    match action {
        Action::TriggerStep { step } => {
            averaging.command(|machine, now| machine.trigger(now, &step, false))?;
            Ok(format!("triggered step {step}"))
        }
        Action::CancelStep { step, scope } => match averaging
            .command(|machine, now| machine.cancel(now, &step, scope, by))?
        {
            true => Ok(format!("cancelled step {step}")),
            false => {
                Err(FailureKind::Failed.because(format!("it is too late to cancel step {step}")))
            }
        },
        Action::SetStep { step, change } => {
            let status = averaging.command(|machine, now| {
                machine.change(now, &step, change)?;
                machine.step(now, &step)
            })?;
            let warnings = status
                .warnings
                .iter()
                .map(|warning| format!("; warning: {warning}"));
            Ok(format!(
                "changed step {step}{}",
                warnings.collect::<String>()
            ))
        }
        Action::RequestAverage { member } => {
            let status = averaging.command(|machine, now| {
                machine.request(now, &member)?;
                machine.member(now, &member)
            })?;
            Ok(format!(
                "asked {} to average at its next safe point",
                status.name
            ))
        }
        Action::Allreduce(job) => {
            let id = job.id.clone();
            agent
                .jobs
                .start(job)
                .map(|()| format!("started job {id} on {node}"))
        }
        Action::CancelJob { job } => match agent.jobs.cancel(&job) {
            true => Ok(format!("cancelled job {job} on {node}")),
            false => {
                Err(FailureKind::Failed.because(format!("job {job} is not running on {node}")))
            }
        },
        Action::StartTraining(job) => {
            let run = job.run.clone();
            Ok(match agent.training.builtins.start(job)? {
                true => format!("{node} trains in run {run}"),
                false => format!("{node} was training in run {run} already"),
            })
        }
        Action::StopTraining { run } => match agent.training.builtins.stop(&run) {
            true => Ok(format!("{node} stops training in run {run}")),
            false => {
                Err(FailureKind::Failed.because(format!("{node} does not train in run {run}")))
            }
        },
        Action::SetGraph { run, wiring } => agent.sharing.graphs.set(&run, wiring, by),
        Action::Serve { deed } => agent.serving.command(deed),
        Action::Generate(_) | Action::CheckFit(_) => {
            Err(FailureKind::Usage.because("that command's answer must be streamed"))
        }
        Action::Unknown => {
            Err(FailureKind::Failed.because(format!("{node} is too old for that command")))
        }
    }
}
