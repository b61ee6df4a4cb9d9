//! This agent's view of the cluster: who is in it, who is up, and what each node has announced.
//!
//! [`Cluster`] only holds the parts, which each have a file here and own their state. A part is
//! given the parts that it depends on when it is built. It notifies the parts and services that
//! depend on it through [`Observer`].

mod addresses;
mod announcements;
mod announcer;
mod bandwidth;
mod dial_attempts;
mod dialer;
mod drains;
mod event_replicas;
mod health;
mod heartbeats;
mod inbound;
mod local_node;
mod messages;
mod network;
mod observer;
mod reachability;
mod records;
mod relays;
mod revocation;
mod roster;
mod summaries;
mod sync;
mod tcp_probe;
mod traffic;
mod watchlist;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::watch;
use zwerm_core::cluster::{Level, NodeId};
use zwerm_net::{Credential, Inbox};
use zwerm_proto::handshake::Refusal;
use zwerm_proto::peer::Call;

use self::addresses::AddressBook;
use self::announcements::Announcements;
use self::announcer::Announcer;
pub use self::bandwidth::{BandwidthMeter, Rates, at_least_one};
use self::dial_attempts::DialAttempts;
use self::dialer::Dialer;
use self::drains::Drains;
use self::health::HealthMonitor;
use self::heartbeats::Heartbeats;
use self::local_node::LocalNode;
use self::messages::Messenger;
pub use self::network::Network;
pub use self::observer::Observer;
use self::records::Records;
use self::relays::Relays;
use self::roster::Roster;
use self::summaries::Summaries;
use self::sync::FactSync;
use self::tcp_probe::TcpProbe;
use self::watchlist::Watchlist;
use crate::node::events::EventLog;
use crate::node::hardware::Hardware;
use crate::node::settings::Settings;
use crate::node::state::StateDir;

/// How long a stopping agent waits for its peers to hear that it is leaving.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

/// The parts of the cluster layer. Services use the public fields.
pub struct Cluster {
    /// This node's name and incarnation.
    pub node: NodeId,
    pub credential: Credential,
    /// The address of its port.
    pub listening: std::net::SocketAddr,
    pub events: Arc<EventLog>,
    pub roster: Arc<Roster>,
    pub health: Arc<HealthMonitor>,
    pub announcements: Arc<Announcements>,
    pub summaries: Arc<Summaries>,
    pub records: Arc<Records>,
    pub drains: Arc<Drains>,
    /// Exchanges announcements and records with peers.
    pub sync: Arc<FactSync>,
    pub heartbeats: Arc<Heartbeats>,
    /// Calls other nodes, and opens channels to them.
    pub network: Arc<Network>,
    /// Sends the services' small messages.
    pub messages: Arc<Messenger>,
    pub bandwidth: Arc<BandwidthMeter>,
    local: Arc<LocalNode>,
    addresses: Arc<AddressBook>,
    watchlist: Arc<Watchlist>,
    announcer: Arc<Announcer>,
    dialer: Arc<Dialer>,
    relays: Arc<Relays>,
}

