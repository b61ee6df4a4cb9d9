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
    other: u64,
    weight: f64,
    /// The attempt whose result holds the flow, until the trainer has taken that.
    pending_in: Option<u64>,
}

/// The flow between this member's attempt `own` and a neighbour's attempt `other`.
#[derive(Clone, Debug, PartialEq)]
pub struct EdgeFlow {
    pub own: u64,
    pub other: u64,
    pub weight: f64,
}

/// One member's open accounts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The number of the latest attempt that has begun.
    pub attempt: u64,
    /// The number of the latest attempt that is over.
    pub ended: u64,
    /// The held slots, oldest first.
    holds: Vec<HeldSlot>,
}

impl Account {
    /// The flows that the neighbour says it has applied, and that this member has not.
    fn debts(&self, attempt: u64, update: &Update) -> impl Iterator<Item = EdgeFlow> {
        let is_owed = |claim: &&FlowClaim| {
            let is_sound = claim.weight > 0.0 && claim.weight <= 1.0;
            claim.made && is_sound && self.entries.iter().all(|entry| entry.other != claim.own)
        };
        update
            .claims_on(attempt)
            .filter(is_owed)
            .map(move |claim| EdgeFlow {
                own: attempt,
                other: claim.own,
                weight: claim.weight,
            })
    }

    /// The balance of an attempt that is over, given the neighbour's latest update. Returns `None`
    /// if nothing is left to settle.
    fn balance(&self, attempt: u64, update: Option<&Update>) -> Option<Balance> {
        let is_applied = self.entries.iter().any(|entry| entry.pending_in.is_none());
        let unknown = Some(if is_applied {
            Balance::Unconfirmed
        } else {
            Balance::Unknown
        });
        let Some(update) = update else { return unknown };
        let theirs = |entry: &FlowEntry| {
            update
                .claims_on(attempt)
                .find(|claim| claim.own == entry.other)
        };
        let is_open = |entry: &&FlowEntry| {
            !update.has_released(entry.other) && theirs(entry).is_none_or(|claim| !claim.made)
        };
        let is_paying = self.entries.iter().any(|entry| entry.pending_in.is_some());
        if is_paying || self.debts(attempt, update).next().is_some() {
            return Some(Balance::Owes);
        }
        if let Some(entry) = self.entries.iter().find(is_open) {
            let is_known = entry.other <= update.ended;
            return if is_known {
                Some(Balance::Owed)
            } else {
                unknown
            };
        }
        let may_claim = update.heard < attempt && !is_applied;
        unknown.filter(|_| may_claim || update.claims_on(attempt).any(|claim| !claim.made))
    }
}

impl Ledger {
    /// Whether the ledger is within its limits. A ledger that a trainer hands back must be checked.
    pub fn is_sound(&self) -> bool {
        let fits = |hold: &HeldSlot| hold.slot < SLOTS && hold.attempt <= self.attempt;
        self.holds.len() <= SLOTS && self.holds.iter().all(fits) && self.attempt < u64::MAX / 2
    }

