//! The admission policy: decides which peers may connect, and why the others are refused.
//!
//! The network calls `Gate::admit` in every handshake, after it has verified the peer's certificate
//! chain.

use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_net::{Direction, Ends, Gate, Identity, Peer};
use zwerm_proto::handshake::{AgentHello, Refusal, RefusalKind};

use super::{CLOSED, NameClaim, Roster, decode_entry, key_of, node_key, person_key};
use crate::node::clock;

/// How long a name stays claimed. It is longer than a handshake can take.
const CLAIM_LIFETIME: Duration = Duration::from_secs(6);
/// Repeated refusals of one kind are logged this often at most.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);

impl Roster {
    pub fn check_unrevoked(&self, holder: &Identity) -> Result<(), Refusal> {
        let revoked = self.revoked.borrow();
        let name = &holder.name;
        let mut keys = [("key", &holder.key), ("invitation", &holder.invitation)].into_iter();
        match keys.find_map(|(what, key)| Some((what, revoked.get(key)?))) {
            Some((what, by)) => {
                Err(RefusalKind::Revoked.because(format!("{by} has revoked the {what} of {name}")))
            }
            None => Ok(()),
        }
    }

    /// Whether an operator or a viewer is still welcome.
    pub fn check_person(&self, identity: &Identity) -> Result<(), Refusal> {
        self.check_not_rebuilding()?;
        self.check_unrevoked(identity)?;
        self.check_welcome(&person_key(identity), identity)
    }

    /// The connected nodes that must be disconnected: they are revoked, or the roster has given
    /// their name to another key. The latter happens when two agents admit different keys under one
    /// name.
    pub fn unwelcome(&self) -> Vec<NodeName> {
        let connected = self.connected.lock().clone();
        let has_lost_name = |peer: &Peer| {
            self.key(&peer.identity.name)
                .is_some_and(|key| key != peer.identity.key)
        };
        connected
            .into_iter()
            .filter(|(_, peer)| {
                has_lost_name(peer) || self.check_unrevoked(&peer.identity).is_err()
            })
            .map(|(name, _)| name)
            .collect()
    }

    /// Lets another key be admitted under that name at once.
    pub fn release_name(&self, node: &NodeName) {
        self.claims.lock().remove(node);
    }

    /// Accepts a key that is in the roster. A new key needs an invitation that is still open.
    fn check_welcome(&self, key: &str, identity: &Identity) -> Result<(), Refusal> {
        match self.entry(key) {
            Some(entry) if entry.key == identity.key => Ok(()),
            Some(_) => Err(name_taken(&identity.name)),
            None => identity.check_expiry().and(self.check_not_closed(identity)),
        }
    }

    /// Refuses a closed invitation. It is reported as expired, since both affect only newcomers.
    fn check_not_closed(&self, identity: &Identity) -> Result<(), Refusal> {
        let key = format!("{CLOSED}{}", identity.invitation);
        match self.records.lock().get(&key) {
            Some(_) => Err(RefusalKind::Expired.because(
                "this invitation was closed when a member that came in on it was revoked",
            )),
            None => Ok(()),
        }
    }

    /// Whether the peer shows a roster record of its own admission, signed by a known member or by
    /// this agent. That covers peers admitted while this agent was away, or before it lost its
    /// records.
    fn is_vouched_for(&self, peer: &Peer) -> bool {
        let admission = peer
            .agent
            .as_ref()
            .and_then(|agent| agent.admission.as_ref());
        admission
            .and_then(|signed| self.verify(signed))
            .is_some_and(|(record, signer)| {
                let admits_peer =
                    decode_entry(&record).is_some_and(|entry| entry.key == peer.identity.key);
                let is_signed_here = signer.key == self.credential.identity().key;
                let is_signer_known =
                    || is_signed_here || self.key(&signer.name) == Some(signer.key);
                admits_peer && is_signer_known()
            })
    }

    /// Of two agents that ask for one name at the same moment, the first gets it.
    fn claim_name(&self, peer: &Peer) -> Result<(), Refusal> {
        let Identity { name, key, .. } = &peer.identity;
        if peer.agent.is_none() || self.key(name).is_some() {
            return Ok(());
        }
        let now = clock::now();
        let mut claims = self.claims.lock();
        claims.retain(|_, claim| now - claim.made < CLAIM_LIFETIME);
        let claim = claims.entry(name.clone()).or_insert_with(|| NameClaim {
            key: key.clone(),
            made: now,
        });
        if claim.key == *key {
            Ok(())
        } else {
            Err(name_taken(name))
        }
    }

    /// Refuses a second running agent with the same key, such as one from a copied state folder.
    fn check_key_is_free(&self, peer: &Peer) -> Result<(), Refusal> {
        let (Some(agent), ours) = (&peer.agent, self.credential.identity()) else {
            return Ok(());
        };
        let name = &peer.identity.name;
        if *name == ours.name && peer.identity.key != ours.key {
            return Err(name_taken(name));
        }
        let has_twin = self.connection(name).is_some_and(|live| {
            live.identity.key == peer.identity.key
                && live
                    .agent
                    .as_ref()
                    .is_some_and(|live| live.instance != agent.instance)
        });
        match has_twin || *name == ours.name {
            true => Err(RefusalKind::KeyInUse
                .because(format!("a running agent already has the key of {name}"))),
            false => Ok(()),
        }
    }
}

fn name_taken(name: &NodeName) -> Refusal {
    RefusalKind::NameTaken.because(format!(
        "the name {name} is taken by a node with another key"
    ))
}

impl Gate for Roster {
    fn hello(&self) -> AgentHello {
        let records = self.records.lock();
        let own_record = records.get(&node_key(&self.credential.identity().name));
        AgentHello {
            admission: own_record.map(|record| record.signed.clone().into()),
            ..self.hello.clone()
        }
    }

    /// Refuses a peer that is revoked, that has a running agent's key, or that is new and has an
    /// expired invitation or a name that is taken.
    fn admit(&self, peer: &Peer) -> Result<(), Refusal> {
        if peer.agent.is_none() {
            self.check_not_rebuilding()?;
        }
        self.check_unrevoked(&peer.identity)?;
        self.check_key_is_free(peer)?;
        self.check_welcome(&key_of(peer), &peer.identity)
            .or_else(|refusal| {
                // A newcomer has no roster yet, and the node that it was sent to may be an old one.
                let sent_there = peer.direction == Direction::Dialled && self.is_newcomer();
                let excused = refusal.kind == RefusalKind::Expired
                    && (sent_there || self.is_vouched_for(peer));
                if excused { Ok(()) } else { Err(refusal) }
            })?;
        self.claim_name(peer)
    }

    fn refused(&self, from: Option<Ends>, refusal: &Refusal) {
        let now = clock::now();
        let mut last = self.last_refusal.lock();
        if last.is_none_or(|(kind, at)| kind != refusal.kind || now - at > REFUSAL_LOG_INTERVAL) {
            *last = Some((refusal.kind, now));
            let from = from.map_or("a relayed peer".to_owned(), |ends| {
                ends.remote.ip().to_string()
            });
            self.events.log(
                Level::Warning,
                "peer_refused",
                format!("refused {from}: {refusal}"),
            );
        }
    }
}
