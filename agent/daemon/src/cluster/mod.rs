//! This agent's place in the cluster: who else is in it, whether they are up, and what they say.

mod addresses;
mod announce;
mod dialer;
mod facts;
mod health;
mod heartbeat;
mod keepers;
mod knock;
mod links;
mod records;
mod reservations;
mod revocation;
mod roster;
mod routes;
mod standing;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use zwerm_core::cluster::{
    Board, Detector, DetectorConfig, HealthChange, Level, Moment, NodeId, NodeName, NodeSummary,
    RecordKey, RecordVersion, Version,
};
use zwerm_core::training::Devices;
use zwerm_net::{Credential, Endpoint, Inbox, Peer};
use zwerm_proto::handshake::Refusal;
use zwerm_proto::peer::{Announcement, Call, Reply};

use self::addresses::{AddressBook, PEERS};
use self::links::Link;
use self::reservations::Reservations;
pub use self::roster::{RECORDS, Roster};
use self::routes::Routing;
use self::traffic::Histories;
use crate::clock;
use crate::events::EventLog;
use crate::hardware::Hardware;
use crate::settings::Settings;
use crate::state::{StateDir, StateFile};

/// How long a stopping agent waits for its goodbyes to arrive.
const FAREWELL: Duration = Duration::from_millis(500);

/// What the cluster tells a service, and asks of it. None of these is called under a lock.
pub trait Service: Send + Sync {
    /// Brings the service's announcements up to date.
    fn announce(&self);
    fn health_changed(&self, _change: &HealthChange) {}
    fn announced(&self, _announcement: &Announcement) {}
    fn records_changed(&self) {}
    /// A node that was down has left the roster, and another may take its name.
    fn forget(&self, _node: &NodeName) {}
    /// The records of those versions are on this agent's disk.
    fn records_saved(&self, _versions: &BTreeMap<RecordKey, RecordVersion>) {}
    /// The nodes that it works with now, which are then watched closely.
    fn colleagues(&self) -> BTreeSet<NodeName> {
        BTreeSet::new()
    }
}

struct State {
    board: Board<ByteBuf>,
    detector: Detector,
    /// Numbers this life's announcements.
    counter: u64,
    /// Own announcements that have not been gossiped yet.
    unsent: Vec<Announcement>,
    summary: NodeSummary,
    /// `summary` as it was when it was last given the time.
    stamped: NodeSummary,
    watched: BTreeSet<NodeName>,
    /// The peers whose facts this agent has fetched since it started.
    reconciled: BTreeSet<NodeName>,
    addresses: AddressBook,
    routing: Routing,
    reservations: Reservations,
    links: BTreeMap<NodeName, Link>,
    /// For the messages that never use a lane.
    call_links: BTreeMap<NodeName, Link>,
    histories: Histories,
    /// The peers whose last pulse showed that this agent lacks some of their announcements.
    behind: BTreeSet<NodeName>,
    pulsed: BTreeMap<NodeName, Moment>,
    /// By each node that has lost any of those that it watches: which.
    unheard: BTreeMap<NodeName, Vec<NodeName>>,
    /// The `seq` of each node's newest event, by its summary.
    last_events: BTreeMap<NodeName, u64>,
    /// Each node's key, as of the last change to the roster.
    keys: BTreeMap<NodeName, String>,
}

pub struct Cluster {
    pub node: NodeId,
    pub credential: Credential,
    pub endpoint: Endpoint,
    pub events: Arc<EventLog>,
    pub roster: Arc<Roster>,
    /// What a worker last found of this node's devices.
    pub devices: Mutex<Option<Devices>>,
    config: DetectorConfig,
    listen: SocketAddr,
    advertise: Option<String>,
    folder: Arc<StateDir>,
    peers_file: Arc<StateFile>,
    state: Mutex<State>,
    services: OnceLock<Vec<Arc<dyn Service>>>,
    /// Ticks whenever the cluster's cluster state may have changed.
    changed: watch::Sender<()>,
    /// By topic: the version of this node's announcement that all were last told of by call.
    told: tokio::sync::Mutex<BTreeMap<String, Version>>,
    stale: Notify,
    redial: Notify,
    refused: watch::Sender<Option<Refusal>>,
    drained: watch::Sender<bool>,
    /// The nodes whose port is to be knocked at.
    silent: OnceLock<mpsc::Sender<NodeName>>,
}

