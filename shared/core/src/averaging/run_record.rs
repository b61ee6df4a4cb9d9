//! The record that an agent stores and announces for each training run.
//!
//! Start at [`RunRecord`]. A *voter* is a member of the last committed round, whose vote counts
//! towards the next round's quorum.

use serde::{Deserialize, Serialize};

use super::MAX_GROUP;
use crate::cluster::{MemberId, NodeName, Position, RunName, Voter};

/// What one agent knows of a training run's progress and of its voters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub run: RunName,
    /// The latest position that this agent has heard of.
    pub tip: Position,
    /// All members closed at `tip`.
    pub ended: bool,
    /// This node has had a member in the run. Only such records are announced.
    pub is_own: bool,
    /// The slots of this node's members, past and present.
    #[serde(rename = "seats")]
    pub slots: Vec<VoterSlot>,
    /// Voters that will never be in a round after `tip`, and whose vote nobody inherits.
    pub released: Vec<MemberId>,
    /// Voters of `tip`, and holders of proxies, that an operator has said are gone.
    pub dismissed: Vec<MemberId>,
    /// The proxy that this node has granted for the round after `tip`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
}

/// An agent's grant of its node's votes, for one round, to one member. Any group can see that a
/// slot is empty, but only one group can hold its proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proxy {
    /// The node whose votes are granted.
    pub of: NodeName,
    /// The proxy is valid for the round that follows this position.
    pub after: Position,
    /// The member that holds the proxy, with the id that it is attached under.
    pub holder: Voter,
    /// The proxy is not yet on disk. It already binds the agent, but gives no vote.
    pub is_pending: bool,
}

/// The durable state of one voter on this node. It outlasts the voter's trainer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VoterSlot {
    pub voter: Voter,
    /// See [`super::Lineage::trainer_nonce`].
    #[serde(rename = "life")]
    pub trainer_nonce: u64,
    pub occupancy: Occupancy,
    /// The position that the voter's current exchange leads to, if that has other voters than the
    /// tip.
    pub entered: Option<Position>,
    /// A round that the voter was prepared in, and that others may have committed.
    pub doubt: Option<Position>,
    /// The voter may have been in rounds that this record does not know of.
    pub has_gaps: bool,
    /// The released voter that this trainer was before it came back, and whose rounds it still
    /// holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<MemberId>,
}

/// Whether a slot's trainer is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occupancy {
    Attached,
    /// The agent has stopped or is drained, and the trainer waits to attach again.
    Suspended,
    /// The agent has just started, and the trainer may be about to attach again.
    Awaited,
    /// The trainer has ended.
    Vacant,
}

/// The newest checkpoint of a run that a node keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub run: RunName,
    pub position: Position,
    /// This is the run's final checkpoint.
    pub ended: bool,
}

impl VoterSlot {
    pub(super) fn has_left(&self) -> bool {
        matches!(self.occupancy, Occupancy::Vacant | Occupancy::Suspended)
    }

    /// Whether the voter cannot have helped to commit a round after `position`.
    pub(super) fn is_sure_of(&self, position: &Position) -> bool {
        !self.has_gaps && self.doubt_after(position).is_none()
    }

    /// The round after `position` that the voter may have helped to commit.
    pub(super) fn doubt_after(&self, position: &Position) -> Option<&Position> {
        (self.doubt.as_ref()).filter(|doubt| doubt.is_later_than(position))
    }
}

impl RunRecord {
    pub(super) fn new(run: RunName) -> Self {
        Self {
            run,
            tip: Position::default(),
            ended: false,
            is_own: false,
            slots: Vec::new(),
            released: Vec::new(),
            dismissed: Vec::new(),
            proxy: None,
        }
    }

    pub(super) fn has_members(&self) -> bool {
        (self.slots.iter()).any(|slot| slot.occupancy == Occupancy::Attached)
    }

    /// Moves the tip to `position` if that is later. Returns whether more than the round has
    /// changed.
    pub(super) fn advance(&mut self, position: &Position) -> bool {
        if position.history == 0 || !position.is_later_than(&self.tip) {
            return false;
        }
        let has_changed = self.proxy.take().is_some() || self.ended || !self.is_like_tip(position);
        self.tip = position.clone();
        self.ended = false;
        self.dismissed.clear();
        self.prune();
        has_changed
    }

    /// Whether `position` has the branch and the voters of the tip.
    pub(super) fn is_like_tip(&self, position: &Position) -> bool {
        (position.branch(), &position.voters) == (self.tip.branch(), &self.tip.voters)
    }

    /// Drops the slots and releases that no longer bear on any vote.
    pub(super) fn prune(&mut self) {
        let tip = &self.tip;
        let ended = self.ended;
        let votes = |id: &MemberId| !ended && tip.has_voter(id);
        self.released.retain(votes);
        for slot in &mut self.slots {
            slot.doubt.take_if(|doubt| !doubt.is_later_than(tip));
        }
        self.slots.retain(|slot| {
            let has_voted = votes(&slot.voter.id) || slot.former.as_ref().is_some_and(votes);
            slot.occupancy == Occupancy::Attached || slot.doubt.is_some() || has_voted
        });
        let mut excess = self.slots.len().saturating_sub(2 * MAX_GROUP);
        self.slots.retain(|slot| {
            let goes = excess > 0 && slot.occupancy == Occupancy::Vacant;
            excess -= usize::from(goes);
            !goes
        });
    }

    /// Releases the empty slots that are `due`, unless their voters may have been in a later round.
    /// Returns whether there were any.
    pub(super) fn release(&mut self, due: impl Fn(&MemberId) -> bool) -> bool {
        let is_free = |slot: &&VoterSlot| {
            slot.has_left() && slot.is_sure_of(&self.tip) && due(&slot.voter.id)
        };
        let freed = self.slots.iter().filter(is_free);
        let before = self.released.len();
        add_voters(
            &mut self.released,
            freed.map(|slot| &slot.voter.id),
            &self.tip,
        );
        self.released.len() > before
    }
}

/// Adds to `to` those of `ids` that are voters of the position `of`.
pub(super) fn add_voters<'a>(
    to: &mut Vec<MemberId>,
    ids: impl Iterator<Item = &'a MemberId>,
    of: &Position,
) {
    for id in ids.filter(|id| of.has_voter(id)) {
        if !to.contains(id) {
            to.push(id.clone());
        }
    }
}
