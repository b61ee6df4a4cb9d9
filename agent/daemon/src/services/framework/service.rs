//! The trait that every service implements.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_core::cluster::NodeId;
use zwerm_core::diagnosis::ClusterState;
use zwerm_net::Channel;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::console::Request;
use zwerm_proto::peer::{Purpose, ServiceMessage};

use super::command::{Caller, Handler};
use super::local_session::LocalSession;
use super::stream::Stream;
use crate::cluster::Observer;

/// A feature of the agent, such as training or serving. The API and the agent call these hooks,
/// whose defaults do nothing. A service announces its status, and hears of changes in the cluster,
/// through the hooks of [`Observer`].
pub trait Service: Observer {
    /// How to carry out an operator's command, or `None` if it is not for this service. The
    /// command may still be refused, so nothing may happen before the handler runs.
    fn command(self: Arc<Self>, _action: Action, _caller: Caller) -> Option<Handler> {
        None
    }

    /// Answers a console's question that needs no operator's role, or returns `None`.
    fn query(self: Arc<Self>, _request: &Request) -> Option<Stream> {
        None
    }

    /// Takes a channel that another node has opened, or returns it if it is for another service.
    fn accept(
        self: Arc<Self>,
        _from: &NodeId,
        _purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        Some(channel)
    }

    /// Takes this service's messages out of a batch from another node.
    fn receive(&self, _from: &NodeId, _messages: &mut Vec<ServiceMessage>) {}

    /// This service's state for a new connection to the local socket, from the process `pid`.
    fn local_session(self: Arc<Self>, _pid: Option<i32>) -> Option<Box<dyn LocalSession>> {
        None
    }

    /// Adds this service's cluster-wide data, such as graphs, to a console's cluster state.
    fn status(&self, _state: &mut ClusterState) {}

    /// The node is drained: wind down the work that the agent runs itself, and remember it.
    fn drain(self: Arc<Self>) {}

    /// The agent has started, or the drain is over: restart the remembered work. Returns what
    /// could not be restarted. It runs on a blocking thread.
    fn resume(self: Arc<Self>) -> Vec<Failure> {
        Vec::new()
    }

    /// The agent is stopping: finish what is under way. Peers and trainers are still served.
    fn stop(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async {}.boxed()
    }

    /// The agent is about to exit: write what is not on disk yet.
    fn save(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async {}.boxed()
    }
}
