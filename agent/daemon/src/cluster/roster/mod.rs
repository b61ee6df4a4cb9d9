//! Holds this agent's copy of the cluster's signed records, and tracks which nodes are connected.
//!
//! The *roster* is the part of the records that lists the admitted nodes and people. `gate` decides
//! admissions from it, and `storage` keeps the records on disk. A deleted record remains as a
//! *tombstone*: its key with no value.

mod gate;
mod storage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::sync::watch;
use zwerm_core::cluster::{
    Level, Moment, NodeName, Record, RecordKey, RecordSet, RecordVersion, Role,
};
use zwerm_net::{Credential, Domain, Identity, Peer};
use zwerm_proto::command::{Action, Command};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::{AgentHello, RefusalKind};
use zwerm_proto::peer::{RecordBody, RosterEntry};
use zwerm_proto::roster::{Holders, Revocation};

use crate::node::events::EventLog;
use crate::node::state::{RECORDS_FILE, StateDir, StateFile};

/// The prefix of a revocation's record, `revoked/KEY`. It holds the operator's own signed command,
/// so no node can forge a revocation. Tombstones are not accepted, so no node can undo it.
pub const REVOKED: &str = "revoked/";
/// The prefix of the record `closed/INVITATION`, which stops a token from admitting newcomers. A
/// revoked member could otherwise rejoin with a new key.
pub const CLOSED: &str = "closed/";
const ROSTER: &str = "roster/";
const NODES: &str = "roster/node/";

pub struct Roster {
    credential: Credential,
    /// How this agent describes itself in handshakes.
    hello: AgentHello,
    events: Arc<EventLog>,
    records: Mutex<RecordSet>,
    pub(super) file: Arc<StateFile>,
    /// The file was damaged, and no peer has supplied the records yet.
    is_rebuilding: AtomicBool,
    /// Each revoked key, with the operator who revoked it.
    revoked: watch::Sender<BTreeMap<String, NodeName>>,
    connected: Mutex<BTreeMap<NodeName, Arc<Peer>>>,
    /// Names that a key has just been admitted under, and that the roster may not have yet. These
    /// are unrelated to the claims of sharing and training.
    claims: Mutex<BTreeMap<NodeName, NameClaim>>,
    /// The kind and time of the last refusal that was logged.
    last_refusal: Mutex<Option<(RefusalKind, Moment)>>,
}

/// The key that was admitted under a name, and when.
struct NameClaim {
    key: String,
    made: Moment,
}

/// The record key of a node. It holds the node's name, so two nodes cannot share a name.
pub fn node_key(name: &NodeName) -> RecordKey {
    format!("{NODES}{name}")
}

/// The record key of a person. It holds the public key, since people may share a name.
fn person_key(identity: &Identity) -> RecordKey {
    format!("roster/person/{}", identity.key)
}

fn key_of(peer: &Peer) -> RecordKey {
    match peer.agent {
        Some(_) => node_key(&peer.identity.name),
        None => person_key(&peer.identity),
    }
}

fn node_of(record: &Record) -> Option<NodeName> {
    record.key.strip_prefix(NODES)?.parse().ok()
}

fn entry_for(identity: &Identity) -> RosterEntry {
    RosterEntry {
        name: identity.name.clone(),
        key: identity.key.clone(),
        role: identity.role,
        can_launch: identity.can_launch,
        invitation: identity.invitation.clone(),
    }
}

fn decode_entry(record: &Record) -> Option<RosterEntry> {
    Cbor.decode(record.value.as_ref()?).ok()
}

/// The operator who asked for that revocation, if one did.
fn revoker(credential: &Credential, record: &Record) -> Option<NodeName> {
    let signed = Cbor.decode(record.value.as_ref()?).ok()?;
    let (command, signer): (Command, _) = credential.verify(Domain::Command, &signed).ok()?;
    let key = record.key.strip_prefix(REVOKED)?.to_owned();
    let is_valid = signer.role == Role::Operator && command.action == Action::Revoke { key };
    is_valid.then_some(signer.name)
}

impl Roster {
    pub fn load(
        folder: &Arc<StateDir>,
        credential: Credential,
        hello: AgentHello,
        events: Arc<EventLog>,
    ) -> Result<Self> {
        let roster = Self {
            credential,
            hello,
            events,
            records: Mutex::default(),
            file: StateFile::new(
                folder,
                RECORDS_FILE,
                "the cluster's records, which its peers supply again",
            ),
            is_rebuilding: AtomicBool::new(false),
            revoked: watch::Sender::default(),
            connected: Mutex::default(),
            claims: Mutex::default(),
            last_refusal: Mutex::default(),
        };
        roster.load_records()?;
        Ok(roster)
    }

    /// Keeps a signed record if its signer had the right and it is newer. Returns whether it was
    /// kept.
    pub fn merge(&self, signed: &[u8]) -> bool {
        let Some((record, _)) = self.verify(signed) else {
            return false;
        };
        if let Some(key) = record.key.strip_prefix(REVOKED) {
            let Some(by) = revoker(&self.credential, &record) else {
                return false;
            };
            (self.revoked).send_if_modified(|keys| keys.insert(key.to_owned(), by).is_none());
        }
        self.records.lock().merge(record)
    }

    pub fn revocations(&self) -> watch::Receiver<BTreeMap<String, NodeName>> {
        self.revoked.subscribe()
    }

