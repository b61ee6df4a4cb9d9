//! Carrying out a command on this agent, after checking who gave it and what it was meant for.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;
use zwerm_core::averaging::CancelScope;
use zwerm_core::cluster::{
    Duration, Level, MemberName, NodeId, NodeName, Role, RunName, list, push_within,
};
use zwerm_net::{Domain, Identity};
use zwerm_proto::command::{
    Action, AllreduceJob, Command, CommandId, CommandResult, ServeDeed, Source,
};
use zwerm_proto::handshake::Signed;
use zwerm_proto::store::StoreDeed;
use zwerm_proto::{Failure, FailureKind};

use super::replays::Replays;
use crate::agent::Agent;
use crate::drain;
use crate::jobs::{Roots, Threads};

/// How many commands are remembered, so that a repeat gets the same answer and does nothing.
const MEMORY: usize = 4_096;
/// For a look at a command's paths. It is less than a console waits.
const DISK_LIMIT: Duration = Duration::from_secs(4);
static THREADS: Threads = Threads::new("commands", 64, false);

/// The command goes on whether or not this is awaited.
type Outcome = Shared<BoxFuture<'static, CommandResult>>;

pub struct Commands {
    roots: Roots,
    done: Mutex<VecDeque<(CommandId, Outcome)>>,
    replays: Mutex<Replays>,
    /// Commands that change stored state take turns, since each checks that state first.
    storing: Mutex<()>,
}

fn at_once(result: CommandResult) -> Outcome {
    ready(result).boxed().shared()
}

impl Commands {
    pub fn new(roots: Roots) -> Self {
        Self {
            roots,
            done: Mutex::default(),
            replays: Mutex::default(),
            storing: Mutex::default(),
        }
    }

    pub fn signed(&self, agent: &Arc<Agent>, signed: &Signed) -> Outcome {
        match check_signed(agent, signed) {
            Ok((command, by)) => {
                self.once(agent, command, by.name.to_string(), Some((&by, signed)))
            }
            Err(failure) => at_once(Err(failure)),
        }
    }

    pub fn local(&self, agent: &Arc<Agent>, mut command: Command, user: u32) -> Outcome {
        if let Action::CancelStep { scope, .. } = &mut command.action {
            *scope = CancelScope::Step;
        }
        match check_local(agent, &command) {
            Ok(()) => self.once(agent, command, format!("local user {user}"), None),
            Err(failure) => at_once(Err(failure)),
        }
    }

    pub fn check_new(&self, signer: &Identity, command: &Command) -> Result<(), Failure> {
        if (self.replays.lock()).admit(&signer.key, command.id, command.issued) {
            return Ok(());
        }
        let text = format!(
            "that command of {} is a copy, or too old to tell",
            signer.name
        );
        let hint = "give it anew, and see whether your clock has been set back";
        Err(FailureKind::Denied.because(text).hint(hint))
    }

    fn once(
        &self,
        agent: &Arc<Agent>,
        command: Command,
        by: String,
        signature: Option<(&Identity, &Signed)>,
    ) -> Outcome {
        if let Err(failure) = check_target(agent, &command.target) {
            return at_once(Err(failure));
        }
        let mut done = self.done.lock();
        if let Some((_, outcome)) = done.iter().find(|(earlier, _)| *earlier == command.id) {
            return outcome.clone();
        }
        if let Some(Err(failure)) = signature.map(|(signer, _)| self.check_new(signer, &command)) {
            return at_once(Err(failure));
        }
        let Command {
            id, target, action, ..
        } = command;
        let (events, who, what) = (agent.cluster.events.clone(), by.clone(), action.to_string());
        events.log_by(&by, Level::Info, "command", format!("{by} asked to {what}"));
        let outcome = match action {
            Action::Store {
                deed: deed @ (StoreDeed::Set { .. } | StoreDeed::Reset { .. }),
            } => agent.stores.clone().change_keys(deed).boxed().shared(),
            action if action.changes_stored_state() => {
                let (paths, order) = (
                    paths(&action, &target.name),
                    signature.map(|(_, s)| s.clone()),
                );
                carry_out_aside(agent.clone(), (action, order), by, paths)
                    .boxed()
                    .shared()
            }
            action => at_once(carry_out(agent, (action, None), &by)),
        };
        tokio::spawn(outcome.clone().map(move |result| {
            if let Err(failure) = result {
                let text = format!("{who} could not {what}: {failure}");
                events.log_by(&who, Level::Warning, "command_failed", text);
            }
        }));
        push_within(&mut done, (id, outcome.clone()), MEMORY);
        outcome
    }
}

/// Those that it looks at on that node.
fn paths(action: &Action, node: &NodeName) -> Vec<String> {
    match action {
        Action::Allreduce(AllreduceJob {
            source: Source::File { input, output, .. },
            ..
        }) => vec![input.clone(), output.clone()],
        Action::StartTraining(job) => job
            .out
            .iter()
            .chain(job.data.iter().map(|data| &data.folder))
            .cloned()
            .collect(),
        Action::Serve {
            deed: ServeDeed::Start(job),
        } => vec![job.model.to_string()],
        Action::Data(job) => job
            .task
            .clone()
            .paths(node)
            .iter()
            .map(|path| path.display().to_string())
            .collect(),
        _ => Vec::new(),
    }
}

