//! How a service describes the handling of an operator's command. The API checks the caller's
//! rights, logs the command, and runs the handler once.

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_proto::Failure;
use zwerm_proto::command::CommandResult;
use zwerm_proto::handshake::Signed;

use super::stream::Stream;

/// Who gave a command.
#[derive(Clone)]
pub struct Caller {
    /// For events and records.
    pub name: String,
    /// The command as an operator signed it. `None` if it came by the local socket.
    pub signed: Option<Signed>,
}

type Run<T> = Box<dyn FnOnce() -> T + Send>;

/// A command that a service has accepted but not started, with the conditions for running it.
pub struct Handler {
    pub execution: Execution,
    /// Why the command may not come by the local socket, which commands its own node alone.
    pub beyond_this_node: Option<String>,
    /// A drained node refuses the command.
    pub is_refused_when_drained: bool,
    /// The command runs the caller's code, so the role `operator` is not enough.
    pub needs_launch_right: bool,
    /// Why this node's settings forbid the command, whoever gives it.
    pub denial: Option<Failure>,
    /// A streamed command is logged as an event only with this, since most only read. Any other
    /// command always is.
    pub is_audited: bool,
}

/// Where a command runs. The constructors of `Handler` describe each kind.
pub enum Execution {
    Immediate(Run<CommandResult>),
    Blocking {
        paths: Vec<String>,
        run: Run<CommandResult>,
    },
    Async(BoxFuture<'static, CommandResult>),
    Streamed(Run<Stream>),
}

impl Handler {
    /// Runs on the control thread, and so must not wait.
    pub fn immediate(run: impl FnOnce() -> CommandResult + Send + 'static) -> Self {
        Self::new(Execution::Immediate(Box::new(run)))
    }

    /// For a command that changes stored state, and returns once that is on disk. It runs on a
    /// thread of its own, and no other such command runs meanwhile.
    pub fn blocking(run: impl FnOnce() -> CommandResult + Send + 'static) -> Self {
        Self::blocking_on(Vec::new(), run)
    }

    /// As `blocking`, for a command that uses those paths under the data roots. If their mount
    /// hangs, the command times out without running.
    pub fn blocking_on(
        paths: Vec<String>,
        run: impl FnOnce() -> CommandResult + Send + 'static,
    ) -> Self {
        let run = Box::new(run);
        Self::new(Execution::Blocking { paths, run })
    }

    /// For a command that waits without blocking a thread.
    pub fn future(run: impl Future<Output = CommandResult> + Send + 'static) -> Self {
        Self::new(Execution::Async(run.boxed()))
    }

    /// For a command whose answer comes in parts.
    pub fn streamed(start: impl FnOnce() -> Stream + Send + 'static) -> Self {
        Self::new(Execution::Streamed(Box::new(start)))
    }

    /// Refuses the command on the local socket. `reason` completes the sentence "the socket of n0
    /// commands that node alone, …".
    pub fn beyond_this_node(self, reason: impl Into<Option<String>>) -> Self {
        Self {
            beyond_this_node: reason.into(),
            ..self
        }
    }

    /// Refuses the command while the node is drained.
    pub fn refused_when_drained(self) -> Self {
        Self {
            is_refused_when_drained: true,
            ..self
        }
    }

    fn new(execution: Execution) -> Self {
        Self {
            execution,
            beyond_this_node: None,
            is_refused_when_drained: false,
            needs_launch_right: false,
            denial: None,
            is_audited: false,
        }
    }
}
