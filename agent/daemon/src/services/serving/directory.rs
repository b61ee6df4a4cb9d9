//! What all nodes have announced about serving, and the queries that routing and placement make of
//! it.

use std::collections::{BTreeMap, BTreeSet};

use zwerm_core::cluster::{ModelName, NodeId, NodeName, NodeState, ServerId, list};
use zwerm_core::serving::{Assignment, Placement, Server, Status, WeightsInfo};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, topic};
use zwerm_proto::{Failure, FailureKind};

use super::Serving;

/// The seconds from one node to another, until one of them has measured it.
const UNKNOWN_DELAY: f64 = 0.002;

pub type Fingerprints = BTreeMap<ServerId, WeightsInfo>;

/// The last serving announcements of the other nodes.
#[derive(Default)]
pub struct Directory {
    statuses: BTreeMap<NodeName, Status>,
    fingerprints: BTreeMap<NodeName, Fingerprints>,
}

impl Directory {
    pub fn forget(&mut self, node: &NodeName) {
        self.statuses.remove(node);
        self.fingerprints.remove(node);
    }

    /// Takes in an announcement. Returns whether it was about serving.
    pub fn learn(&mut self, announcement: &Announcement) -> bool {
        let node = announcement.author();
        match announcement.topic.as_str() {
            topic::SERVING => {
                let mut status: Status = Cbor.decode(&announcement.body).unwrap_or_default();
                (status.servers).retain(|server| server.id.node == node && server.is_sound());
                status.requests.clear();
                self.statuses.insert(node.name, status);
            }
            topic::FINGERPRINTS => {
                let fingerprints = Cbor.decode(&announcement.body).unwrap_or_default();
                self.fingerprints.insert(node.name, fingerprints);
            }
            _ => return false,
        }
        true
    }

    fn servers(&self) -> impl Iterator<Item = &Server> {
        self.statuses.values().flat_map(|status| &status.servers)
    }

    /// The nodes that serve any of those models.
    pub fn nodes_of(&self, models: &BTreeSet<ModelName>) -> BTreeSet<NodeName> {
        let servers = self.servers().filter(|s| models.contains(&s.model));
        servers.map(|server| server.node().clone()).collect()
    }
}

impl Serving {
    /// The health of one incarnation of a node. An earlier incarnation is down.
    pub(super) fn state_of(&self, node: &NodeId) -> NodeState {
        match self.cluster.health.of(&node.name) {
            Some(health) if health.incarnation == node.incarnation => health.state,
            Some(health) if health.incarnation > node.incarnation => NodeState::Down,
            _ if self.cluster.health.absence(&node.name).is_some() => NodeState::Down,
            _ => NodeState::Suspect,
        }
    }

    /// The model's servers on all nodes that are not down, this one included, ordered by id.
    pub(super) fn servers(&self, model: &ModelName) -> Vec<Server> {
        let directory = self.directory.lock();
        let mut servers: Vec<_> =
            (directory.servers().filter(|s| s.model == *model).cloned()).collect();
        drop(directory);
        servers.retain(|server| self.state_of(&server.id.node) != NodeState::Down);
        let local = self
            .local_servers()
            .into_iter()
            .map(|local_server| local_server.status());
        servers.extend(local.filter(|server| server.model == *model));
        servers.sort_by(|a, b| a.id.cmp(&b.id));
        servers
    }

    /// A server of the model that knows its shape: one that is serving, if any is.
    pub(super) fn reference_server(&self, model: &ModelName) -> Result<Server, Failure> {
        let servers = self
            .servers(model)
            .into_iter()
            .filter(|s| s.shape.is_some());
        let best = servers
            .min_by_key(|server| (!server.state.serves(), !server.state.serves_now_or_soon()));
        best.ok_or_else(|| {
            let mut models: BTreeSet<_> = self.served_models.lock().keys().cloned().collect();
            models.extend(self.directory.lock().servers().map(|s| s.model.clone()));
            let failure = FailureKind::Failed.because(format!("no server of {model} is up"));
            match models.is_empty() || models.contains(model) {
                true => failure.hint("see `zwerm serve status`, and `zwerm serve start`"),
                false => failure.hint(format!("the cluster serves {}", list(models))),
            }
        })
    }

    /// The fingerprint of that server's weights.
    pub(super) fn weights_of(&self, id: &ServerId) -> Option<WeightsInfo> {
        match self.local_server(id) {
            Some(local_server) => local_server.fingerprint().map(|(_, weights)| weights),
            None => {
                let directory = self.directory.lock();
                directory.fingerprints.get(&id.node.name)?.get(id).cloned()
            }
        }
    }

    /// The move that the model's placement leader has ordered for that server, if any.
    pub(super) fn assignment_for(&self, server: &Server, servers: &[Server]) -> Option<Assignment> {
        let leader = Placement::leader(servers)?;
        let is_for_server = |assignment: &&Assignment| {
            assignment.server == server.id && assignment.after == server.assignments
        };
        if *leader == self.cluster.node.name {
            let leader_state = self.leader_state.lock();
            leader_state.assignments.iter().find(is_for_server).cloned()
        } else {
            let directory = self.directory.lock();
            let assignments = &directory.statuses.get(leader)?.assignments;
            assignments.iter().find(is_for_server).cloned()
        }
    }

    /// A function that gives the one-way delay between two nodes, in seconds.
    pub(super) fn delays(&self) -> impl Fn(&NodeName, &NodeName) -> f64 + use<> {
        let directory = self.directory.lock();
        let statuses = directory.statuses.iter();
        let mut known: BTreeMap<_, _> = statuses
            .map(|(n, s)| (n.clone(), s.round_trips.clone()))
            .collect();
        known.insert(self.cluster.node.name.clone(), self.links.round_trips());
        move |from, to| {
            let measured = |a, b| Some(known.get(a)?.get(b)?.as_secs_f64() / 2.0);
            let delay = measured(from, to).or_else(|| measured(to, from));
            if from == to {
                0.0
            } else {
                delay.unwrap_or(UNKNOWN_DELAY)
            }
        }
    }
}
