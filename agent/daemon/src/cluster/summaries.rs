//! This node's own summary, and what is remembered from the summaries of all nodes.
//!
//! A *summary* is the announcement in which a node describes itself: its addresses, hardware
//! readings, traffic and faults.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use zwerm_core::cluster::{NodeId, NodeName, NodeSummary, Throughput, Traffic};

use super::addresses::MAX_ADDRESSES;
use super::observer::Observer;
use super::traffic::ThroughputHistories;
use crate::node::clock;
use crate::node::settings::Settings;

pub struct Summaries {
    own_summary: Mutex<OwnSummary>,
    /// The port to advertise with each address that a peer is seen to reach this machine at.
    /// `None` if the settings fix the address.
    discovered_port: Option<u16>,
    throughput: Mutex<ThroughputHistories>,
    /// The sequence number of each node's newest event.
    last_events: Mutex<BTreeMap<NodeName, u64>>,
}

struct OwnSummary {
    current: NodeSummary,
    /// `current` as it was when its times were last set.
    stamped: NodeSummary,
}

impl Summaries {
    pub fn new(settings: &Settings, listen: SocketAddr) -> Self {
        let bound_address = (!listen.ip().is_unspecified()).then(|| listen.to_string());
        let fixed_address = settings.advertise.clone().or(bound_address);
        let discovered_port = fixed_address.is_none().then_some(listen.port());
        let current = NodeSummary {
            addresses: fixed_address.into_iter().collect(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: zwerm_local::paths::host_name(),
            pid: std::process::id(),
            settings: settings.non_default(),
            ..NodeSummary::default()
        };
        let stamped = NodeSummary::default();
        Self {
            own_summary: Mutex::new(OwnSummary { current, stamped }),
            discovered_port,
            throughput: Mutex::default(),
            last_events: Mutex::default(),
        }
    }

    /// Reads or changes this node's summary.
    pub fn with_own<T>(&self, access: impl FnOnce(&mut NodeSummary) -> T) -> T {
        access(&mut self.own_summary.lock().current)
    }

    /// This node's summary, to announce. Its times are renewed only if something else has
    /// changed, so that the passing of time alone causes no announcement.
    pub fn stamp_own(&self) -> NodeSummary {
        let OwnSummary { current, stamped } = &mut *self.own_summary.lock();
        if current != stamped {
            current.uptime = clock::uptime();
            current.unix_ms = Some(jiff::Timestamp::now().as_millisecond());
            *stamped = current.clone();
        }
        current.clone()
    }

    /// Advertises an address that a peer has reached this machine at. Returns whether it is new.
    pub fn add_own_address(&self, ip: IpAddr) -> bool {
        let Some(port) = self.discovered_port else {
            return false;
        };
        let address = SocketAddr::new(ip, port).to_string();
        let addresses = &mut self.own_summary.lock().current.addresses;
        let is_useful = !ip.is_loopback() || addresses.is_empty();
        if !is_useful || addresses.contains(&address) {
            return false;
        }
        addresses.insert(0, address);
        // A peer keeps one more: the address that it has seen this node at.
        addresses.truncate(MAX_ADDRESSES - 1);
        true
    }

    /// Keeps two things from a node's summary: its traffic, and the number of its newest event.
    pub fn record(&self, node: &NodeId, summary: &NodeSummary) {
        if let Some(traffic) = &summary.traffic {
            self.record_traffic(node, traffic);
        }
        self.last_events
            .lock()
            .insert(node.name.clone(), summary.last_event);
    }

    pub fn record_traffic(&self, node: &NodeId, traffic: &Traffic) {
        self.throughput.lock().record(node, traffic);
    }

    pub fn throughput(&self, node: &NodeName) -> Throughput {
        self.throughput.lock().of(node)
    }

    /// The sequence number of another node's newest event.
    pub fn last_event(&self, node: &NodeName) -> u64 {
        self.last_events.lock().get(node).copied().unwrap_or(0)
    }
}

impl Observer for Summaries {
    fn forget(&self, node: &NodeName) {
        self.throughput.lock().forget(node);
        self.last_events.lock().remove(node);
    }
}
