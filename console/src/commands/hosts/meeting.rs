//! Has the agents of `zwerm up` meet: directly where one can dial another, and otherwise through
//! ssh tunnels between their hosts.
//!
//! Start at `Meeting::hold`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::StreamExt;
use zwerm_core::cluster::{NodeName, list};
use zwerm_proto::host::{Dial, HostAction, HostReply, Tunnel};
use zwerm_proto::{Failure, FailureKind};

use super::names::Target;
use super::programs::Programs;
use super::remote::{self, CONCURRENCY};
use crate::client::{Context, Host, HostList};
use crate::output;

/// How many hosts each tunnelling host leads to, so that the loss of one does not cut it off.
const GATEWAYS: usize = 2;
/// How long a new tunnel may take to open.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(20);
/// Each poll is a login, and some firewalls ban an address that logs in too often.
const TUNNEL_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Meeting<'a> {
    context: &'a Context,
    programs: &'a Programs,
    /// All hosts of the cluster, the oldest first.
    hosts: &'a [Host],
    /// Addresses of nodes that `zwerm up` did not install.
    other_addresses: Vec<String>,
    /// What each node got when it dialled.
    dials: BTreeMap<NodeName, Vec<Dial>>,
}

impl<'a> Meeting<'a> {
    pub fn new(context: &'a Context, programs: &'a Programs, hosts: &'a [Host]) -> Self {
        Self {
            context,
            programs,
            hosts,
            other_addresses: context.all_addresses(),
            dials: BTreeMap::new(),
        }
    }

    /// Connects the `newcomers` to the cluster. Returns the failure of each that stays outside.
    pub async fn hold(&mut self, newcomers: &[NodeName]) -> BTreeMap<NodeName, Failure> {
        let (new, old): (Vec<_>, Vec<_>) = self
            .hosts
            .iter()
            .partition(|host| newcomers.contains(&host.node));
        let mut failures = self.introduce(&new).await;
        if !self.outsiders().is_empty() {
            // An older host may be the only one that can dial. One that is gone is no gateway.
            failures.extend(self.introduce(&old).await);
        }
        failures.extend(self.refusals());
        for node in failures.keys() {
            self.dials.remove(node);
        }
        let mut outsiders = self.outsiders();
        outsiders.retain(|host| self.dials.contains_key(&host.node));
        if self.dials.len() > 1 && !outsiders.is_empty() {
            failures.extend(self.connect_by_tunnels(outsiders).await);
        }
        failures.retain(|node, _| newcomers.contains(node));
        failures
    }

    /// Takes the key of a host that has left off its gateways.
    pub async fn unauthorize(&self, left: &Host) -> Result<()> {
        for gateway in self
            .hosts
            .iter()
            .filter(|host| left.gateways.contains(&host.node))
        {
            let owner = left.node.clone();
            self.ask(gateway, HostAction::Unauthorize { owner }).await?;
        }
        Ok(())
    }

    /// Gives new gateways to the hosts whose tunnels lead to one that has left. They would otherwise
    /// try to log in there for ever. Returns the failure of each that is left outside.
    pub async fn replace_gateways(&mut self) -> BTreeMap<NodeName, Failure> {
        let has_left = |gateway: &NodeName| self.hosts.iter().all(|host| host.node != *gateway);
        let mut stranded: Vec<_> = self
            .hosts
            .iter()
            .filter(|host| host.gateways.iter().any(has_left))
            .collect();
        let failures = self.introduce(&stranded).await;
        stranded.retain(|host| !failures.contains_key(&host.node));
        match stranded.is_empty() {
            true => failures,
            false => failures
                .into_iter()
                .chain(self.connect_by_tunnels(stranded).await)
                .collect(),
        }
    }

    /// The addresses at which one host has reached another without a tunnel.
    pub fn working_addresses(&self) -> BTreeSet<&String> {
        let reached = self
            .dials
            .values()
            .flatten()
            .filter(|dial| dial.result.is_ok());
        let is_listed = |address: &&String| {
            self.hosts
                .iter()
                .any(|host| host.addresses.contains(address))
        };
        reached
            .map(|dial| &dial.address)
            .filter(is_listed)
            .collect()
    }

    /// Has each of those hosts dial all the others.
    async fn introduce(&mut self, hosts: &[&Host]) -> BTreeMap<NodeName, Failure> {
        let ask = async |host: &&Host| {
            let others = self.hosts.iter().filter(|other| other.node != host.node);
            let mut addresses: Vec<_> = others
                .flat_map(|other| &other.addresses)
                .chain(&self.other_addresses)
                .cloned()
                .collect();
            let mut seen: BTreeSet<_> = host.addresses.iter().cloned().collect();
            addresses.retain(|address| seen.insert(address.clone()));
            (
                host.node.clone(),
                self.ask(host, HostAction::Introduce { addresses }).await,
            )
        };
        let replies: Vec<_> = futures::stream::iter(hosts)
            .map(ask)
            .buffer_unordered(CONCURRENCY)
            .collect()
            .await;
        let mut failures = BTreeMap::new();
        for (node, reply) in replies {
            match reply {
                Ok(HostReply::Introduced { dials }) => drop(self.dials.insert(node, dials)),
                Ok(_) => {}
                Err(error) => drop(failures.insert(node, Failure::from_chain(error.as_ref()))),
            }
        }
        failures
    }

