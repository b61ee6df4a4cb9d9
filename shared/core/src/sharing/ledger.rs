//! The ledger, which keeps the run's mean constant when an edge is used by only one of its ends.
//!
//! In a round, each end of an edge adds the *flow* `weight · (theirs − ours)` to its tensors. The
//! two flows cancel only if both ends add theirs, and no atomic commit ensures that. So a member
//! keeps the tensors that it offered in an attempt, in their slot, and has an *account* with each
//! neighbour until that neighbour has said what it did with them.
//!
//! If both ends applied the flow, or neither did, the account closes. If only one did, the other
//! has a *debt*, and both keep their slots. The debtor *pays* with a compensating step: in a later
//! attempt it pulls the old tensors, and applies the flow that it missed.
//!
//! Start at [`Ledger`]. An attempt calls [`Ledger::open`], [`Ledger::claim`] for each flow, and
//! [`Ledger::close`]. [`Ledger::reconcile`] later closes its accounts.

use serde::{Deserialize, Serialize};

use super::announcement::{Occupant, TrainerToken};
use super::messages::{FlowClaim, Update};
use super::{Balance, Unsettled};

/// The most slots of shared memory that a member has, including the current attempt's. When all are
/// held, the accounts of the oldest slot are written off.
pub const SLOTS: usize = 4;

/// The slot that holds one attempt's tensors, and the accounts for which it is kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldSlot {
    pub attempt: u64,
    pub round: u64,
    pub slot: usize,
    accounts: Vec<Account>,
}

/// The flows with one neighbour, for one attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    peer: Occupant,
    entries: Vec<FlowEntry>,
}

/// One flow that this member has applied, or is about to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FlowEntry {
    /// The number of the neighbour's attempt.
    #[serde(rename = "other")]
    peer_attempt: u64,
    weight: f64,
    /// The attempt whose result holds the flow, until the trainer has taken that.
    pending_in: Option<u64>,
}

/// The flow between an attempt of this member and an attempt of a neighbour.
#[derive(Clone, Debug, PartialEq)]
pub struct EdgeFlow {
    pub own_attempt: u64,
    pub peer_attempt: u64,
    pub weight: f64,
}

/// One member's open accounts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The number of the latest attempt that has begun.
    pub attempt: u64,
    /// The number of the latest attempt that is over.
    #[serde(rename = "ended")]
    pub last_ended_attempt: u64,
    /// The held slots, oldest first.
    #[serde(rename = "holds")]
    held_slots: Vec<HeldSlot>,
}

impl FlowEntry {
    /// Whether the flow is in this member's tensors.
    fn is_applied(&self) -> bool {
        self.pending_in.is_none()
    }

    /// Whether `update` shows that the neighbour has applied its side of this flow, or that it has
    /// freed its slot and so closed its account. `attempt` is this member's.
    fn is_settled(&self, attempt: u64, update: &Update) -> bool {
        let mut claims = update.claims_on(attempt);
        let their_side = claims.find(|claim| claim.sender_attempt == self.peer_attempt);
        update.has_released(self.peer_attempt) || their_side.is_some_and(|claim| claim.is_applied)
    }
}

impl Account {
    /// The flows that the neighbour says it has applied, and that this member has not.
    fn debts(&self, attempt: u64, update: &Update) -> impl Iterator<Item = EdgeFlow> {
        let is_owed = |claim: &&FlowClaim| {
            let is_sound = claim.weight > 0.0 && claim.weight <= 1.0;
            let has_own_side =
                (self.entries.iter()).any(|entry| entry.peer_attempt == claim.sender_attempt);
            claim.is_applied && is_sound && !has_own_side
        };
        update
            .claims_on(attempt)
            .filter(is_owed)
            .map(move |claim| EdgeFlow {
                own_attempt: attempt,
                peer_attempt: claim.sender_attempt,
                weight: claim.weight,
            })
    }

