//! Runs operators' commands, each at most once.
//!
//! `authorize_signed` or `authorize_local` checks the caller's rights, and finds the service's
//! handler. `run` or `stream` then checks that the command is meant for this agent and is not a
//! replay, and starts the handler.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;
use zwerm_core::cluster::{Duration, Level, NodeId, Role, list, push_bounded};
use zwerm_net::{Domain, Identity};
use zwerm_proto::command::{Command, CommandId, CommandResult};
use zwerm_proto::handshake::Signed;
use zwerm_proto::{Failure, FailureKind};

use super::replays::Replays;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::disk_threads::{DiskThreads, Priority};
use crate::services::framework::{Caller, Context, Execution, Handler, Services, Stream};

/// How many commands are remembered, so that a repeat gets the same answer and does nothing.
const MAX_REMEMBERED: usize = 4_096;
/// The time allowed for resolving a command's paths. It is shorter than a console's timeout.
const PATH_TIMEOUT: Duration = Duration::from_secs(4);

static THREADS: DiskThreads = DiskThreads::new("commands", 64, Priority::Normal);

/// A command's result. The command runs whether or not this is awaited.
type Pending = Shared<BoxFuture<'static, CommandResult>>;

pub struct Commands {
    cluster: Arc<Cluster>,
    services: Services,
    data_roots: DataRoots,
    /// The latest commands with their results, for answering repeats.
    recent: Mutex<VecDeque<(CommandId, Pending)>>,
    replays: Mutex<Replays>,
    /// Held by each command that changes stored state, so that its check and its write are atomic.
    storing: Mutex<()>,
}

/// A command that its caller has the right to give.
pub struct Authorized {
    command: Command,
    caller: Caller,
    /// `None` for a command from the local socket.
    signer: Option<Identity>,
    handler: Handler,
}

impl Commands {
    pub fn new(context: &Context, services: Services) -> Self {
        Self {
            cluster: context.cluster.clone(),
            services,
            data_roots: context.data_roots.clone(),
            recent: Mutex::default(),
            replays: Mutex::default(),
            storing: Mutex::default(),
        }
    }

    /// Checks that an operator has signed the command. The role that counts is the signer's, not
    /// that of an agent which passed the command on.
    pub fn authorize_signed(&self, signed: &Signed) -> Result<Authorized, Failure> {
        let cluster = &self.cluster;
        let (command, signer): (Command, _) = cluster.credential.verify(Domain::Command, signed)?;
        cluster.roster.check_person(&signer)?;
        let Identity {
            name,
            role,
            can_launch,
            ..
        } = &signer;
        let action = &command.action;
        if *role != Role::Operator {
            let text = format!("{name} has the role {role}, and may not {action}");
            let denial = FailureKind::Denied
                .because(text)
                .hint("commands need the role operator");
            return Err(self.logged_denial(name.as_str(), denial));
        }
        let caller = Caller {
            name: name.to_string(),
            signed: Some(signed.clone()),
        };
        let mut handler = self.handler(&command, &caller);
        if handler.needs_launch_right && !can_launch {
            let text = format!("denied: {name} lacks the right to launch, and may not {action}");
            let hint = "join, into another --context, with a token from `zwerm cluster invite --role operator --can-launch`";
            handler.denial = Some(FailureKind::Denied.because(text).hint(hint));
        }
        if let Some(denial) = handler.denial {
            return Err(self.logged_denial(name.as_str(), denial));
        }
        Ok(Authorized {
            handler,
            command,
            caller,
            signer: Some(signer),
        })
    }

    /// Checks a command from the local socket, whose user may command this node and no other.
    pub fn authorize_local(&self, command: Command, user: u32) -> Result<Authorized, Failure> {
        let this_node = &self.cluster.node.name;
        let caller = Caller {
            name: format!("local user {user}"),
            signed: None,
        };
        let handler = self.handler(&command, &caller);
        if handler.needs_launch_right {
            let text = format!(
                "denied: {} has no credential, and may not {}",
                caller.name, command.action
            );
            let denial = FailureKind::Denied
                .because(text)
                .hint("use a --context that has the right to launch");
            return Err(self.logged_denial(&caller.name, denial));
        }
        let beyond = match &command.target.name {
            target if target != this_node => Some(format!("not {target}")),
            _ => handler.beyond_this_node.clone(),
        };
        if let Some(beyond) = beyond {
            let text = format!("the socket of {this_node} commands that node alone, {beyond}");
            return Err(FailureKind::Denied
                .because(text)
                .hint("use an operator's --context"));
        }
        Ok(Authorized {
            command,
            caller,
            signer: None,
            handler,
        })
    }

    /// Authorizes a signed command, and starts it.
    pub fn run_signed(self: &Arc<Self>, signed: &Signed) -> Pending {
        let started = self
            .authorize_signed(signed)
            .and_then(|command| self.run(command));
        started.unwrap_or_else(|failure| finished(Err(failure)))
    }

    /// Logs and starts a command that has a single result. A repeated command id gets the first
    /// result, and does not run again.
    pub fn run(self: &Arc<Self>, authorized: Authorized) -> Result<Pending, Failure> {
        let Authorized {
            command,
            caller,
            signer,
            handler,
        } = authorized;
        self.check_target(&command.target)?;
        let mut recent = self.recent.lock();
        if let Some((_, pending)) = recent.iter().find(|(id, _)| *id == command.id) {
            return Ok(pending.clone());
        }
        self.check_not_replayed(signer.as_ref(), &command)?;

        let log_failure = self.audit(caller, &command);
        let pending = self.start(handler);
        tokio::spawn(
            pending
                .clone()
                .map(move |result| result.inspect_err(log_failure)),
        );
        push_bounded(&mut recent, (command.id, pending.clone()), MAX_REMEMBERED);
        Ok(pending)
    }