    /// Begins an attempt. Returns its slot, and the accounts that were written off to free that
    /// slot.
    pub fn open(&mut self, round: u64, peers: Vec<Occupant>) -> (usize, Vec<(u64, Occupant)>) {
        let free = (0..SLOTS).find(|slot| self.holds.iter().all(|hold| hold.slot != *slot));
        let (slot, lost) = free.map(|slot| (slot, Vec::new())).unwrap_or_else(|| {
            let HeldSlot {
                slot,
                round,
                accounts,
                ..
            } = self.holds.remove(0);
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
        self.holds.push(HeldSlot {
            attempt: self.attempt,
            round,
            slot,
            accounts: peers.into_iter().map(account).collect(),
        });
        (slot, lost)
    }

    /// Ends the current attempt. Its flows count only if the trainer has `taken` its result.
    pub fn close(&mut self, taken: bool) {
        self.ended = self.attempt;
        for account in self.holds.iter_mut().flat_map(|hold| &mut hold.accounts) {
            account.entries.retain_mut(|entry| {
                entry.pending_in.take().is_none() || taken && entry.weight > 0.0
            });
        }
        self.forget(|_, _| false);
    }

    /// The slot that is held for that attempt, if it still is.
    pub fn hold(&self, attempt: u64) -> Option<&HeldSlot> {
        self.holds.iter().find(|hold| hold.attempt == attempt)
    }

    /// The indices of the slots that are held.
    pub fn slots(&self) -> Vec<usize> {
        self.holds.iter().map(|hold| hold.slot).collect()
    }

    /// Records a flow of the current attempt. A flow of weight 0 only makes the neighbour keep its
    /// slot meanwhile.
    pub fn claim(&mut self, peer: TrainerToken, EdgeFlow { own, other, weight }: EdgeFlow) {
        let pending_in = Some(self.attempt);
        if let Some(account) = self.account_mut(own, peer) {
            account.entries.push(FlowEntry {
                other,
                weight,
                pending_in,
            });
        }
    }

    /// Removes a flow that has not been applied.
    pub fn withdraw(&mut self, peer: TrainerToken, own: u64, other: u64) {
        if let Some(account) = self.account_mut(own, peer) {
            (account.entries).retain(|entry| entry.other != other || entry.pending_in.is_none());
        }
    }

    /// What to tell `peer`: the attempts whose slots are held for it, and the flows claimed in
    /// them.
    pub fn statement(&self, peer: TrainerToken) -> (Vec<u64>, Vec<FlowClaim>) {
        let mut holds = Vec::new();
        let mut claims = Vec::new();
        for (hold, account) in self.accounts().filter(|(_, a)| a.peer.token == peer) {
            holds.push(hold.attempt);
            claims.extend(account.entries.iter().map(|entry| FlowClaim {
                own: hold.attempt,
                other: entry.other,
                weight: entry.weight,
                made: entry.pending_in.is_none(),
            }));
        }
        (holds, claims)
    }

    /// The flows that this member owes the sender of `update`.
    pub fn debts(&self, update: &Update) -> Vec<EdgeFlow> {
        let with_peer = |(hold, account): &(&HeldSlot, &Account)| {
            account.peer.token == update.token && hold.attempt <= self.ended
        };
        let accounts = self.accounts().filter(with_peer);
        accounts
            .flat_map(|(hold, a)| a.debts(hold.attempt, update))
            .collect()
    }

    /// Closes the accounts that this update settles. If `forgiving`, also closes one-sided
    /// accounts.
    pub fn reconcile(&mut self, update: &Update, forgiving: bool) {
        let ended = self.ended;
        for hold in self.holds.iter_mut().filter(|hold| hold.attempt <= ended) {
            hold.accounts.retain(|account| {
                account.peer.token != update.token
                    || (account.balance(hold.attempt, Some(update)))
                        .is_some_and(|balance| !(forgiving && balance.is_one_sided()))
            });
        }
        self.forget(|_, _| false);
    }

    /// Closes, whatever their balance, the accounts for which `gone(attempt, peer)` holds.
    pub fn forget(&mut self, mut gone: impl FnMut(u64, &Occupant) -> bool) {
        let ended = self.ended;
        self.holds.retain_mut(|hold| {
            hold.accounts
                .retain(|account| !gone(hold.attempt, &account.peer));
            hold.attempt > ended || !hold.accounts.is_empty()
        });
    }

    /// Updates the id of a neighbour whose agent has restarted.
    pub fn update_peer_id(&mut self, occupant: &Occupant) {
        let accounts = self.holds.iter_mut().flat_map(|hold| &mut hold.accounts);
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
            .filter(|(hold, _)| hold.attempt <= self.ended);
        over.filter_map(move |(hold, account)| {
            let unsettled = Unsettled {
                member: account.peer.name.clone(),
                round: hold.round,
                balance: account.balance(hold.attempt, update_of(account.peer.token))?,
            };
            Some((hold.attempt, &account.peer, unsettled))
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
        (self.holds.iter()).flat_map(|hold| hold.accounts.iter().map(move |a| (hold, a)))
    }

    fn account_mut(&mut self, attempt: u64, peer: TrainerToken) -> Option<&mut Account> {
        let hold = self.holds.iter_mut().find(|hold| hold.attempt == attempt)?;
        hold.accounts.iter_mut().find(|a| a.peer.token == peer)
    }
}