    /// Everyone who has been admitted, and all revocations.
    pub fn holders(&self) -> Holders {
        let records = self.records_under(ROSTER, |_| true);
        let mut entries: Vec<_> = records.iter().filter_map(decode_entry).collect();
        // An agent is enrolled by the first other that it meets.
        let own_entry = entry_for(self.credential.identity());
        if !entries.contains(&own_entry) {
            entries.insert(0, own_entry);
        }
        let revoked = self.revoked.borrow().clone().into_iter();
        let closed = self.records_under(CLOSED, |_| true).into_iter();
        Holders {
            entries,
            closed: Vec::from_iter(closed.map(|record| record.key[CLOSED.len()..].to_owned())),
            revocations: revoked.map(|(key, by)| Revocation { key, by }).collect(),
        }
    }

    /// Adds a peer to the roster. Returns the new record to spread, unless it was there already.
    pub fn enrol(&self, peer: &Peer) -> Option<ByteBuf> {
        let key = key_of(peer);
        let identity = &peer.identity;
        if self.entry(&key).is_some() || self.check_unrevoked(identity).is_err() {
            return None;
        }
        let Identity { name, role, .. } = identity;
        self.events.log(
            Level::Info,
            "admitted",
            format!("{name} was admitted with the role {role}"),
        );
        self.write(key, Some(Cbor.encode(&entry_for(identity))))
    }

    /// Signs and merges a record in memory. Returns it, unless there is no room for it.
    fn write(&self, key: RecordKey, value: Option<Vec<u8>>) -> Option<ByteBuf> {
        let signed = self.sign(key, value);
        self.merge(&signed).then(|| signed.into())
    }

    fn sign(&self, key: RecordKey, value: Option<Vec<u8>>) -> Vec<u8> {
        let counter = self.records.lock().next_counter(&key);
        let body = RecordBody {
            key,
            counter,
            value: value.map(Into::into),
        };
        Cbor.encode(&self.credential.sign(Domain::Record, &body))
    }

    /// The records whose key has that prefix, tombstones included, for which `is_wanted` holds.
    pub fn records_under(&self, prefix: &str, is_wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let records = self.records.lock();
        let chosen = records
            .iter()
            .filter(|r| r.key.starts_with(prefix) && is_wanted(r));
        chosen.cloned().collect()
    }

    /// Every node's name, this one's included. They are sorted, so that all agents see the same
    /// ring.
    pub fn nodes(&self) -> Vec<NodeName> {
        let records = self.records.lock();
        let live = records.iter().filter(|record| self.is_current(record));
        let names = live.filter_map(node_of);
        let mut names: Vec<_> = names
            .chain([self.credential.identity().name.clone()])
            .collect();
        names.sort();
        names.dedup();
        names
    }

    /// Each node's public key.
    pub fn keys(&self) -> BTreeMap<NodeName, String> {
        let records = self.records_under(NODES, |record| self.is_current(record));
        let entries = records.iter().filter_map(decode_entry);
        entries.map(|entry| (entry.name, entry.key)).collect()
    }

    /// Whether the node was forgotten or revoked.
    pub fn is_forgotten(&self, node: &NodeName) -> bool {
        let records = self.records.lock();
        (records.get(&node_key(node))).is_some_and(|record| !self.is_current(record))
    }

    /// The names of forgotten or revoked nodes, unless a new node has taken the name since.
    pub fn former_nodes(&self) -> Vec<NodeName> {
        let former = self.records_under(NODES, |record| !self.is_current(record));
        former.iter().filter_map(node_of).collect()
    }

    pub fn key(&self, node: &NodeName) -> Option<String> {
        self.entry(&node_key(node)).map(|entry| entry.key)
    }

    /// Whether this agent has never met another.
    pub fn is_newcomer(&self) -> bool {
        self.nodes().len() == 1
    }

    pub fn versions(&self) -> BTreeMap<RecordKey, RecordVersion> {
        self.records.lock().versions()
    }

    /// The signed records that a peer with those versions lacks.
    pub fn newer_than(&self, known: &BTreeMap<RecordKey, RecordVersion>) -> Vec<ByteBuf> {
        self.records
            .lock()
            .news(known)
            .map(|record| record.signed.clone().into())
            .collect()
    }

    /// The nodes that can be called.
    pub fn connected(&self) -> Vec<NodeName> {
        self.connected.lock().keys().cloned().collect()
    }

    pub fn is_connected(&self, node: &NodeName) -> bool {
        self.connected.lock().contains_key(node)
    }

    pub fn connection(&self, node: &NodeName) -> Option<Arc<Peer>> {
        self.connected.lock().get(node).cloned()
    }

    pub fn set_connected(&self, peer: Arc<Peer>) {
        self.connected
            .lock()
            .insert(peer.identity.name.clone(), peer);
    }

    pub fn set_disconnected(&self, node: &NodeName) {
        self.connected.lock().remove(node);
    }

    fn entry(&self, key: &str) -> Option<RosterEntry> {
        let records = self.records.lock();
        decode_entry(records.get(key).filter(|record| self.is_current(record))?)
    }

    /// Whether a record is neither a tombstone nor the entry of someone who is revoked.
    fn is_current(&self, record: &Record) -> bool {
        let revoked = self.revoked.borrow();
        let is_revoked = |entry: RosterEntry| {
            revoked.contains_key(&entry.key) || revoked.contains_key(&entry.invitation)
        };
        record.value.is_some()
            && (revoked.is_empty() || !decode_entry(record).is_some_and(is_revoked))
    }

    /// Decodes a signed record, and checks that its signer may write records.
    fn verify(&self, signed: &[u8]) -> Option<(Record, Identity)> {
        let (body, signer): (RecordBody, _) = self
            .credential
            .verify(Domain::Record, &Cbor.decode(signed).ok()?)
            .ok()?;
        let record = Record {
            key: body.key,
            version: RecordVersion {
                counter: body.counter,
                signer: signer.key.clone(),
            },
            value: body.value.map(ByteBuf::into_vec),
            signed: signed.to_vec(),
        };
        (signer.role != Role::Viewer).then_some((record, signer))
    }
}
