//! Connects stores to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::sync::Arc;

use zwerm_core::cluster::NodeId;
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::store::Status;
use zwerm_net::Channel;
use zwerm_proto::command::Action;
use zwerm_proto::peer::{Purpose, topic};

use super::context::Statuses;
use super::thread::HomeRequest;
use super::{StoreService, commands};
use crate::cluster::Observer;
use crate::services::framework::{Caller, Handler, Service};

impl Service for StoreService {
    fn command(self: Arc<Self>, action: Action, caller: Caller) -> Option<Handler> {
        commands::handler(self, action, caller)
    }

    /// A channel for a store whose home is elsewhere is closed, and its endpoint tries again.
    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        let Purpose::Store(hello) = purpose else {
            return Some(channel);
        };
        if let Some(home) = self.home(&hello.name, hello.id) {
            home.try_send(HomeRequest::Link(from.name.clone(), hello.resume, channel))
                .ok();
        }
        None
    }

    fn status(&self, state: &mut ClusterState) {
        state.stores = self.open_stores();
    }
}

impl Observer for StoreService {
    fn announce(&self) {
        let mut status = Status::default();
        for thread in self.threads.lock().values() {
            let Statuses { home, endpoint } = thread.status();
            status.homes.extend(home);
            status.endpoints.extend(endpoint);
        }
        self.cluster.announcements.announce(topic::STORES, &status);
    }

    fn records_changed(&self) {
        self.update_threads();
    }
}
