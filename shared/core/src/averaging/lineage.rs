//! Identifies the state that a training member holds.
//!
//! Training members average changes to a state, which only makes sense if all hold the same state.
//! So each declares its [`Lineage`]. One lineage *leads*, and a member that holds another must
//! first load the leading state from a peer.

use serde::{Deserialize, Serialize};

use super::MemberRole;
use crate::cluster::{MemberId, MemberName, Position};

/// What a training member declares about its state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    #[serde(flatten)]
    pub position: Position,
    /// A hash of the parameters. Without one, they are assumed to match those of any other member.
    pub digest: Option<u64>,
    /// The member is a *follower*: it is catching up, so it takes part at weight 0, and its own
    /// state is ignored.
    pub follows: bool,
    /// The member was in a later attempt, and could not learn how that ended.
    pub unsure: bool,
    /// The member's script has finished, and it takes part only to end with the others. It needs no
    /// minimum of members for that.
    pub closing: bool,
    /// The voting rule. Without one, the run keeps no history, and the highest round leads.
    pub quorum: Option<Quorum>,
    /// Which of the agents' checkpoints the member may start from.
    pub resumes: Resumes,
    /// A random number that identifies the trainer's process, so that a restarted agent recognises
    /// it.
    #[serde(rename = "life")]
    pub trainer_nonce: u64,
    /// The order of attachment: lower is earlier. The agent sets this.
    pub seniority: u64,
    /// The id that the member votes under, if it has a voting rule. The agent sets this.
    pub voter: Option<MemberId>,
}

/// Which members must be present for a training run to continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quorum {
    /// Any group continues, so both sides of a partition do.
    Any,
    /// Only a group with a majority of the last round's members continues.
    Majority,
}

/// Which of the agents' checkpoints a member is willing to start from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resumes {
    #[default]
    Never,
    /// Only the checkpoints of a run that has not ended.
    Unfinished,
    Always,
}

impl Lineage {
    /// Whether two members hold the same state.
    pub fn is_like(&self, other: &Self) -> bool {
        let digests = self.digest.zip(other.digest);
        self.position.is_same(&other.position) && digests.is_none_or(|(a, b)| a == b)
    }

    /// Whether the member took part in the round that it holds, and did not load it from a
    /// checkpoint.
    pub fn is_voter(&self) -> bool {
        (self.voter.as_ref()).is_some_and(|id| self.position.has_voter(id))
    }
}

/// How a member's state compares with the leading state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    #[default]
    #[serde(rename = "level")]
    UpToDate,
    /// The state has the same number of rounds, but other parameters.
    Differs,
    /// The state has rounds of this history that the run has continued without.
    Diverged,
    /// The state belongs to another history.
    Foreign,
    /// The state is an ancestor of the leading state.
    Behind,
}

/// A member's claim to hold a training state.
#[derive(Clone, Copy)]
pub(super) struct StateClaim<'a> {
    pub id: &'a MemberId,
    pub name: &'a MemberName,
    pub role: MemberRole,
    pub lineage: &'a Lineage,
}

impl StateClaim<'_> {
    /// The order in which members are preferred as a source. A client comes last, since nobody
    /// could load its state.
    pub fn precedence(&self) -> impl Ord + use<> {
        let is_client = self.role == MemberRole::Client;
        (is_client, self.lineage.seniority, self.name.clone())
    }
}