/// It waits for disks, and a mount may hang, so this keeps off the thread that answers heartbeats. The paths are tried
/// first, so that a command which is reported as timed out is never carried out later.
async fn carry_out_aside(
    agent: Arc<Agent>,
    command: (Action, Option<Signed>),
    by: String,
    paths: Vec<String>,
) -> CommandResult {
    let (own, shown) = (agent.clone(), list(&paths));
    let looking = THREADS.run(move || {
        paths
            .iter()
            .for_each(|path| _ = own.commands.roots.resolve(path, &own.cluster.node.name));
        Ok(())
    });
    tokio::time::timeout(DISK_LIMIT.into(), looking)
        .await
        .map_err(|_| {
            let text = format!(
                "{} has waited {DISK_LIMIT} for the disk of {shown}, and has done nothing",
                agent.cluster.node.name
            );
            FailureKind::TimedOut
                .because(text)
                .hint("see whether a mount under data.roots hangs")
        })??;
    let store = move || {
        let _alone = agent.commands.storing.lock();
        carry_out(&agent, command, &by)
    };
    THREADS.run(store).await
}

/// The role that counts is the signer's, not that of the agent which passed the command on.
pub fn check_signed(agent: &Agent, signed: &Signed) -> Result<(Command, Identity), Failure> {
    let cluster = &agent.cluster;
    let (command, signer): (Command, _) = cluster.credential.verify(Domain::Command, signed)?;
    cluster.roster.check_person(&signer)?;
    if signer.role != Role::Operator {
        let (name, role) = (&signer.name, signer.role);
        let text = format!("{name} has the role {role}, and may not {}", command.action);
        (cluster.events).log_by(name.as_str(), Level::Warning, "command_denied", &text);
        return Err(FailureKind::Denied
            .because(text)
            .hint("commands need the role operator"));
    }
    Ok((command, signer))
}

pub fn check_local(agent: &Agent, command: &Command) -> Result<(), Failure> {
    let (own, target) = (&agent.cluster.node.name, &command.target.name);
    let beyond = match &command.action {
        _ if own != target => format!("not {target}"),
        Action::Node { node, .. } if node != own => format!("not {node}"),
        Action::Evict { member, .. } if member.node() != *own => format!("not {}", member.node()),
        Action::Revoke { .. } => "and a revocation is the whole cluster's".to_owned(),
        Action::SetGraph { .. } => "and a graph is the whole cluster's".to_owned(),
        Action::Serve {
            deed: ServeDeed::Rebalance { .. },
        } => "and a rebalance moves others".to_owned(),
        Action::Store { deed } if agent.stores.concerns_others(deed) => {
            "and that store is on other nodes too".to_owned()
        }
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

/// With the action comes the command as its operator signed it, unless it came by the local socket.
fn carry_out(agent: &Agent, (action, order): (Action, Option<Signed>), by: &str) -> CommandResult {
    let (averaging, node) = (&agent.averaging, &agent.cluster.node.name);
    drain::check_admits(agent, &action)?;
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
        Action::Evict { run, member } => evict(agent, &run, &member, by),
        Action::Allreduce(job) => {
            let id = job.id.clone();
            agent
                .jobs
                .start_allreduce(job)
                .map(|()| format!("started job {id} on {node}"))
        }
        Action::Data(job) => {
            let started = format!("started job {} on {node}", job.id);
            agent.jobs.start_data(*job).map(|()| started)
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
        Action::StopTraining { run } => match agent.training.builtins.stop(&run)? {
            true => Ok(format!("{node} stops training in run {run}")),
            false => {
                Err(FailureKind::Failed.because(format!("{node} does not train in run {run}")))
            }
        },
        Action::ForgetRun {
            run,
            only_set_aside,
        } => agent.training.forget(&run, only_set_aside),
        Action::SetGraph { run, wiring } => agent.sharing.graphs.set(&run, wiring, by),
        Action::Serve { deed } => agent.serving.command(deed),
        Action::Node { deed, node } => agent.cluster.decide(deed, &node, by),
        Action::ProbeLinks { peers } => agent.probes.start(peers),
        Action::Generate(_)
        | Action::CheckFit(_)
        | Action::AskData { .. }
        | Action::Examine { .. }
        | Action::TakeCheckpoint { .. }
        | Action::SaveModel(_)
        | Action::AskStore(_) => {
            Err(FailureKind::Usage.because("that command's answer must be streamed"))
        }
        Action::Store { deed } => agent.stores.open_or_close(deed, by),
        Action::Revoke { key } if let Some(order) = &order => agent.cluster.revoke(&key, order),
        Action::Revoke { .. } | Action::Unknown => {
            Err(FailureKind::Failed.because(format!("{node} is too old for that command")))
        }
    }
}

fn evict(agent: &Agent, run: &RunName, member: &MemberName, by: &str) -> CommandResult {
    let timekeeper = &agent.averaging.timekeeper;
    if agent.averaging.evict(run, member, by) || agent.sharing.evict(run, member, by) {
        timekeeper.evict((run, member), by);
        agent.averaging.drive(|machine, now| {
            if machine.holds_proxy(run, member) {
                machine.dismiss(now, run, member);
            }
        });
        Ok(format!(
            "run {run} no longer waits for {member}, unless it steps again"
        ))
    } else if member.node() != agent.cluster.node.name {
        let was_voter = agent
            .averaging
            .drive(|machine, now| machine.dismiss(now, run, member));
        let text = format!("{member} was not in the last round of run {run}");
        (was_voter.then(|| format!("run {run} goes on without {member}")))
            .ok_or_else(|| FailureKind::Failed.because(text))
    } else if timekeeper.accept_loss((run, member)) {
        Ok(format!("run {run} no longer misses {member}"))
    } else {
        Err(FailureKind::Failed.because(format!("run {run} has no member {member}")))
    }
}
