//! Chooses the nodes that an operation goes to, and checks that this console may command them.
//!
//! Start at `Planner::targets`. This has nothing to do with the planner that places a model's
//! blocks.

use std::collections::BTreeSet;
use std::fmt;

use zwerm_core::cluster::{NodeId, NodeName, NodeState, Role, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_proto::{Failure, FailureKind};

/// What a console may command. The agents enforce it; checking it here only fails sooner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permission {
    /// The role in the context's credential.
    Role(Role),
    /// Through an agent's local socket, only that agent's node.
    OwnNode,
    /// Under `--read-only`: queries are sent, and nothing else.
    ReadOnly,
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role(role) => role.fmt(f),
            Self::OwnNode => f.write_str("local socket"),
            Self::ReadOnly => f.write_str("read-only"),
        }
    }
}

/// The failure of whatever `--read-only` forbids.
pub fn read_only_denial() -> Failure {
    FailureKind::Denied.because("denied: this console is read-only")
}

/// Turns node names into targets. A target is one incarnation of an agent, as this cluster state
/// shows it, so a late request cannot hit an agent that has restarted since.
pub struct Planner<'a> {
    pub cluster_state: &'a ClusterState,
    permission: Permission,
}

impl<'a> Planner<'a> {
    /// Makes a planner for an operation that changes something. Fails if this console may only
    /// watch.
    pub fn for_change(
        cluster_state: &'a ClusterState,
        permission: Permission,
    ) -> Result<Self, Failure> {
        if permission == Permission::ReadOnly {
            return Err(read_only_denial());
        }
        Self::for_query(cluster_state, permission)
    }

    /// Makes a planner for an operation that only reads, which `--read-only` allows. Fails for a
    /// role that may not command.
    pub fn for_query(
        cluster_state: &'a ClusterState,
        permission: Permission,
    ) -> Result<Self, Failure> {
        if let Permission::Role(role @ (Role::Viewer | Role::Node)) = permission {
            let text = format!("denied: the role {role} may watch, and not command");
            let hint = "ask for a token from `zwerm cluster invite --role operator`";
            return Err(FailureKind::Denied.because(text).hint(hint));
        }
        Ok(Self {
            cluster_state,
            permission,
        })
    }

    /// A planner that chooses among all nodes, including the nodes that this console may not
    /// command.
    pub fn unrestricted(&self) -> Self {
        Self {
            cluster_state: self.cluster_state,
            permission: Permission::Role(Role::Operator),
        }
    }

    pub fn may_command(&self, node: &NodeName) -> bool {
        self.permission != Permission::OwnNode || *node == self.cluster_state.via
    }

    /// Fails unless this console may command that node.
    pub fn check_node(&self, node: &NodeName) -> Result<(), Failure> {
        if self.may_command(node) {
            return Ok(());
        }
        Err(self.socket_denial(&format!("not {node}")))
    }

    /// Fails on a local socket. `setting` names what would be changed, such as `a graph`.
    pub fn check_whole_cluster(&self, setting: &str) -> Result<(), Failure> {
        if self.permission != Permission::OwnNode {
            return Ok(());
        }
        Err(self.socket_denial(&format!("and {setting} is the whole cluster's")))
    }

    /// The target for a named node. Fails if the node is down, or this console may not command it.
    pub fn target(&self, node: &NodeName) -> Result<NodeId, Failure> {
        self.check_node(node)?;
        live_node_id(self.cluster_state, node)
    }

    /// The agent that this console is connected to, for a request that any agent can carry out.
    pub fn any_target(&self) -> Result<NodeId, Failure> {
        self.target(&self.cluster_state.via)
    }

    /// The named nodes, sorted. If none is named: all that are up, and that this console may
    /// command.
    pub fn targets(&self, named: &[NodeName]) -> Result<Vec<NodeId>, Failure> {
        for node in named {
            self.check_node(node)?;
        }
        let mut names: BTreeSet<_> = named.iter().collect();
        if names.is_empty() {
            let up = self.cluster_state.up().map(|node| &node.name);
            names.extend(up.filter(|node| self.may_command(node)));
        }
        names.into_iter().map(|name| self.target(name)).collect()
    }

    /// As [`Self::targets`], without the drained nodes. A drained node that is named stays in, so
    /// that its agent refuses the work and says why.
    pub fn targets_for_new_work(&self, named: &[NodeName]) -> Result<Vec<NodeId>, Failure> {
        let mut targets = self.targets(named)?;
        if named.is_empty() {
            targets.retain(|node| !self.cluster_state.drains.contains_key(&node.name));
        }
        if targets.is_empty() {
            return Err(FailureKind::Failed
                .because("every node that is up is drained")
                .hint("`zwerm node resume NODE` takes one back"));
        }
        Ok(targets)
    }

    fn socket_denial(&self, detail: &str) -> Failure {
        let own_node = &self.cluster_state.via;
        let text = format!("the socket of {own_node} commands that node alone, {detail}");
        FailureKind::Denied
            .because(text)
            .hint("use an operator's --context")
    }
}

/// Looks a node up, or fails with the names that exist.
pub fn find_node<'a>(
    cluster_state: &'a ClusterState,
    name: &NodeName,
) -> Result<&'a NodeInfo, Failure> {
    cluster_state.node(name).ok_or_else(|| {
        let failure = FailureKind::Failed.because(format!("there is no node {name}"));
        failure.hint(format!(
            "the nodes are {}",
            list(cluster_state.nodes.iter().map(|node| &node.name))
        ))
    })
}

/// The id of a node's present agent. Fails if the node is unknown or down.
pub fn live_node_id(cluster_state: &ClusterState, name: &NodeName) -> Result<NodeId, Failure> {
    let node = find_node(cluster_state, name)?;
    let id = node.id().filter(|_| node.state != NodeState::Down);
    id.ok_or_else(|| {
        FailureKind::Unreachable
            .because(format!("{name} is down"))
            .hint("`zwerm why` says what became of it")
    })
}
