//! The chain of trust: an authority certifies an invitation's key, and the invitation certifies
//! each joiner's own key and name. Keys are Ed25519, and signatures are libp2p signed envelopes.
//!
//! `Authority::invite` makes an `Invitation`, whose text form is a token. `Invitation::accept`
//! makes a `Credential`, and verifying a credential's chain gives its holder's `Identity`.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jiff::Timestamp;
use libp2p::core::SignedEnvelope;
use libp2p::identity::Keypair;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::{Duration, NodeName, Role, SECRET_PREFIXES, sanitize};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::{Chain, Refusal, RefusalKind, Signed};
use zwerm_proto::{Failure, FailureKind};

const TOKEN_PREFIX: &str = SECRET_PREFIXES[0];
const CREDENTIAL_PREFIX: &str = SECRET_PREFIXES[1];
const AUTHORITY_PREFIX: &str = SECRET_PREFIXES[2];

/// The purpose of a signature. A signature made for one domain is invalid in any other.
#[derive(Clone, Copy, Debug)]
pub enum Domain {
    Invitation,
    Membership,
    Command,
    Record,
}

impl Domain {
    fn label(self) -> String {
        let purpose = match self {
            Self::Invitation => "invitation",
            Self::Membership => "membership",
            Self::Command => "command",
            Self::Record => "record",
        };
        format!("zwerm/1/{purpose}")
    }

    fn sign_envelope(self, key: &Keypair, payload: &impl Serialize) -> ByteBuf {
        let envelope =
            SignedEnvelope::new(key, self.label(), b"cbor".to_vec(), Cbor.encode(payload));
        envelope
            .expect("Ed25519 signing cannot fail")
            .into_protobuf_encoding()
            .into()
    }

    /// Returns the payload and its signer's peer id, if the signature is valid.
    fn verify_envelope<T: DeserializeOwned>(self, envelope: &[u8]) -> Option<(T, String)> {
        let envelope = SignedEnvelope::from_protobuf_encoding(envelope).ok()?;
        let (payload, key) = envelope
            .payload_and_signing_key(self.label(), b"cbor")
            .ok()?;
        Some((Cbor.decode(payload).ok()?, key.to_peer_id().to_string()))
    }
}

/// Why a token, credential or authority key cannot be read. No message quotes any part of the
/// secret.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("that is not a zwerm {0}, or is one of a later version: it should start with {1}")]
    WrongPrefix(&'static str, &'static str),
    #[error("the {0} is damaged: it was cut short or changed on its way here")]
    Damaged(&'static str),
}

impl From<CredentialError> for Failure {
    fn from(error: CredentialError) -> Self {
        FailureKind::Denied
            .because(error)
            .hint("copy it again whole, or ask for a new token")
    }
}

/// What an authority signs: the invitation's public key, and the rights that it gives.
#[derive(Clone, Serialize, Deserialize)]
struct InvitationTerms {
    cluster: String,
    key: String,
    role: Role,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    can_launch: bool,
    /// The expiry in Unix seconds.
    expires: Option<i64>,
    addresses: Vec<String>,
}

/// What an invitation signs: a joiner's public key and name.
#[derive(Serialize, Deserialize)]
struct Membership {
    key: String,
    name: NodeName,
}

/// What a valid chain says of its holder. Keys are libp2p peer ids.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub cluster: String,
    /// The public key of the cluster's authority.
    pub authority: String,
    /// The public key of the invitation that the holder joined with.
    pub invitation: String,
    /// The holder's own public key.
    pub key: String,
    pub name: NodeName,
    pub role: Role,
    /// The holder is an operator who may run tasks.
    pub can_launch: bool,
    /// The invitation's expiry in Unix seconds. It matters only until the key is in the roster.
    pub expires: Option<i64>,
    /// The cluster's addresses, as the invitation gave them.
    pub addresses: Vec<String>,
}

impl Identity {
    /// Verifies both signatures of a chain. Whether its authority is ours is not checked here.
    fn of(chain: &Chain) -> Option<Self> {
        let (terms, authority): (InvitationTerms, _) =
            Domain::Invitation.verify_envelope(&chain.invitation)?;
        let (member, invitation): (Membership, _) =
            Domain::Membership.verify_envelope(&chain.membership)?;
        let InvitationTerms {
            cluster,
            key,
            role,
            can_launch,
            expires,
            addresses,
        } = terms;
        (key == invitation).then(|| Self {
            cluster: sanitize(&cluster),
            authority,
            invitation,
            key: member.key,
            name: member.name,
            role,
            can_launch,
            expires,
            addresses,
        })
    }

    /// Fails if the invitation has expired by this machine's clock.
    pub fn check_expiry(&self) -> Result<(), Refusal> {
        match self
            .expires
            .filter(|&expires| expires <= Timestamp::now().as_second())
        {
            None => Ok(()),
            Some(expires) => {
                let when = Timestamp::from_second(expires).unwrap_or_default();
                let text = format!("the invitation of {} expired at {when}", self.name);
                Err(RefusalKind::Expired.because(text))
            }
        }
    }
}

