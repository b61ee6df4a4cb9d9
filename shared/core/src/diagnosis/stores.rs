//! A view of each store in the cluster state, and findings about stores.
//!
//! [`StoreInfo`] is the view, and [`findings_of`] diagnoses one store.

use core::net::SocketAddr;

use super::findings::{Finding, FindingKind, GRAVE_WAIT, LONG_WAIT, Severity};
use super::{ClusterState, NodeInfo, Remedy};
use crate::cluster::{Duration, NodeName, NodeState, StoreName, count, list};
use crate::store::{Contents, EndpointStatus, HomeStatus, StoreRecord, WaitGroup};

/// One store, with the status of its home and its endpoints.
pub struct StoreInfo<'a> {
    pub record: &'a StoreRecord,
    /// The home's status, or `None` if the home is down or has not announced the store yet.
    pub home: Option<&'a HomeStatus>,
    pub is_home_down: bool,
    /// How long ago `home` was true.
    pub age: Duration,
    pub endpoints: Vec<StoreEndpoint<'a>>,
}

/// One node's endpoint of a store.
pub struct StoreEndpoint<'a> {
    pub node: &'a NodeInfo,
    pub status: Option<&'a EndpointStatus>,
    /// Where clients on that node connect. If the store has a fixed port, agents on one machine
    /// share the endpoint that got it.
    pub address: Option<SocketAddr>,
}

impl StoreEndpoint<'_> {
    /// Why the endpoint has no address.
    pub fn trouble(&self) -> Option<&str> {
        match self.status {
            _ if self.address.is_some() => None,
            None if self.node.state == NodeState::Down => Some("its node is down"),
            status => Some(
                status
                    .and_then(|status| status.fault.as_deref())
                    .unwrap_or("it is starting"),
            ),
        }
    }
}

impl<'a> StoreInfo<'a> {
    pub fn contents(&self) -> Option<&'a Contents> {
        self.home.map(|home| &home.contents)
    }

    /// Why the store is not answering.
    pub fn trouble(&self) -> Option<String> {
        let node = &self.record.spec.home;
        match self.home {
            Some(home) => home.fault.as_ref().map(|fault| format!("{node} {fault}")),
            None if self.is_home_down => Some(format!("its home {node} is down")),
            None => Some(format!("{node} is starting it")),
        }
    }
}

impl ClusterState {
    pub fn store(&self, name: &StoreName) -> Option<StoreInfo<'_>> {
        let record = self
            .stores
            .iter()
            .find(|record| record.spec.name == *name)?;
        Some(self.store_of(record))
    }

    pub fn all_stores(&self) -> Vec<StoreInfo<'_>> {
        self.stores
            .iter()
            .map(|record| self.store_of(record))
            .collect()
    }

    /// The stores whose home is `node`.
    pub fn stores_at(&self, node: &NodeName) -> Vec<&StoreName> {
        let specs = self.stores.iter().map(|record| &record.spec);
        let homed = specs.filter(|spec| spec.home == *node);
        homed.map(|spec| &spec.name).collect()
    }

    fn store_of<'a>(&'a self, record: &'a StoreRecord) -> StoreInfo<'a> {
        let status = |node: &'a NodeInfo| {
            let found = node
                .store
                .endpoints
                .iter()
                .find(|endpoint| endpoint.store == record.id);
            found.filter(|_| node.state != NodeState::Down)
        };
        let host = |node: &'a NodeInfo| node.summary.as_ref().map(|summary| &summary.host);
        let endpoint = |node| {
            let shared = || {
                self.nodes
                    .iter()
                    .filter(|other| host(other) == host(node))
                    .find_map(|other| status(other)?.port)
            };
            let may_share = |own: &EndpointStatus| own.is_port_taken && record.spec.port != 0;
            let port =
                status(node).and_then(|own| own.port.or_else(|| may_share(own).then(shared)?));
            StoreEndpoint {
                node,
                status: status(node),
                address: port.map(|port| SocketAddr::new(record.spec.address, port)),
            }
        };
        let home = self.live().find(|node| node.name == record.spec.home);
        StoreInfo {
            record,
            home: home
                .and_then(|node| node.store.homes.iter().find(|home| home.store == record.id)),
            is_home_down: home.is_none(),
            age: home.map_or(Duration::ZERO, |node| node.store_age),
            endpoints: self
                .nodes
                .iter()
                .filter(|node| record.spec.is_on(&node.name))
                .map(endpoint)
                .collect(),
        }
    }
}