    /// The balance of an attempt that is over, given the neighbour's latest update. Returns `None`
    /// if nothing is left to settle.
    fn balance(&self, attempt: u64, update: Option<&Update>) -> Option<Balance> {
        let has_applied = self.entries.iter().any(FlowEntry::is_applied);
        let awaiting_neighbour = match has_applied {
            true => Balance::Unconfirmed,
            false => Balance::Unknown,
        };
        let Some(update) = update else {
            return Some(awaiting_neighbour);
        };

        // The attempt is over, so a flow that is still pending is a payment under way.
        let is_paying = !self.entries.iter().all(FlowEntry::is_applied);
        let has_debt = self.debts(attempt, update).next().is_some();
        if is_paying || has_debt {
            return Some(Balance::Owes);
        }

        // A flow that only this member has applied is owed once the neighbour's attempt is over.
        let unsettled = self
            .entries
            .iter()
            .find(|entry| !entry.is_settled(attempt, update));
        if let Some(entry) = unsettled {
            return Some(match entry.peer_attempt <= update.last_ended_attempt {
                true => Balance::Owed,
                false => awaiting_neighbour,
            });
        }

        // This member's flows are settled, but the neighbour may yet apply one of its own.
        let may_still_claim = update.acknowledged_attempt < attempt && !has_applied;
        let has_pending_claim = update.claims_on(attempt).any(|claim| !claim.is_applied);
        (may_still_claim || has_pending_claim).then_some(awaiting_neighbour)
    }
}

impl Ledger {
    /// Whether the ledger is within its limits. A ledger that a trainer hands back must be checked.
    pub fn is_sound(&self) -> bool {
        let fits = |held: &HeldSlot| held.slot < SLOTS && held.attempt <= self.attempt;
        self.held_slots.len() <= SLOTS
            && self.held_slots.iter().all(fits)
            && self.attempt < u64::MAX / 2
    }

    /// Begins an attempt. Returns its slot, and the accounts that were written off to free that
    /// slot.
    pub fn open(&mut self, round: u64, peers: Vec<Occupant>) -> (usize, Vec<(u64, Occupant)>) {
        let free = (0..SLOTS).find(|slot| self.held_slots.iter().all(|held| held.slot != *slot));
        let (slot, lost) = free.map(|slot| (slot, Vec::new())).unwrap_or_else(|| {
            let HeldSlot {
                slot,
                round,
                accounts,
                ..
            } = self.held_slots.remove(0);
            (
                slot,
                accounts.into_iter().map(|a| (round, a.peer)).collect(),
            )
        });
        let account = |peer| Account {
            peer,
            entries: Vec::new(),
        };
        self.attempt += 1;
        self.held_slots.push(HeldSlot {
            attempt: self.attempt,
            round,
            slot,
            accounts: peers.into_iter().map(account).collect(),
        });
        (slot, lost)
    }

    /// Ends the current attempt. Its flows count only if the trainer has `taken` its result.
    pub fn close(&mut self, taken: bool) {
        self.last_ended_attempt = self.attempt;
        for account in self
            .held_slots
            .iter_mut()
            .flat_map(|held| &mut held.accounts)
        {
            account.entries.retain_mut(|entry| {
                let was_applied = entry.pending_in.take().is_none();
                // A flow of weight 0 moves nothing, so it leaves nothing to settle.
                let is_applied_now = taken && entry.weight > 0.0;
                was_applied || is_applied_now
            });
        }
        self.free_unused_slots();
    }

    /// The slot that is held for that attempt, if it still is.
    pub fn held_slot(&self, attempt: u64) -> Option<&HeldSlot> {
        self.held_slots.iter().find(|held| held.attempt == attempt)
    }

    /// The indices of the slots that are held.
    pub fn slots(&self) -> Vec<usize> {
        self.held_slots.iter().map(|held| held.slot).collect()
    }

    /// Records a flow of the current attempt. A flow of weight 0 only makes the neighbour keep its
    /// slot meanwhile.
    pub fn claim(&mut self, peer: TrainerToken, flow: EdgeFlow) {
        let pending_in = Some(self.attempt);
        if let Some(account) = self.account_mut(flow.own_attempt, peer) {
            account.entries.push(FlowEntry {
                peer_attempt: flow.peer_attempt,
                weight: flow.weight,
                pending_in,
            });
        }
    }

    /// Removes a flow that has not been applied.
    pub fn withdraw(&mut self, peer: TrainerToken, flow: &EdgeFlow) {
        if let Some(account) = self.account_mut(flow.own_attempt, peer) {
            (account.entries)
                .retain(|entry| entry.peer_attempt != flow.peer_attempt || entry.is_applied());
        }
    }