/// A secret key and its accompanying data, as they are encoded in text.
#[derive(Serialize, Deserialize)]
struct Secret<T> {
    key: ByteBuf,
    /// The data that goes with the key: a cluster's name, a certificate or a chain.
    with: T,
}

fn to_text(prefix: &str, key: &Keypair, with: &impl Serialize) -> String {
    let key = key
        .clone()
        .try_into_ed25519()
        .expect("every key here is Ed25519");
    let secret = Secret {
        key: key.secret().as_ref().to_vec().into(),
        with,
    };
    format!("{prefix}{}", BASE64.encode(Cbor.encode(&secret)))
}

/// Decodes a secret. It may have been pasted with line breaks, quotes or a byte-order mark.
fn from_text<T: DeserializeOwned>(
    what: &'static str,
    prefix: &'static str,
    text: &str,
) -> Result<(Keypair, T), CredentialError> {
    // Pasting can add line breaks, quotes or a byte order mark anywhere in the text.
    let is_stray = |c: &char| c.is_whitespace() || "\"'`\u{feff}".contains(*c);
    let cleaned: String = text.chars().filter(|c| !is_stray(c)).collect();
    let body = cleaned
        .strip_prefix(prefix)
        .ok_or(CredentialError::WrongPrefix(what, prefix))?;
    let decode = || {
        let secret: Secret<T> = Cbor.decode(&BASE64.decode(body).ok()?).ok()?;
        Some((
            Keypair::ed25519_from_bytes(secret.key.into_vec()).ok()?,
            secret.with,
        ))
    };
    decode().ok_or(CredentialError::Damaged(what))
}

fn peer_id_of(key: &Keypair) -> String {
    key.public().to_peer_id().to_string()
}

/// The root of one cluster's trust, kept by the operator who made it.
pub struct Authority {
    key: Keypair,
    cluster: String,
}

impl Authority {
    pub fn new(cluster: &str) -> Self {
        Self {
            key: Keypair::generate_ed25519(),
            cluster: cluster.to_owned(),
        }
    }

    /// Creates an invitation for `role`. Without a `lifetime`, it never expires.
    pub fn invite(
        &self,
        role: Role,
        lifetime: Option<Duration>,
        addresses: &[String],
    ) -> Invitation {
        let can_launch = false;
        self.certify(role, can_launch, lifetime, addresses)
    }

    /// As [`Self::invite`], for an operator who may also run tasks.
    pub fn invite_launcher(&self, lifetime: Option<Duration>, addresses: &[String]) -> Invitation {
        let can_launch = true;
        self.certify(Role::Operator, can_launch, lifetime, addresses)
    }

    fn certify(
        &self,
        role: Role,
        can_launch: bool,
        lifetime: Option<Duration>,
        addresses: &[String],
    ) -> Invitation {
        let key = Keypair::generate_ed25519();
        let now = Timestamp::now().as_millisecond() as f64 / 1e3;
        let terms = InvitationTerms {
            cluster: self.cluster.clone(),
            key: peer_id_of(&key),
            role,
            can_launch,
            expires: lifetime.map(|lifetime| (now + lifetime.as_secs_f64()).round() as i64),
            addresses: addresses.to_vec(),
        };
        Invitation {
            certificate: Domain::Invitation.sign_envelope(&self.key, &terms),
            key,
        }
    }

    pub fn to_text(&self) -> String {
        to_text(AUTHORITY_PREFIX, &self.key, &self.cluster)
    }

    pub fn from_text(text: &str) -> Result<Self, CredentialError> {
        let (key, cluster) = from_text("authority key", AUTHORITY_PREFIX, text)?;
        Ok(Self { key, cluster })
    }
}

/// The right to join, for any number of holders. Its secret key is in the token, and is never sent
/// in a handshake.
pub struct Invitation {
    key: Keypair,
    certificate: ByteBuf,
}

impl Invitation {
    /// The invitation's public key, by which it is revoked.
    pub fn key(&self) -> String {
        peer_id_of(&self.key)
    }

    pub fn to_token(&self) -> String {
        to_text(TOKEN_PREFIX, &self.key, &self.certificate)
    }

    pub fn from_token(token: &str) -> Result<Self, CredentialError> {
        let (key, certificate): (_, ByteBuf) = from_text("token", TOKEN_PREFIX, token)?;
        match Domain::Invitation.verify_envelope::<InvitationTerms>(&certificate) {
            Some((terms, _)) if terms.key == peer_id_of(&key) => Ok(Self { key, certificate }),
            _ => Err(CredentialError::Damaged("token")),
        }
    }