impl WaitGroup {
    /// Describes who has yet to arrive, with their processes where these are known.
    pub fn latecomers(&self) -> String {
        let describe = |node: &NodeName| {
            let mut there = self
                .absent
                .iter()
                .filter(|absentee| absentee.node == *node && absentee.process.pid.is_some());
            match (there.next(), there.count()) {
                (None, _) => node.to_string(),
                (Some(first), 0) => format!("{node} ({})", first.process),
                (Some(first), more) => format!("{node} ({}, and {more} more)", first.process),
            }
        };
        match self.missing.is_empty() {
            true => "a process that has not connected".to_owned(),
            false => list(self.missing.iter().map(describe)),
        }
    }

    /// How many have arrived, as text: `2 of 4` at a barrier, or just `2`.
    pub fn tally(&self) -> String {
        self.size.map_or(self.arrived.to_string(), |size| {
            format!("{} of {size}", self.arrived)
        })
    }
}

pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    cluster.all_stores().iter().flat_map(findings_of).collect()
}

/// The findings about one store: its home, its endpoints, its longest wait, and keys that an
/// earlier job left.
fn findings_of(store: &StoreInfo) -> Vec<Finding> {
    let mut findings = Vec::from_iter(home_unavailable(store));
    for endpoint in &store.endpoints {
        findings.extend(endpoint_unavailable(store, endpoint));
        findings.extend(client_refused(store, endpoint));
    }
    findings.extend(long_wait(store));
    findings.extend(leftover_used(store));
    findings
}

/// Starts a finding with the store's name, figures and actions. `about` ends the finding's id.
fn store_finding(
    store: &StoreInfo,
    about: &str,
    kind: FindingKind,
    text: String,
    remedy: String,
) -> Finding {
    let name = &store.record.spec.name;
    let id = format!("store:{name}:{about}");
    let text = format!("store {name} {text}");
    let facts = store.contents().map(|contents| {
        let keys = count(contents.keys, "key");
        let clients = count(contents.clients, "client");
        format!(
            "it has {keys} and {clients}, of which {} wait",
            contents.waiting
        )
    });
    let reset = Remedy::ResetStore(name.clone());
    let close = Remedy::CloseStore(name.clone());
    let actions = match (about, store.trouble()) {
        (_, None) => vec![Remedy::ShowStore(name.clone())],
        ("home", _) if !store.is_home_down => vec![reset, close],
        _ => Vec::new(),
    };
    Finding::new(id, kind, text, remedy)
        .with_remedies(actions)
        .with_evidence(facts)
}

/// The finding for a store whose home is down or has a fault.
fn home_unavailable(store: &StoreInfo) -> Option<Finding> {
    let is_starting = !store.is_home_down && store.home.is_none();
    let trouble = store.trouble().filter(|_| !is_starting)?;
    let spec = &store.record.spec;
    let name = &spec.name;
    let home = &spec.home;
    let (severity, remedy) = match store.is_home_down {
        true => (
            Severity::Warning,
            format!(
                "start zwermd on {home}: clients on other nodes wait {} for it",
                spec.patience
            ),
        ),
        false => (
            Severity::Grave,
            format!(
                "see to the state folder of {home}; `zwerm store reset {name}` begins anew, and keeps damaged files"
            ),
        ),
    };
    let text = format!("is unavailable: {trouble}");
    let finding = store_finding(store, "home", FindingKind::StoreUnavailable, text, remedy);
    Some(finding.with_severity(severity).on([home.clone()]))
}

