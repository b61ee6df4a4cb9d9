//! Operations: from what an operator wants ("cancel this run's steps") to the request for each
//! agent. The shell and the UI's keys share this path.
//!
//! Start at the trait `Operation`.

mod planner;
mod shell_line;

use clap::Args;
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{JobId, NodeId, list};
use zwerm_proto::Failure;
use zwerm_proto::command::Action;

pub use self::planner::{Permission, Planner, find_node, live_node_id, read_only_denial};
pub use self::shell_line::{serialize_duration, serialize_size};

/// A command that both the command line and a key of the UI can give. It is implemented by the
/// struct of the command's arguments.
///
/// The struct's fields must serialize under their own names, to values that its clap arguments
/// accept. [`Operation::shell_line`] relies on that.
pub trait Operation: Args + Serialize {
    /// The command's words after `zwerm`, such as `"step cancel"`.
    const COMMAND: &str;

    /// Chooses the agents, and what each is asked to do.
    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure>;

    /// The line that does the same in a shell.
    fn shell_line(&self) -> String {
        let arguments = Self::augment_args(clap::Command::new("zwerm"));
        shell_line::derive(Self::COMMAND, &arguments, &json!(self))
    }
}

/// What one agent is asked to do.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentRequest {
    pub target: NodeId,
    pub action: Action,
}

/// The same action for every target.
pub fn to_each(targets: Vec<NodeId>, action: &Action) -> Vec<AgentRequest> {
    let request = |target| AgentRequest {
        target,
        action: action.clone(),
    };
    targets.into_iter().map(request).collect()
}

/// The requests' nodes in words, such as `n0 and n1`.
pub fn target_names(requests: &[AgentRequest]) -> String {
    list(requests.iter().map(|request| &request.target.name))
}

/// A random id, such as `shuffle-0c1f52a9`.
pub fn new_job_id(kind: &str) -> JobId {
    let id = format!("{kind}-{:08x}", rand::random::<u32>());
    id.parse().expect("a word and hexadecimal digits")
}