    /// Starts a command whose answer comes in parts.
    pub fn stream(&self, authorized: Authorized) -> Result<Stream, Failure> {
        let Authorized {
            command,
            caller,
            signer,
            handler,
        } = authorized;
        self.check_not_replayed(signer.as_ref(), &command)?;
        self.check_target(&command.target)?;
        self.check_drain(handler.is_refused_when_drained)?;
        match handler.execution {
            Execution::Streamed(start) if handler.is_audited => {
                let log_failure = self.audit(caller, &command);
                Ok(start().on_failure(log_failure))
            }
            Execution::Streamed(start) => Ok(start()),
            _ => Err(Failure::usage(format!(
                "{} cannot stream that command",
                command.target.name
            ))),
        }
    }

    /// Logs that a command was given, and returns the function that logs its failure.
    fn audit(
        &self,
        caller: Caller,
        command: &Command,
    ) -> impl FnOnce(&Failure) + Send + Sync + use<> {
        let events = self.cluster.events.clone();
        let by = caller.name;
        let action = command.action.to_string();
        events.log_by(
            &by,
            Level::Info,
            "command",
            format!("{by} asked to {action}"),
        );
        move |failure| {
            let text = format!("{by} could not {action}: {failure}");
            events.log_by(&by, Level::Warning, "command_failed", text);
        }
    }

    fn logged_denial(&self, by: &str, denial: Failure) -> Failure {
        let events = &self.cluster.events;
        events.log_by(by, Level::Warning, "command_denied", &denial.message);
        denial
    }

    fn handler(&self, command: &Command, caller: &Caller) -> Handler {
        self.services
            .command(&command.action, caller)
            .unwrap_or_else(|| {
                let text = format!("{} does not know that command", self.cluster.node.name);
                Handler::immediate(|| Err(FailureKind::Failed.because(text)))
            })
    }

    /// Starts a handler in the way that it asks for, unless a drain forbids it.
    fn start(self: &Arc<Self>, handler: Handler) -> Pending {
        let commands = self.clone();
        let check_drain = move || commands.check_drain(handler.is_refused_when_drained);
        match handler.execution {
            Execution::Immediate(run) => finished(check_drain().and_then(|()| run())),
            Execution::Blocking { paths, run } => {
                let run = move || check_drain().and_then(|()| run());
                self.clone().run_blocking(paths, run).boxed().shared()
            }
            Execution::Async(future) => async move {
                check_drain()?;
                future.await
            }
            .boxed()
            .shared(),
            Execution::Streamed(_) => finished(Err(Failure::usage(
                "that command's answer must be streamed",
            ))),
        }
    }

    /// Runs a command on a disk thread.
    ///
    /// Its paths are resolved first, under a timeout, in case their mount hangs. The command starts
    /// only after that, so a command that is reported as timed out never runs later.
    async fn run_blocking(
        self: Arc<Self>,
        paths: Vec<String>,
        run: impl FnOnce() -> CommandResult + Send + 'static,
    ) -> CommandResult {
        let node = self.cluster.node.name.clone();
        let timed_out = FailureKind::TimedOut
            .because(format!(
                "{node} has waited {PATH_TIMEOUT} for the disk of {}, and has done nothing",
                list(&paths)
            ))
            .hint("see whether a mount under data.roots hangs");
        let data_roots = self.data_roots.clone();
        let resolving = THREADS.run(move || {
            for path in paths {
                data_roots.resolve(&path, &node).ok();
            }
            Ok(())
        });
        let resolved = tokio::time::timeout(PATH_TIMEOUT.into(), resolving).await;
        resolved.map_err(|_| timed_out)??;

        let running = THREADS.run(move || {
            let _storing = self.storing.lock();
            run()
        });
        running.await
    }

    /// Refuses a command that was meant for an earlier incarnation of this agent.
    fn check_target(&self, target: &NodeId) -> Result<(), Failure> {
        if *target == self.cluster.node {
            return Ok(());
        }
        let text = format!("{} has restarted since that command was given", target.name);
        Err(FailureKind::Failed.because(text))
    }

    /// Refuses a signed command that may be a copy of an earlier one.
    fn check_not_replayed(
        &self,
        signer: Option<&Identity>,
        command: &Command,
    ) -> Result<(), Failure> {
        let Some(signer) = signer else { return Ok(()) };
        if self
            .replays
            .lock()
            .admit(&signer.key, command.id, command.issued)
        {
            return Ok(());
        }
        let text = format!(
            "that command of {} is a copy, or too old to tell",
            signer.name
        );
        let hint = "give it anew, and see whether your clock has been set back";
        Err(FailureKind::Denied.because(text).hint(hint))
    }

    fn check_drain(&self, is_refused_when_drained: bool) -> Result<(), Failure> {
        match self.cluster.drains.check_not_drained() {
            Err(failure) if is_refused_when_drained => Err(Failure {
                kind: FailureKind::Failed,
                ..failure
            }),
            _ => Ok(()),
        }
    }
}

fn finished(result: CommandResult) -> Pending {
    ready(result).boxed().shared()
}
