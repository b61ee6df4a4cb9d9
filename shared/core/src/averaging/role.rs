//! TODO

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberRole {
    /// It has tensors, and reduces.
    #[default]
    Full,
    /// It reduces, and has no tensors.
    Auxiliary,
    /// It accepts no connections, and reduces nothing.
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
