//! Connects averaging to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_core::averaging::MemberList;
use zwerm_core::cluster::{HealthChange, NodeId, NodeName};
use zwerm_net::Channel;
use zwerm_proto::command::Action;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Purpose, ServiceMessage, topic};

use super::pipes::Pipe;
use super::trainer::TrainerSession;
use super::{AveragingService, commands};
use crate::cluster::Observer;
use crate::node::clock;
use crate::services::framework::{Caller, Handler, LocalSession, Service};

impl Service for AveragingService {
    fn command(self: Arc<Self>, action: Action, caller: Caller) -> Option<Handler> {
        commands::handler(self, action, caller)
    }

    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        let Purpose::Part(header) = purpose else {
            return Some(channel);
        };
        self.pipes
            .deliver(from.clone(), header.clone(), Pipe::Lane(Box::new(channel)));
        None
    }

    fn receive(&self, from: &NodeId, messages: &mut Vec<ServiceMessage>) {
        let mut for_averaging = Vec::new();
        for message in std::mem::take(messages) {
            match message {
                ServiceMessage::Averaging(message) => for_averaging.push(message),
                other => messages.push(other),
            }
        }
        if !for_averaging.is_empty() {
            self.drive_machine(|machine, now| machine.receive_all(now, from, for_averaging));
            self.announce_progress();
        }
    }

    fn local_session(self: Arc<Self>, pid: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(TrainerSession::new(self, pid)))
    }

    fn stop(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async move { self.detach_all().await }.boxed()
    }
}

impl Observer for AveragingService {
    fn announce(&self) {
        self.pipes.remove_expired();
        let machine = &self.state.lock().machine;
        let announcements = &self.cluster.announcements;
        announcements.announce(topic::MEMBERS, &machine.member_list());
        announcements.announce(topic::AVERAGING, &machine.status(clock::now()));
    }

    fn announced(&self, announcement: &Announcement) {
        if announcement.topic == topic::MEMBERS
            && let Ok(members) = Cbor.decode::<MemberList>(&announcement.body)
        {
            let node = announcement.author();
            if !members.infos.is_empty() {
                self.cluster.health.expect(&node);
            }
            self.drive_machine(|machine, now| machine.member_list_changed(now, &node, members));
        }
    }

    fn health_changed(&self, change: &HealthChange) {
        self.drive_machine(|machine, now| machine.health_changed(now, change));
    }

    fn forget(&self, node: &NodeName) {
        self.drive_machine(|machine, _| machine.forget(node));
    }

    fn collaborators(&self) -> BTreeSet<NodeName> {
        let machine = &self.state.lock().machine;
        machine
            .run_peers()
            .map(|member| member.id.node.name.clone())
            .collect()
    }
}