impl Cluster {
    /// Loads the node's identity and records, and starts listening. Call [`Cluster::run`] next.
    pub fn start(
        settings: &Settings,
        state_dir: Arc<StateDir>,
        port: TcpListener,
        bulk_runtime: Handle,
    ) -> Result<(Arc<Self>, Inbox)> {
        let listen = port.local_addr()?;
        let (local, inbox) = LocalNode::start(settings, &state_dir, port, bulk_runtime)?;

        // What this node knows of its peers: where they are, whether they live, which to watch.
        let seeds = [&local.credential.identity().addresses[..], &settings.peers].concat();
        let attempts = Arc::new(DialAttempts::new(&seeds));
        let addresses = Arc::new(AddressBook::load(&state_dir, &attempts)?);
        let summaries = Arc::new(Summaries::new(settings, listen));
        let health = Arc::new(HealthMonitor::new(&local, &attempts, settings.detector));
        let watchlist = Arc::new(Watchlist::new(&local, &health, &addresses));

        // The facts that nodes share, and the means of exchanging them.
        let announcements = Arc::new(Announcements::new(&local, &health, &watchlist));
        let network = Arc::new(Network::new(&local, &health, &addresses, &summaries));
        let records = Arc::new(Records::new(&local, &health, &watchlist, &announcements));
        let drains = Arc::new(Drains::new(&local, &records, &announcements));
        let sync = Arc::new(FactSync {
            local: local.clone(),
            health: health.clone(),
            addresses: addresses.clone(),
            summaries: summaries.clone(),
            watchlist: watchlist.clone(),
            announcements: announcements.clone(),
            records: records.clone(),
            reconciled: Default::default(),
        });
        let announcer = Arc::new(Announcer {
            local: local.clone(),
            state_dir,
            summaries: summaries.clone(),
            watchlist: watchlist.clone(),
            announcements: announcements.clone(),
            drains: drains.clone(),
        });

        // The parts that no other part depends on.
        let heartbeats = Arc::new(Heartbeats::new(&sync, &announcer, settings.detector));
        let messages = Arc::new(Messenger::new(&local, &network));
        let bandwidth = Arc::new(BandwidthMeter::new(&local.id.name, &network));
        let dialer = Arc::new(Dialer::new(
            &local, &health, &addresses, &watchlist, &network,
        ));
        let relays = Arc::new(Relays::new(&local, &network, &summaries, &announcements));

        let cluster = Self {
            node: local.id.clone(),
            credential: local.credential.clone(),
            listening: listen,
            events: local.events.clone(),
            roster: local.roster.clone(),
            heartbeats,
            messages,
            bandwidth,
            dialer,
            relays,
            health,
            announcements,
            summaries,
            records,
            drains,
            sync,
            network,
            local,
            addresses,
            watchlist,
            announcer,
        };
        Ok((Arc::new(cluster), inbox))
    }

    /// Starts the background tasks. `services` hear of every change after the cluster's own parts.
    pub fn run(&self, services: Vec<Arc<dyn Observer>>, hardware: Hardware) {
        let local = &self.local;
        let tcp_probe = TcpProbe::start(local, &self.health, &self.addresses);
        let parts: Vec<Arc<dyn Observer>> = vec![
            self.drains.clone(),
            tcp_probe,
            self.messages.clone(),
            self.health.clone(),
            self.announcements.clone(),
            self.addresses.clone(),
            self.summaries.clone(),
            self.watchlist.clone(),
            self.heartbeats.clone(),
        ];
        local.observers.register([parts, services].concat());
        local.observers.each(|observer| observer.records_changed());

        tokio::spawn(self.announcer.clone().run(hardware));
        tokio::spawn(event_replicas::run(
            local.clone(),
            self.health.clone(),
            self.network.clone(),
        ));
        tokio::spawn(self.heartbeats.clone().run());
        tokio::spawn(self.dialer.clone().run());
        tokio::spawn(self.records.clone().keep_saved());
        tokio::spawn(self.addresses.clone().keep_saved());
        tokio::spawn(revocation::enforce(local.clone()));
    }

    /// Returns a receiver that is notified whenever what a console shows may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.local.observers.changes()
    }

    /// Returns if the cluster refuses this agent for good: it was never admitted, or is revoked.
    pub async fn expelled(&self) -> Refusal {
        self.local.expelled().await
    }

    /// Tells the peers that this agent is stopping, and saves its files.
    pub async fn leave(&self) {
        let text = format!("{} is stopping", self.node.name);
        self.events.log(Level::Info, "agent_stopped", text);
        let peers = self.roster.connected();
        let tell = |peer| self.local.endpoint.call(peer, Call::Leaving, LEAVE_TIMEOUT);
        join_all(peers.iter().map(tell)).await;
        self.records.save().ok();
        self.addresses.save().ok();
        self.events.close();
    }
}