    /// What to tell `peer`: the attempts whose slots are held for it, and the flows claimed in
    /// them.
    pub fn statement(&self, peer: TrainerToken) -> (Vec<u64>, Vec<FlowClaim>) {
        let mut held_attempts = Vec::new();
        let mut claims = Vec::new();
        for (held, account) in self.accounts().filter(|(_, a)| a.peer.token == peer) {
            held_attempts.push(held.attempt);
            claims.extend(account.entries.iter().map(|entry| FlowClaim {
                sender_attempt: held.attempt,
                recipient_attempt: entry.peer_attempt,
                weight: entry.weight,
                is_applied: entry.is_applied(),
            }));
        }
        (held_attempts, claims)
    }

    /// The flows that this member owes the sender of `update`.
    pub fn debts(&self, update: &Update) -> Vec<EdgeFlow> {
        let with_peer = |(held, account): &(&HeldSlot, &Account)| {
            account.peer.token == update.token && held.attempt <= self.last_ended_attempt
        };
        let accounts = self.accounts().filter(with_peer);
        accounts
            .flat_map(|(held, a)| a.debts(held.attempt, update))
            .collect()
    }

    /// Closes the accounts that this update settles. If `forgiving`, also closes one-sided
    /// accounts.
    pub fn reconcile(&mut self, update: &Update, forgiving: bool) {
        let last_ended = self.last_ended_attempt;
        for held in self
            .held_slots
            .iter_mut()
            .filter(|held| held.attempt <= last_ended)
        {
            held.accounts.retain(|account| {
                if account.peer.token != update.token {
                    return true;
                }
                let is_forgiven = |balance: Balance| forgiving && balance.is_one_sided();
                let balance = account.balance(held.attempt, Some(update));
                balance.is_some_and(|balance| !is_forgiven(balance))
            });
        }
        self.free_unused_slots();
    }

    /// Closes, whatever their balance, the accounts for which `gone(attempt, peer)` holds.
    pub fn forget(&mut self, mut gone: impl FnMut(u64, &Occupant) -> bool) {
        for held in &mut self.held_slots {
            held.accounts
                .retain(|account| !gone(held.attempt, &account.peer));
        }
        self.free_unused_slots();
    }

    /// Frees each slot whose attempt is over and has no account left.
    fn free_unused_slots(&mut self) {
        let last_ended = self.last_ended_attempt;
        (self.held_slots).retain(|held| held.attempt > last_ended || !held.accounts.is_empty());
    }

    /// Updates the id of a neighbour whose agent has restarted.
    pub fn update_peer_id(&mut self, occupant: &Occupant) {
        let accounts = self
            .held_slots
            .iter_mut()
            .flat_map(|held| &mut held.accounts);
        for account in accounts.filter(|account| account.peer.token == occupant.token) {
            account.peer.id = occupant.id.clone();
        }
    }

    /// The open accounts of the attempts that are over, each with its attempt and its member.
    pub fn unsettled<'a>(
        &'a self,
        update_of: impl Fn(TrainerToken) -> Option<&'a Update>,
    ) -> impl Iterator<Item = (u64, &'a Occupant, Unsettled)> {
        let over = self
            .accounts()
            .filter(|(held, _)| held.attempt <= self.last_ended_attempt);
        over.filter_map(move |(held, account)| {
            let unsettled = Unsettled {
                member: account.peer.name.clone(),
                round: held.round,
                balance: account.balance(held.attempt, update_of(account.peer.token))?,
            };
            Some((held.attempt, &account.peer, unsettled))
        })
    }

    pub fn peers(&self) -> impl Iterator<Item = &Occupant> {
        self.accounts().map(|(_, account)| &account.peer)
    }

    /// Whether any account with `peer` is open.
    pub fn deals_with(&self, peer: TrainerToken) -> bool {
        self.peers().any(|occupant| occupant.token == peer)
    }

    fn accounts(&self) -> impl Iterator<Item = (&HeldSlot, &Account)> {
        (self.held_slots.iter()).flat_map(|held| held.accounts.iter().map(move |a| (held, a)))
    }

    fn account_mut(&mut self, attempt: u64, peer: TrainerToken) -> Option<&mut Account> {
        let held = self
            .held_slots
            .iter_mut()
            .find(|held| held.attempt == attempt)?;
        held.accounts.iter_mut().find(|a| a.peer.token == peer)
    }
}
