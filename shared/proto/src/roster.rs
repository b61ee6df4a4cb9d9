//! Who holds a key to the cluster, and which keys are revoked, as a console is told.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;

use crate::peer::RosterEntry;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holders {
    /// Those that are revoked too, until another key takes a node's name.
    pub entries: Vec<RosterEntry>,
    pub revocations: Vec<Revocation>,
    /// The invitations that admit nobody new, because a member that came in on them is revoked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    /// A member's or an invitation's.
    pub key: String,
    pub by: NodeName,
}

impl Holders {
    pub fn revoker(&self, key: &str) -> Option<&NodeName> {
        let found = self.revocations.iter().find(|own| own.key == key);
        found.map(|own| &own.by)
    }

    /// Of its own key or of its invitation.
    pub fn revoker_of(&self, entry: &RosterEntry) -> Option<&NodeName> {
        (self.revoker(&entry.key)).or_else(|| self.revoker(&entry.invitation))
    }
}
