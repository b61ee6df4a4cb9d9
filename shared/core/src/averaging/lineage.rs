//! Which state the members of a training run go on from.
//!
//! Training members average changes to a state, which only makes sense if all hold the same one.
//! Each declares its [`Lineage`]. One lineage *leads*, and a member that holds another must first
//! load the leading state from a peer.

use serde::{Deserialize, Serialize};

use super::MemberRole;
use crate::cluster::{MemberId, MemberName, Position};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    #[serde(flatten)]
    pub position: Position,
    /// Of the parameters. Without one, the member's are taken to be like any others.
    pub digest: Option<u64>,
    /// It is catching up: it takes part at weight 0, and its own state counts for nothing.
    pub follows: bool,
    /// It was in a later attempt, and could not learn how that ended.
    pub unsure: bool,
    /// Its script has finished, and it takes part only to end with the others. It needs no
    /// company for that.
    pub closing: bool,
    /// Without one, the run has no identity, and the highest round leads.
    pub quorum: Option<Quorum>,
    pub resumes: Resumes,
    /// Drawn at random by its trainer, which an agent that has restarted so knows again.
    #[serde(rename = "life")]
    pub trainer_nonce: u64,
    /// Lower for those that attached earlier. The agent sets it.
    pub seniority: u64,
    /// The id that it votes under, if it has a quorum. The agent sets it.
    pub voter: Option<MemberId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quorum {
    /// Both sides of a split go on.
    Any,
    Majority,
}

/// From which of the agents' checkpoints a member would start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resumes {
    #[default]
    Never,
    /// Those of a run that has not ended.
    Unfinished,
    Always,
}

impl Lineage {
    pub fn is_like(&self, other: &Self) -> bool {
        let digests = self.digest.zip(other.digest);
        self.position.is_same(&other.position) && digests.is_none_or(|(a, b)| a == b)
    }

    /// Whether it was in the round that it holds, and does not have that from a checkpoint.
    pub fn is_voter(&self) -> bool {
        (self.voter.as_ref()).is_some_and(|id| self.position.has_voter(id))
    }
}

/// How a member's state compares with the leading one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    #[default]
    #[serde(rename = "level")]
    UpToDate,
    /// It has the same number of rounds, and other parameters.
    Differs,
    /// It has rounds of this history that the run has gone on without.
    Diverged,
    /// It is of another history.
    Foreign,
    Behind,
}

#[derive(Clone, Copy)]
pub(super) struct StateClaim<'a> {
    pub id: &'a MemberId,
    pub name: &'a MemberName,
    pub role: MemberRole,
    pub lineage: &'a Lineage,
}

impl StateClaim<'_> {
    /// A client comes last, since nobody could load its state.
    pub fn precedence(&self) -> impl Ord + use<> {
        let is_client = self.role == MemberRole::Client;
        (is_client, self.lineage.seniority, self.name.clone())
    }
}
