//! Who holds a key to the cluster, and which keys are revoked, as a console is told.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;

use crate::peer::RosterEntry;

/// The roster and the revocations, as `zwerm cluster list` shows them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holders {
    /// The roster's entries. A revoked entry stays until another key takes its node's name.
    pub entries: Vec<RosterEntry>,
    pub revocations: Vec<Revocation>,
    /// The invitations that admit nobody new, because a member that joined by them is revoked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<String>,
}

/// A revoked key, and who revoked it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    /// The key of a member or of an invitation.
    pub key: String,
    pub by: NodeName,
}

impl Holders {
    /// Who revoked `key`, if anyone did.
    pub fn revoker(&self, key: &str) -> Option<&NodeName> {
        let found = self.revocations.iter().find(|own| own.key == key);
        found.map(|own| &own.by)
    }

    /// Who revoked the entry's own key or its invitation, if anyone did.
    pub fn revoker_of(&self, entry: &RosterEntry) -> Option<&NodeName> {
        (self.revoker(&entry.key)).or_else(|| self.revoker(&entry.invitation))
    }
}