    /// The nodes that the cluster itself has turned away, as for a name that is taken. No tunnel
    /// would help those.
    fn refusals(&self) -> BTreeMap<NodeName, Failure> {
        let refusal = |(node, dials): (&NodeName, &Vec<Dial>)| {
            let mut failures = dials.iter().filter_map(|dial| dial.result.clone().err());
            let failure = failures.find(|failure| failure.kind == FailureKind::Denied)?;
            let hint = format!(
                "if it has replaced another machine, run `zwerm down {node}`, and then this again"
            );
            Some((node.clone(), failure.hint(hint)))
        };
        self.dials.iter().filter_map(refusal).collect()
    }

    /// The nodes that are connected with `start`, by any number of dials in either direction.
    fn connected_with<'s>(&'s self, start: &'s NodeName) -> BTreeSet<&'s NodeName> {
        let mut group = BTreeSet::from([start]);
        loop {
            let size = group.len();
            for (from, dials) in &self.dials {
                for to in dials.iter().filter_map(|dial| dial.result.as_ref().ok()) {
                    if group.contains(from) || group.contains(to) {
                        group.extend([from, to]);
                    }
                }
            }
            if group.len() == size {
                return group;
            }
        }
    }

    /// The hosts outside the largest connected group. If no dial has worked, that is all of them.
    fn outsiders(&self) -> Vec<&'a Host> {
        let groups = self.dials.keys().map(|node| self.connected_with(node));
        let largest = groups
            .max_by_key(BTreeSet::len)
            .filter(|group| group.len() > 1)
            .unwrap_or_default();
        let is_outside = |host: &&Host| !largest.contains(&host.node);
        let outsiders: Vec<_> = self.hosts.iter().filter(is_outside).collect();
        // An older host that has not been asked is connected already, if the group has met any.
        let is_unasked = |host: &&Host| !self.dials.contains_key(&host.node);
        let has_met_older = largest.iter().any(|node| !self.dials.contains_key(*node));
        outsiders
            .into_iter()
            .filter(|host| !(has_met_older && is_unasked(host)))
            .collect()
    }

    /// Gives each outsider a tunnel to each gateway, and waits until they have met.
    async fn connect_by_tunnels(
        &mut self,
        mut outsiders: Vec<&'a Host>,
    ) -> BTreeMap<NodeName, Failure> {
        let is_inside = |host: &Host| outsiders.iter().all(|outsider| outsider.node != host.node);
        let is_known = |host: &&Host| {
            self.dials
                .keys()
                .any(|node| self.connected_with(node).contains(&host.node))
        };
        let mut gateways: Vec<_> = self.hosts.iter().filter(is_known).collect();
        gateways.sort_by_key(|host| !is_inside(host));
        gateways.truncate(GATEWAYS);
        if self.hosts.len() > 1 {
            output::note(format!(
                "{} can dial no other agent: opening ssh tunnels to {}, with keys that can do nothing else",
                list(outsiders.iter().map(|host| &host.node)),
                list(gateways.iter().map(|host| &host.node)),
            ));
        }

        let open = async |host: &&Host| {
            Some((
                host.node.clone(),
                self.open_tunnels(host, &gateways).await.err()?,
            ))
        };
        // sshd turns away logins beyond ten that are under way.
        let results = futures::stream::iter(&outsiders)
            .map(open)
            .buffer_unordered(8);
        let errors = results.collect::<Vec<_>>().await.into_iter().flatten();
        let mut failures: BTreeMap<_, _> = errors
            .map(|(node, error)| (node, Failure::from_chain(error.as_ref())))
            .collect();
        if self.hosts.len() == 1 {
            return failures;
        }
        let began = Instant::now();
        while !outsiders.is_empty() && began.elapsed() < TUNNEL_TIMEOUT {
            tokio::time::sleep(TUNNEL_POLL_INTERVAL).await;
            self.introduce(&outsiders).await;
            let outside = self.outsiders();
            outsiders.retain(|host| outside.iter().any(|other| other.node == host.node));
        }
        failures.retain(|node, _| outsiders.iter().any(|host| host.node == *node));
        for host in outsiders {
            let failure = FailureKind::Unreachable
                .because("it reaches no other host, neither on an agent's port nor by ssh")
                .hint(
                    "open TCP port 7411 of one host; the log in its state folder has ssh's errors",
                );
            failures.entry(host.node.clone()).or_insert(failure);
        }
        failures
    }

    async fn open_tunnels(&self, host: &Host, gateways: &[&Host]) -> Result<()> {
        let HostReply::TunnelKey { key } = self.ask(host, HostAction::TunnelKey).await? else {
            bail!("it gave no key");
        };
        let mut tunnels = Vec::new();
        let mut errors = Vec::new();
        let mut names = Vec::new();
        for gateway in gateways.iter().filter(|gateway| gateway.node != host.node) {
            match self
                .ask(
                    gateway,
                    HostAction::Authorize {
                        owner: host.node.clone(),
                        key: key.clone(),
                    },
                )
                .await
            {
                Ok(_) => {
                    let login = remote::login(&gateway.ssh).await?;
                    tunnels.push(Tunnel {
                        login,
                        target: gateway.local_address.clone(),
                    });
                    names.push(gateway.node.clone());
                }
                Err(error) => errors.push(format!("{} takes no tunnel: {error:#}", gateway.node)),
            }
        }
        if tunnels.is_empty() && !errors.is_empty() {
            bail!(errors.join("; "));
        }
        self.ask(host, HostAction::OpenTunnels { tunnels }).await?;
        HostList::update(self.context, |hosts| {
            if let Some(own) = hosts.iter_mut().find(|own| own.folder == host.folder) {
                own.gateways = names;
            }
        })
    }

    async fn ask(&self, host: &Host, action: HostAction) -> Result<HostReply> {
        remote::ask(&Target::from(host), self.programs, action, None).await
    }
}