    /// Makes a new key, and certifies it under `name`.
    pub fn accept(&self, name: &NodeName) -> Credential {
        let key = Keypair::generate_ed25519();
        let membership = Membership {
            key: peer_id_of(&key),
            name: name.clone(),
        };
        let chain = Chain {
            invitation: self.certificate.clone(),
            membership: Domain::Membership.sign_envelope(&self.key, &membership),
        };
        let identity = Identity::of(&chain).expect("an invitation is checked when it is read");
        Credential {
            key,
            chain,
            identity,
        }
    }
}

/// One agent's or one person's own key, with its chain.
#[derive(Clone)]
pub struct Credential {
    pub(crate) key: Keypair,
    pub(crate) chain: Chain,
    identity: Identity,
}

impl Credential {
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn to_text(&self) -> String {
        to_text(CREDENTIAL_PREFIX, &self.key, &self.chain)
    }

    pub fn from_text(text: &str) -> Result<Self, CredentialError> {
        let (key, chain) = from_text("credential", CREDENTIAL_PREFIX, text)?;
        match Identity::of(&chain) {
            Some(identity) if identity.key == peer_id_of(&key) => Ok(Self {
                key,
                chain,
                identity,
            }),
            _ => Err(CredentialError::Damaged("credential")),
        }
    }

    pub fn sign(&self, domain: Domain, payload: &impl Serialize) -> Signed {
        Signed {
            envelope: domain.sign_envelope(&self.key, payload),
            chain: self.chain.clone(),
        }
    }

    /// Returns the payload and its signer, if the signer is a member of this credential's cluster.
    pub fn verify<T: DeserializeOwned>(
        &self,
        domain: Domain,
        signed: &Signed,
    ) -> Result<(T, Identity), Refusal> {
        let damaged = || RefusalKind::Damaged.because("the signature does not hold");
        let (payload, signer) = domain
            .verify_envelope(&signed.envelope)
            .ok_or_else(damaged)?;
        Ok((payload, self.verify_chain(&signed.chain, &signer)?))
    }

    /// Checks that `chain` leads from this credential's authority to `key`.
    pub(crate) fn verify_chain(&self, chain: &Chain, key: &str) -> Result<Identity, Refusal> {
        let identity = Identity::of(chain)
            .filter(|identity| identity.key == key)
            .ok_or_else(|| {
                RefusalKind::Damaged
                    .because("the credential is damaged: its signatures do not hold")
            })?;
        let ours = &self.identity;
        if identity.authority == ours.authority {
            return Ok(identity);
        }
        let same_name = if identity.cluster == ours.cluster {
            ", of another authority"
        } else {
            ""
        };
        Err(RefusalKind::OtherCluster.because(format!(
            "{} belongs to another cluster (\"{}\"{same_name}), not to \"{}\"",
            identity.name, identity.cluster, ours.cluster
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invitation(authority: &Authority, role: Role) -> Invitation {
        authority.invite(
            role,
            Some(Duration::from_secs(60)),
            &["gpu1:7411".to_owned()],
        )
    }

    #[test]
    fn every_change_to_a_token_is_noticed() {
        let token = invitation(&Authority::new("lab"), Role::Node).to_token();
        for at in 0..token.len() {
            let mut changed = token.clone();
            changed.replace_range(at..=at, if &token[at..=at] == "A" { "Q" } else { "A" });
            // Ed25519 keys and signed bytes cover all that matters, so a change that passes must
            // have changed nothing.
            assert!(
                Invitation::from_token(&changed).map_or(true, |i| i.to_token() == token),
                "{at}"
            );
            assert!(Invitation::from_token(&token[..at]).is_err(), "{at}");
        }
    }

    #[test]
    fn a_token_survives_being_pasted() {
        let token = invitation(&Authority::new("lab"), Role::Node).to_token();
        let pasted = format!(" \"{}\r\n  {}\"\n", &token[..70], &token[70..]);
        assert_eq!(Invitation::from_token(&pasted).unwrap().to_token(), token);
    }

    #[test]
    fn a_viewer_cannot_borrow_an_operators_certificate() {
        let authority = Authority::new("lab");
        let name = "eve".parse().unwrap();
        let operator = invitation(&authority, Role::Operator).accept(&name);
        let viewer = invitation(&authority, Role::Viewer).accept(&name);
        let mut signed = viewer.sign(Domain::Command, &7);
        assert_eq!(
            operator
                .verify::<u8>(Domain::Command, &signed)
                .unwrap()
                .1
                .role,
            Role::Viewer
        );
        assert!(operator.verify::<u8>(Domain::Record, &signed).is_err());
        signed.chain.invitation = operator.chain.invitation.clone();
        assert!(operator.verify::<u8>(Domain::Command, &signed).is_err());
        signed.chain = operator.chain.clone();
        assert!(operator.verify::<u8>(Domain::Command, &signed).is_err());
    }
}
