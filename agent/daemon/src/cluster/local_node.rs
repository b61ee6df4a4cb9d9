//! This node's identity, and the handles that every part of the cluster uses.

use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::watch;
use zwerm_core::cluster::{Duration, NodeId};
use zwerm_net::{Credential, Endpoint, Inbox};
use zwerm_proto::handshake::{AgentHello, Refusal};

use super::observer::Observers;
use super::roster::Roster;
use crate::node::events::EventLog;
use crate::node::settings::Settings;
use crate::node::state::StateDir;

pub struct LocalNode {
    pub id: NodeId,
    /// This node's key, with the certificate chain that admits it.
    pub credential: Credential,
    /// The network transport, for calls, gossip and channels.
    pub endpoint: Endpoint,
    pub events: Arc<EventLog>,
    pub roster: Arc<Roster>,
    pub observers: Observers,
    /// Set when the cluster has refused this agent, and trying again cannot help.
    expulsion: watch::Sender<Option<Refusal>>,
}

impl LocalNode {
    /// Loads this node's key and the roster, and starts the network endpoint.
    pub fn start(
        settings: &Settings,
        state_dir: &Arc<StateDir>,
        port: TcpListener,
        bulk_runtime: Handle,
    ) -> Result<(Arc<Self>, Inbox)> {
        let (credential, incarnation) =
            state_dir.identity(settings.name.as_ref(), settings.join.as_deref())?;
        let name = credential.identity().name.clone();
        let events = Arc::new(EventLog::open(state_dir.path(), name.clone()));
        let hello = AgentHello {
            incarnation,
            instance: rand::random(),
            port: port.local_addr()?.port(),
            admission: None,
            plain_lanes: settings.plain_lanes,
        };
        let roster = Arc::new(Roster::load(
            state_dir,
            credential.clone(),
            hello,
            events.clone(),
        )?);
        let (endpoint, inbox) =
            Endpoint::start(credential.clone(), roster.clone(), port, bulk_runtime)?;
        let local = Self {
            id: NodeId { name, incarnation },
            credential,
            endpoint,
            events,
            roster,
            observers: Observers::default(),
            expulsion: watch::Sender::new(None),
        };
        Ok((Arc::new(local), inbox))
    }

    /// How often a node announces its summary. Gossip delivers each announcement several times,
    /// so the interval grows with the cluster, which keeps an agent's traffic constant.
    pub fn summary_interval(&self) -> Duration {
        let nodes = self.roster.nodes().len() as f64;
        // 2 s for up to 8 nodes, and 0.4 s more for each further one.
        (Duration::from_millis(400) * (nodes - 3.0)).max(Duration::from_secs(2))
    }

    /// Makes the agent stop, with that refusal as its error.
    pub fn expel(&self, refusal: Refusal) {
        self.expulsion.send_replace(Some(refusal));
    }

    /// Waits until `expel` is called, and returns its refusal.
    pub async fn expelled(&self) -> Refusal {
        let mut expulsion = self.expulsion.subscribe();
        loop {
            if let Some(refusal) = expulsion.borrow_and_update().clone() {
                return refusal;
            }
            expulsion.changed().await.ok();
        }
    }
}
