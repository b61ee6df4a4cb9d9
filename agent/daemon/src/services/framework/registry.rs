//! `Services`, the list of running services. Each method passes a request or an event to them, so
//! that the API need not know any service.

use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::{Level, NodeId};
use zwerm_core::diagnosis::ClusterState;
use zwerm_net::Channel;
use zwerm_proto::command::Action;
use zwerm_proto::console::Request;
use zwerm_proto::peer::{Purpose, ServiceMessage};

use super::command::{Caller, Handler};
use super::context::Context;
use super::local_session::LocalSession;
use super::round_log::RoundLog;
use super::service::Service;
use super::stream::Stream;
use crate::cluster::{Cluster, Observer};
use crate::node::events::EventLog;

#[derive(Clone)]
pub struct Services {
    all: Arc<[Arc<dyn Service>]>,
    round_log: Arc<RoundLog>,
}

impl Services {
    pub fn new(context: &Context, all: Vec<Arc<dyn Service>>) -> Self {
        Self {
            all: all.into(),
            round_log: context.round_log.clone(),
        }
    }

    /// The services and the round log, which must be told of changes in the cluster.
    pub fn observers(&self) -> Vec<Arc<dyn Observer>> {
        let services = self.each().map(|service| service as Arc<dyn Observer>);
        services.chain([self.round_log.clone() as _]).collect()
    }

    pub fn command(&self, action: &Action, caller: &Caller) -> Option<Handler> {
        self.each()
            .find_map(|service| service.command(action.clone(), caller.clone()))
    }

    pub fn query(&self, request: &Request) -> Option<Stream> {
        self.each().find_map(|service| service.query(request))
    }

    /// Offers a channel to each service in turn, and closes it if none takes it.
    pub fn accept(&self, from: &NodeId, purpose: &Purpose, channel: Channel) {
        self.each().try_fold(channel, |channel, service| {
            service.accept(from, purpose, channel)
        });
    }

    pub fn receive(&self, from: &NodeId, mut messages: Vec<ServiceMessage>) {
        for service in self.all.iter() {
            service.receive(from, &mut messages);
        }
    }

    pub fn local_sessions(&self, pid: Option<i32>) -> Vec<Box<dyn LocalSession>> {
        self.each()
            .filter_map(|service| service.local_session(pid))
            .collect()
    }

    pub fn status(&self, state: &mut ClusterState) {
        for service in self.all.iter() {
            service.status(state);
        }
    }

    /// Calls [`Service::drain`] or [`Service::resume`] now, and whenever the node's state changes.
    pub async fn follow_drains(self, cluster: Arc<Cluster>) {
        let mut changes = cluster.drains.subscribe();
        let mut was_drained = false;
        loop {
            let is_drained = *changes.borrow_and_update();
            if is_drained != was_drained {
                log_drain(&cluster, is_drained);
                was_drained = is_drained;
            }
            if is_drained {
                self.each().for_each(Service::drain);
            } else {
                let services = self.clone();
                let events = cluster.events.clone();
                tokio::task::spawn_blocking(move || services.resume(&events))
                    .await
                    .ok();
            }
            changes.changed().await.ok();
        }
    }

    pub async fn stop(&self) {
        join_all(self.each().map(Service::stop)).await;
    }

    pub async fn save(&self) {
        join_all(self.each().map(Service::save)).await;
    }

    fn resume(&self, events: &EventLog) {
        for failure in self.each().flat_map(Service::resume) {
            let text =
                format!("work from before the drain or the restart cannot be taken up: {failure}");
            events.log(Level::Error, "resume_failed", text);
        }
    }

    fn each(&self) -> impl Iterator<Item = Arc<dyn Service>> {
        self.all.iter().cloned()
    }
}

fn log_drain(cluster: &Cluster, is_drained: bool) {
    let (kind, state) = match is_drained {
        true => ("drained", "is drained: it finishes what is under way"),
        false => ("resumed", "takes work again"),
    };
    cluster
        .events
        .log(Level::Info, kind, format!("{} {state}", cluster.node.name));
}