/// The finding for an endpoint that cannot listen, or cannot reach a home that is answering.
fn endpoint_unavailable(store: &StoreInfo, endpoint: &StoreEndpoint) -> Option<Finding> {
    let status = endpoint.status?;
    let node = &endpoint.node.name;
    let home = &store.record.spec.home;
    let (text, remedy) = match &status.fault {
        Some(fault) if endpoint.address.is_none() => (
            format!("has no endpoint on {node}: {fault}"),
            "once that is mended, it listens within a second".to_owned(),
        ),
        _ => {
            let is_home_answering = store.trouble().is_none();
            let apart =
                (status.apart_for).filter(|apart| *apart >= LONG_WAIT && is_home_answering)?;
            (
                format!("is unavailable on {node}, which has not reached {home} for {apart}"),
                format!("check the route and the firewall from {node} to {home}"),
            )
        }
    };
    let kind = FindingKind::StoreUnavailable;
    let finding = store_finding(store, node.as_str(), kind, text, remedy);
    Some(finding.with_severity(Severity::Warning).on([node.clone()]))
}

/// The finding for an endpoint that has closed a client's connection.
fn client_refused(store: &StoreInfo, endpoint: &StoreEndpoint) -> Option<Finding> {
    let refusal = endpoint.status?.refusal.as_ref()?;
    let node = &endpoint.node.name;
    let text = format!(
        "closed the connection of {} on {node}: {}",
        refusal.process, refusal.cause
    );
    let remedy =
        "that client has had an error; `zwerm store open --help` gives the limits".to_owned();
    let about = format!("refused:{node}");
    let finding = store_finding(store, &about, FindingKind::StoreRefused, text, remedy);
    Some(finding.with_severity(Severity::Warning).on([node.clone()]))
}

/// The finding for the first of a store's waits that has lasted long.
fn long_wait(store: &StoreInfo) -> Option<Finding> {
    let name = &store.record.spec.name;
    let mut wait_groups = store.contents()?.wait_groups.iter();
    let wait_group = wait_groups.find(|group| group.longest() + store.age >= LONG_WAIT)?;
    let waited = wait_group.longest() + store.age;
    // A key may be awaited for a job's whole life, as a signal that is never meant to come.
    let is_barrier = wait_group.size.is_some();
    let severity = match waited >= GRAVE_WAIT && is_barrier {
        true => Severity::Grave,
        false => Severity::Warning,
    };
    let text = format!(
        "has waited {waited} for {}: {} arrived at {wait_group}",
        wait_group.latecomers(),
        wait_group.tally()
    );
    let mut remedy = format!(
        "see whether that process has started, or is stuck; `zwerm store show {name}` lists all who wait"
    );
    if wait_group.was_left {
        remedy += "; an earlier job set that key, and a job's keys end with its last client";
    }
    let finding = store_finding(store, "wait", FindingKind::StoreWait, text, remedy);
    Some(
        finding
            .with_severity(severity)
            .on(wait_group.missing.iter().cloned()),
    )
}

/// The finding for a store that has given a client a key of an earlier job.
fn leftover_used(store: &StoreInfo) -> Option<Finding> {
    let spec = &store.record.spec;
    let name = &spec.name;
    let contents = store.contents()?;
    let key = contents.leftover_used.as_ref()?;
    let severity = match contents.clients {
        0 => Severity::Note,
        _ => Severity::Warning,
    };
    let text = format!("has given a client the key \"{key}\", which an earlier job left");
    let remedy = format!(
        "unless that is meant: stop the job, run `zwerm store reset {name}`, and start it again"
    );
    let finding = store_finding(
        store,
        "leftovers",
        FindingKind::StoreLeftovers,
        text,
        remedy,
    );
    Some(finding.with_severity(severity).on([spec.home.clone()]))
}
