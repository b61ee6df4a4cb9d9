//! A view of the served models in the cluster state, each with its servers, capacities and
//! requests.
//!
//! Start at [`ServedModel`], which [`ClusterState::model`] builds.

use std::collections::BTreeSet;

use super::ClusterState;
use crate::cluster::{ModelName, NodeName, NodeState};
use crate::serving::{Blocks, Endpoint, Failing, Request, Server, ServerState, Shape};

/// One served model.
pub struct ServedModel<'a> {
    pub name: &'a ModelName,
    /// The servers, in the order of their spans. A server whose node is down is offline.
    pub servers: Vec<Server>,
    /// The requests, with those under way first.
    pub requests: Vec<&'a Request>,
    pub endpoints: Vec<(&'a NodeName, &'a Endpoint)>,
    /// The entry nodes on which the model's requests fail.
    pub failing: Vec<(&'a NodeName, &'a Failing)>,
    /// The tokens generated a second.
    pub rate: f64,
}

impl ClusterState {
    pub fn models(&self) -> Vec<ServedModel<'_>> {
        let servers = self.nodes.iter().flat_map(|node| &node.serving.servers);
        let endpoints = self.live().flat_map(|node| &node.serving.endpoints);
        let names = servers.map(|s| &s.model).chain(endpoints.map(|e| &e.model));
        let names: BTreeSet<_> = names.collect();
        names.into_iter().map(|name| self.model(name)).collect()
    }

    pub fn model<'a>(&'a self, name: &'a ModelName) -> ServedModel<'a> {
        let mut servers = Vec::new();
        for node in &self.nodes {
            // A peer may announce any figures. `is_sound` leaves out a server whose shape, spans or
            // speeds are out of range, as placement and routing do.
            let own = node
                .serving
                .servers
                .iter()
                .filter(|s| s.model == *name && s.is_sound());
            servers.extend(own.map(|server| match node.state {
                NodeState::Down => Server {
                    state: ServerState::Offline,
                    requests: 0,
                    rate: 0.0,
                    ..server.clone()
                },
                _ => server.clone(),
            }));
        }
        servers.sort_by_key(|server| (server.place().is_none(), server.place()));
        let requests = self
            .live()
            .flat_map(|node| node.serving.requests.iter().rev());
        let mut requests: Vec<_> = requests.filter(|r| r.model == *name).collect();
        requests.sort_by_key(|request| request.ending.is_some());
        let endpoints = self
            .live()
            .flat_map(|n| n.serving.endpoints.iter().map(|e| (&n.name, e)));
        ServedModel {
            name,
            servers,
            requests,
            endpoints: endpoints.filter(|(_, e)| e.model == *name).collect(),
            failing: (self
                .live()
                .filter_map(|n| Some((&n.name, n.serving.failing.get(name)?))))
            .collect(),
            rate: (self.live().filter_map(|n| n.serving.rates.get(name))).fold(0.0, |a, b| a + b),
        }
    }
}

impl ServedModel<'_> {
    /// The model's dimensions, once a server knows them. A server that takes requests is preferred.
    pub fn shape(&self) -> Option<&Shape> {
        let known = self.servers.iter().filter(|server| server.shape.is_some());
        known.min_by_key(|s| !s.state.serves())?.shape.as_ref()
    }

    /// The capacity of each block in tokens a second, from the servers that take requests.
    pub fn capacities(&self) -> Vec<f64> {
        let capacity = |block| {
            let holders = self
                .servers
                .iter()
                .filter(|s| s.served_spans().any(|span| span.has(block)));
            holders.fold(0.0, |sum, server| sum + server.throughput())
        };
        (0..self.shape().map_or(0, |shape| shape.blocks))
            .map(capacity)
            .collect()
    }

    /// The least capacity, and the blocks that have it.
    pub fn bottleneck(&self) -> (f64, Vec<Blocks>) {
        let capacities = self.capacities();
        let least = capacities.iter().copied().reduce(f64::min).unwrap_or(0.0);
        (
            least,
            Blocks::at(0, capacities.len()).runs(|block| capacities[block] <= least),
        )
    }

    /// The spans that no server serves.
    pub fn holes(&self) -> Vec<Blocks> {
        let (least, blocks) = self.bottleneck();
        if least > 0.0 { Vec::new() } else { blocks }
    }

    /// Whether every block has a server that takes requests.
    pub fn is_complete(&self) -> bool {
        self.bottleneck().0 > 0.0
    }
}
