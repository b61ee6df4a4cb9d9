//! The service for operators' commands about nodes themselves: draining, forgetting and revoking
//! them, reading their logs, and testing their links.

mod doctor;
mod introductions;
mod logs;
mod probes;

use std::sync::Arc;

use zwerm_core::cluster::NodeName;
use zwerm_proto::FailureKind;
use zwerm_proto::command::{Action, CommandResult, NodeAction};
use zwerm_proto::console::{ReplyPart, Request};

use self::introductions::Introductions;
use self::probes::Probes;
use super::framework::{Caller, Context, Handler, LocalSession, Service, Stream};
use crate::cluster::{Cluster, Observer};
use crate::node::supervisor::Workers;

pub struct NodeService {
    cluster: Arc<Cluster>,
    workers: Arc<Workers>,
    probes: Arc<Probes>,
}

pub fn start(context: &Context) -> Arc<NodeService> {
    Arc::new(NodeService {
        cluster: context.cluster.clone(),
        workers: context.workers.clone(),
        probes: Probes::new(context.cluster.clone(), context.bulk_runtime.clone()),
    })
}

impl Service for NodeService {
    fn command(self: Arc<Self>, action: Action, caller: Caller) -> Option<Handler> {
        Some(match action {
            Action::Node { action, node } => {
                let is_other = node != self.cluster.node.name;
                let beyond = is_other.then(|| format!("not {node}"));
                Handler::blocking(move || self.change_node(action, &node, &caller.name))
                    .beyond_this_node(beyond)
            }
            Action::Revoke { key } => Handler::blocking(move || self.revoke(&key, &caller))
                .beyond_this_node("and a revocation is the whole cluster's".to_owned()),
            Action::ProbeLinks { peers } => Handler::immediate(move || self.probes.start(peers)),
            Action::RunDoctor { peers } => Handler::streamed(move || {
                doctor::examine(self.cluster.clone(), self.workers.clone(), peers)
            }),
            _ => return None,
        })
    }

    fn local_session(self: Arc<Self>, _pid: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(Introductions {
            cluster: self.cluster.clone(),
        }))
    }

    fn query(self: Arc<Self>, request: &Request) -> Option<Stream> {
        match request {
            Request::Logs { level, follow, .. } => Some(logs::stream(*level, *follow)),
            Request::Holders => {
                let holders = self.cluster.roster.holders();
                Some(Stream::once(ReplyPart::Holders { holders }))
            }
            _ => None,
        }
    }
}

impl Observer for NodeService {
    fn announce(&self) {
        self.probes.announce();
    }

    fn forget(&self, node: &NodeName) {
        self.probes.forget(node);
    }
}

impl NodeService {
    /// Drains, resumes or forgets a node. It blocks until the record is on disk.
    fn change_node(&self, change: NodeAction, node: &NodeName, by: &str) -> CommandResult {
        let Cluster {
            roster,
            drains,
            health,
            records,
            ..
        } = &*self.cluster;
        let failed = |text: String| FailureKind::Failed.because(text);
        if !roster.nodes().contains(node) {
            return Err(failed(format!("there is no node {node}")));
        }
        let is_drained = drains.all().contains_key(node);
        let outcome = match change {
            NodeAction::Drain if is_drained => "was drained already",
            NodeAction::Drain => {
                drains.drain(node, by)?;
                "takes no new work"
            }
            NodeAction::Resume if is_drained => {
                drains.resume(node)?;
                "takes work again"
            }
            NodeAction::Resume => "was not drained",
            NodeAction::Forget if health.is_live(node) => {
                return Err(failed(format!("{node} is not down")).hint("stop its agent first"));
            }
            NodeAction::Forget => {
                if is_drained {
                    drains.resume(node)?;
                }
                records.remove_node(node)?;
                "is forgotten"
            }
        };
        Ok(format!("{node} {outcome}"))
    }

    fn revoke(&self, key: &str, caller: &Caller) -> CommandResult {
        let unsigned = || FailureKind::Denied.because("a revocation must be signed");
        self.cluster
            .records
            .revoke(key, caller.signed.as_ref().ok_or_else(unsigned)?)?;
        Ok(format!("revoked {key}"))
    }
}
