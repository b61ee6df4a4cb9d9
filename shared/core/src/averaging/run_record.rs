//! TODO

use serde::{Deserialize, Serialize};

use super::MAX_GROUP;
use crate::cluster::{MemberId, NodeName, Position, RunName, Voter};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub run: RunName,
    /// The latest position that this agent has heard of.
    pub tip: Position,
    /// All members closed there.
    pub ended: bool,
    /// This node has had a member in it. Other records are not announced.
    pub is_own: bool,
    /// Those of this node's members, past and present.
    #[serde(rename = "seats")]
    pub slots: Vec<VoterSlot>,
    /// Voters that will never be in a round after `tip`, and whose vote nobody inherits.
    pub released: Vec<MemberId>,
    /// Voters of `tip`, and holders of proxies, that an operator has said are gone.
    pub dismissed: Vec<MemberId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
}

/// An agent has given the votes of its node's members, for one round, to one member. Any group can
/// see that a slot is empty, but only one can have its proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proxy {
    pub of: NodeName,
    /// It is for the round after this.
    pub after: Position,
    /// With the id that it is attached under.
    pub holder: Voter,
    /// It waits to be saved. Meanwhile it binds the agent, and gives no vote.
    pub is_pending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VoterSlot {
    pub voter: Voter,
    /// See [`super::Lineage::trainer_nonce`].
    #[serde(rename = "life")]
    pub trainer_nonce: u64,
    pub occupancy: Occupancy,
    /// What the exchange that it is in would lead to, if that has other voters than the tip.
    pub entered: Option<Position>,
    /// A round that the others may have committed on its word.
    pub doubt: Option<Position>,
    /// It may have been in rounds that this record does not know of.
    pub has_gaps: bool,
    /// The released voter that its trainer was before it came back, and whose rounds it still holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<MemberId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occupancy {
    Attached,
    /// Its agent has stopped or is drained, and its trainer waits to attach again.
    Suspended,
    /// Its agent has just started, and its trainer may be about to attach again.
    Awaited,
    Vacant,
}

/// The newest checkpoint of a run that a node keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub run: RunName,
    pub position: Position,
    /// The run ended with it.
    pub ended: bool,
}

impl VoterSlot {
    pub(super) fn has_left(&self) -> bool {
        matches!(self.occupancy, Occupancy::Vacant | Occupancy::Suspended)
    }

    /// Whether it cannot have helped to commit a round after `position`.
    pub(super) fn is_sure_of(&self, position: &Position) -> bool {
        !self.has_gaps && self.doubt_after(position).is_none()
    }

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

    /// Says whether more than the round has changed.
    pub(super) fn advance(&mut self, position: &Position) -> bool {
        if position.history == 0 || !position.is_later_than(&self.tip) {
            return false;
        }
        let is_news = self.proxy.take().is_some() || self.ended || !self.is_like_tip(position);
        (self.tip, self.ended) = (position.clone(), false);
        self.dismissed.clear();
        self.prune();
        is_news
    }

    pub(super) fn is_like_tip(&self, position: &Position) -> bool {
        (position.branch(), &position.voters) == (self.tip.branch(), &self.tip.voters)
    }

    pub(super) fn prune(&mut self) {
        let (tip, ended) = (&self.tip, self.ended);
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

    /// Gives up those of the empty slots that are `due`, and of which all is known.
    pub(super) fn release(&mut self, due: impl Fn(&MemberId) -> bool) -> bool {
        let is_free = |slot: &&VoterSlot| {
            slot.has_left() && slot.is_sure_of(&self.tip) && due(&slot.voter.id)
        };
        let (freed, before) = (self.slots.iter().filter(is_free), self.released.len());
        add_voters(
            &mut self.released,
            freed.map(|slot| &slot.voter.id),
            &self.tip,
        );
        self.released.len() > before
    }
}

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
