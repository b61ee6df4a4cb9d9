//! Connects sharing to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zwerm_core::cluster::{HealthChange, NodeId, NodeName, RecordKey, RecordVersion};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::sharing::{RunInfo, Status};
use zwerm_net::Channel;
use zwerm_proto::command::Action;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Purpose, ServiceMessage, topic};

use super::trainer::TrainerSession;
use super::{SharingService, commands};
use crate::cluster::Observer;
use crate::node::clock;
use crate::services::framework::{Caller, Handler, LocalSession, Service};

impl Service for SharingService {
    fn command(self: Arc<Self>, action: Action, caller: Caller) -> Option<Handler> {
        commands::handler(self, action, caller)
    }

    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        let Purpose::Share(request) = purpose else {
            return Some(channel);
        };
        self.serve_pull(from, request.clone(), channel);
        None
    }

    fn receive(&self, from: &NodeId, messages: &mut Vec<ServiceMessage>) {
        for message in
            messages.extract_if(.., |message| matches!(message, ServiceMessage::Sharing(_)))
        {
            if let ServiceMessage::Sharing(message) = message {
                self.drive_machine(|machine, now| machine.receive(now, from, message));
            }
        }
    }

    fn local_session(self: Arc<Self>, pid: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(TrainerSession::new(self, pid)))
    }

    fn status(&self, state: &mut ClusterState) {
        state.graphs = self.graphs.all();
        state.spreads = self.spreads.all();
    }
}

impl Observer for SharingService {
    fn announce(&self) {
        let announcements = &self.cluster.announcements;
        let now = clock::now();
        let saved = self.graphs.recently_saved();
        let sketches = {
            let state = &mut *self.state.lock();
            let status = Status {
                runs: state.machine.status(now),
                saved,
            };
            announcements.announce(topic::SHARING_MEMBERS, &state.machine.infos());
            announcements.announce(topic::SHARING, &status);
            state.sketches_if_due(now, &status)
        };
        if let Some(sketches) = sketches {
            announcements.announce(topic::SKETCHES, &sketches);
            self.spreads.update(&self.cluster);
        }
    }

    fn announced(&self, announcement: &Announcement) {
        if announcement.topic == topic::SHARING_MEMBERS
            && let Ok(runs) = Cbor.decode::<Vec<RunInfo>>(&announcement.body)
        {
            let node = announcement.author();
            if !runs.is_empty() {
                self.cluster.health.expect(&node);
            }
            self.drive_machine(|machine, now| machine.infos_changed(now, &node, runs));
        }
    }

    fn health_changed(&self, change: &HealthChange) {
        self.drive_machine(|machine, now| machine.health_changed(now, change));
    }

    fn records_changed(&self) {
        for (run, graph) in self.graphs.refresh() {
            self.drive_machine(|machine, now| machine.graph_changed(now, &run, graph));
        }
    }

    fn records_saved(&self, versions: &BTreeMap<RecordKey, RecordVersion>) {
        if self.graphs.mark_saved(versions) {
            self.cluster.announcements.announce_soon();
        }
    }

    fn forget(&self, node: &NodeName) {
        self.drive_machine(|machine, now| machine.forget(now, node));
    }

    fn collaborators(&self) -> BTreeSet<NodeName> {
        self.state.lock().machine.run_peers()
    }
}