impl Cluster {
    pub fn start(
        settings: &Settings,
        folder: Arc<StateDir>,
        port: TcpListener,
        bulk: Handle,
    ) -> Result<(Arc<Self>, Inbox)> {
        let (credential, incarnation) =
            folder.identity(settings.name.as_ref(), settings.join.as_deref())?;
        let node = NodeId {
            name: credential.identity().name.clone(),
            incarnation,
        };
        let listen = port.local_addr()?;
        let events = Arc::new(EventLog::open(folder.path(), node.name.clone()));
        let roster = Roster::load(
            &folder,
            credential.clone(),
            incarnation,
            (listen.port(), settings.plain_lanes),
            events.clone(),
        )?;
        let roster = Arc::new(roster);
        let (endpoint, inbox) = Endpoint::start(credential.clone(), roster.clone(), port, bulk)?;
        let fixed = (!listen.ip().is_unspecified()).then(|| listen.to_string());
        let summary = NodeSummary {
            addresses: settings.advertise.clone().or(fixed).into_iter().collect(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: zwerm_local::paths::host_name(),
            pid: std::process::id(),
            settings: settings.unusual(),
            ..NodeSummary::default()
        };
        let loss = "the other nodes' addresses, which it learns again as it meets them";
        let peers_file = StateFile::new(&folder, PEERS, loss);
        let state = State {
            board: Board::default(),
            detector: Detector::new(clock::now(), settings.detector),
            counter: 0,
            unsent: Vec::new(),
            summary,
            stamped: NodeSummary::default(),
            watched: BTreeSet::new(),
            reconciled: BTreeSet::new(),
            addresses: AddressBook::load(&peers_file, &credential.identity().addresses)?,
            routing: Routing::default(),
            reservations: Reservations::default(),
            links: BTreeMap::new(),
            call_links: BTreeMap::new(),
            histories: Histories::default(),
            behind: BTreeSet::new(),
            pulsed: BTreeMap::new(),
            unheard: BTreeMap::new(),
            last_events: BTreeMap::new(),
            keys: BTreeMap::new(),
        };
        let cluster = Self {
            node,
            credential,
            endpoint,
            events,
            roster,
            config: settings.detector,
            listen,
            advertise: settings.advertise.clone(),
            folder,
            peers_file,
            state: Mutex::new(state),
            services: OnceLock::new(),
            changed: watch::Sender::new(()),
            told: tokio::sync::Mutex::default(),
            stale: Notify::new(),
            redial: Notify::new(),
            refused: watch::Sender::new(None),
            devices: Mutex::default(),
            drained: watch::Sender::new(false),
            silent: OnceLock::new(),
        };
        cluster.review_standing();
        Ok((Arc::new(cluster), inbox))
    }

    /// Starts dialling, heartbeats and announcements on behalf of these services.
    pub fn serve(self: &Arc<Self>, services: Vec<Arc<dyn Service>>, hardware: Hardware) {
        self.services.get_or_init(|| services);
        self.services()
            .for_each(|service| service.records_changed());
        tokio::spawn(self.clone().keep_announcing(hardware));
        let (silent, queue) = mpsc::channel(1_024);
        self.silent.get_or_init(|| silent);
        tokio::spawn(self.clone().keep_knocking(queue));
        tokio::spawn(self.clone().keep_copying());
        tokio::spawn(self.clone().keep_beating());
        tokio::spawn(self.clone().keep_dialling());
        self.keep_saving();
        tokio::spawn(self.clone().keep_cutting());
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Returns if the cluster refuses an agent that it has never admitted, or has revoked.
    pub async fn turned_away(&self) -> Refusal {
        let mut refused = self.refused.subscribe();
        loop {
            if let Some(refusal) = refused.borrow_and_update().clone() {
                return refusal;
            }
            refused.changed().await.ok();
        }
    }

    pub fn connected(self: &Arc<Self>, peer: &Arc<Peer>) {
        let Some(node) = peer.node() else { return };
        self.enrol(peer);
        let ends = |peer: &Peer| peer.ends.map(|ends| (ends.local.ip(), ends.remote.ip()));
        if self
            .roster
            .connection(&node.name)
            .is_some_and(|old| ends(&old) != ends(peer))
        {
            self.drop_lanes(&node.name);
        }
        self.roster.set_connected(peer.clone());
        self.note_addresses(peer);
        self.heard(&node);
        if peer.ends.is_some() && self.state.lock().reservations.has_offer(&node.name) {
            self.take_offer(&node.name);
        }
        let (cluster, peer) = (self.clone(), peer.clone());
        tokio::spawn(async move {
            // Its facts say which address it advertises.
            cluster.clone().reconcile(node.name).await;
            cluster.keep_trying(&peer).await;
        });
    }

    pub fn disconnected(&self, node: &NodeName) {
        self.roster.set_disconnected(node);
        self.drop_lanes(node);
        let state = &mut *self.state.lock();
        state.routing.disconnected(node);
        state.reservations.disconnected(node);
        state.addresses.hurry(node);
        self.redial.notify_one();
    }

    pub fn answer(self: &Arc<Self>, from: &NodeId, call: Call) -> Reply {
        self.heard(from);
        match call {
            Call::Heartbeat { known, refresh } => self.answer_heartbeat(&known, refresh),
            Call::Pulse { digest } => self.answer_pulse(&from.name, digest),
            Call::Reconcile { inventory } => Reply::Facts {
                facts: self.news_for(&inventory),
                inventory: Some(self.inventory()),
            },
            Call::Tell { facts } => {
                self.learn(facts);
                Reply::Done
            }
            Call::Leaving => {
                self.judge(|detector| detector.left(from));
                Reply::Done
            }
            Call::Ping => Reply::Done,
            Call::Events { after, of, most } => {
                let (of, most) = (
                    of.unwrap_or(self.node.name.clone()),
                    most.unwrap_or(usize::MAX),
                );
                let events = self.events.of(&of, after, most);
                Reply::Events { events }
            }
            Call::Keep { events } => {
                self.events.copies.keep(&from.name, events);
                Reply::Done
            }
            Call::Dialled { reached } => {
                match reached {
                    true => self.drop_offer(&from.name),
                    false => self.take_offer(&from.name),
                }
                Reply::Done
            }
            Call::Command { .. }
            | Call::Messages { .. }
            | Call::DialBack { .. }
            | Call::Unknown => Reply::Unknown,
        }
    }

    pub async fn leave(&self) {
        self.events.log(
            Level::Info,
            "agent_stopped",
            format!("{} is stopping", self.node.name),
        );
        let peers = self.roster.connected();
        join_all(
            peers
                .iter()
                .map(|node| self.endpoint.call(node, Call::Leaving, FAREWELL)),
        )
        .await;
        self.save_records().ok();
        self.save_addresses().ok();
        self.events.close();
    }

    fn services(&self) -> impl Iterator<Item = &Arc<dyn Service>> {
        self.services.get().into_iter().flatten()
    }
}
