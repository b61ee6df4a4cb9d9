//! The roles that a member can have in an all-reduce.

use serde::{Deserialize, Serialize};

/// Whether a member contributes tensors, and whether it reduces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberRole {
    /// The member has tensors, and reduces.
    #[default]
    Full,
    /// The member reduces for others, and has no tensors.
    Auxiliary,
    /// The member has tensors, accepts no connections, and reduces nothing.
    Client,
}

impl MemberRole {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Auxiliary => "auxiliary",
            Self::Client => "client",
        }
    }
}
