//! Connects serving to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::collections::BTreeSet;
use std::sync::Arc;

use zwerm_core::cluster::{HealthChange, NodeId, NodeName};
use zwerm_core::serving::Status;
use zwerm_net::Channel;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::peer::{Announcement, Purpose, topic};

use super::directory::Fingerprints;
use super::entry::ScriptSession;
use super::placement::LeaderState;
use super::{Serving, commands};
use crate::cluster::Observer;
use crate::services::framework::{Caller, Handler, LocalSession, Service};

impl Service for Serving {
    fn command(self: Arc<Self>, action: Action, _: Caller) -> Option<Handler> {
        commands::handler(self, action)
    }

    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        match purpose {
            Purpose::Hop(opening) => self.accept_hop(from, (**opening).clone(), channel),
            Purpose::Feed { session } => self.accept_feed(session, channel),
            _ => return Some(channel),
        }
        None
    }

    fn local_session(self: Arc<Self>, _: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(ScriptSession::new(self)))
    }

    fn drain(self: Arc<Self>) {
        self.suspend_all();
    }

    fn resume(self: Arc<Self>) -> Vec<Failure> {
        self.resume_all()
    }
}

impl Observer for Serving {
    fn announce(&self) {
        let local_servers = self.local_servers();
        let LeaderState {
            assignments,
            answered,
        } = self.leader_state.lock().clone();
        let (requests, rates) = self.entry.requests.status();
        let fingerprints: Fingerprints = local_servers
            .iter()
            .filter_map(|local_server| local_server.fingerprint())
            .collect();
        let fallbacks = local_servers
            .iter()
            .filter_map(|local_server| local_server.fallback());
        let status = Status {
            servers: local_servers
                .iter()
                .map(|local_server| local_server.status())
                .collect(),
            requests,
            rates,
            endpoints: self.endpoints.status(),
            round_trips: self.links.round_trips(),
            assignments,
            answered,
            failing: self.failing_models(),
            fallbacks: fallbacks.chain(self.head_fallbacks()).collect(),
        };
        self.cluster
            .announcements
            .announce(topic::FINGERPRINTS, &fingerprints);
        self.cluster.announcements.announce(topic::SERVING, &status);
    }

    fn announced(&self, announcement: &Announcement) {
        if self.directory.lock().learn(announcement) {
            self.changed.send_replace(());
        }
    }

    fn health_changed(&self, _: &HealthChange) {
        self.changed.send_replace(());
    }

    fn forget(&self, node: &NodeName) {
        self.directory.lock().forget(node);
        self.changed.send_replace(());
    }

    fn collaborators(&self) -> BTreeSet<NodeName> {
        let mut models = self.entry.models();
        models.extend(self.served_models.lock().keys().cloned());
        self.directory.lock().nodes_of(&models)
    }
}
