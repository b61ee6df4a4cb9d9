//! The ledger: which flows a member has applied, until the other end is known to have done alike.
//!
//! A member keeps the tensors that it offered in a turn, in their slot, until each neighbour has
//! said what it did with them. If one end applied the flow and the other did not, both keep their
//! slots. The other then *pays*: it pulls the old tensors in a later turn, and applies that flow.

use serde::{Deserialize, Serialize};

use super::cards::{Seat, Token};
use super::messages::{Claim, Word};
use super::{Balance, Unsettled};

/// One is for the turn at hand. When all are held, the oldest is written off.
pub const SLOTS: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub turn: u64,
    pub round: u64,
    pub slot: usize,
    accounts: Vec<Account>,
}

/// With one neighbour, for one turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    peer: Seat,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    /// The neighbour's turn.
    other: u64,
    weight: f64,
    /// The turn whose result holds the flow, until the trainer has taken that.
    pending_in: Option<u64>,
}

/// A flow that the neighbour has applied, and this member has not.
#[derive(Clone, Debug, PartialEq)]
pub struct Debt {
    pub own: u64,
    pub other: u64,
    pub weight: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The latest turn that has begun, and the latest that is over.
    pub turn: u64,
    pub ended: u64,
    /// Oldest first.
    holds: Vec<Hold>,
}

impl Account {
    fn debts(&self, turn: u64, word: &Word) -> impl Iterator<Item = Debt> {
        let is_owed = |claim: &&Claim| {
            let is_sound = claim.weight > 0.0 && claim.weight <= 1.0;
            claim.made && is_sound && self.entries.iter().all(|entry| entry.other != claim.own)
        };
        word.claims_on(turn).filter(is_owed).map(move |claim| Debt {
            own: turn,
            other: claim.own,
            weight: claim.weight,
        })
    }

    /// For a turn that is over. `None` if nothing is left to settle.
    fn balance(&self, turn: u64, word: Option<&Word>) -> Option<Balance> {
        let is_applied = self.entries.iter().any(|entry| entry.pending_in.is_none());
        let unknown = Some(if is_applied {
            Balance::Unconfirmed
        } else {
            Balance::Unknown
        });
        let Some(word) = word else { return unknown };
        let theirs = |entry: &Entry| word.claims_on(turn).find(|claim| claim.own == entry.other);
        let is_open = |entry: &&Entry| {
            !word.has_released(entry.other) && theirs(entry).is_none_or(|claim| !claim.made)
        };
        let is_paying = self.entries.iter().any(|entry| entry.pending_in.is_some());
        if is_paying || self.debts(turn, word).next().is_some() {
            return Some(Balance::Owes);
        }
        if let Some(entry) = self.entries.iter().find(is_open) {
            let is_known = entry.other <= word.ended;
            return if is_known {
                Some(Balance::Owed)
            } else {
                unknown
            };
        }
        let may_claim = word.heard < turn && !is_applied;
        unknown.filter(|_| may_claim || word.claims_on(turn).any(|claim| !claim.made))
    }
}

impl Ledger {
    /// Whether it could have been made by these rules, as one that a trainer hands back must.
    pub fn is_sound(&self) -> bool {
        let fits = |hold: &Hold| hold.slot < SLOTS && hold.turn <= self.turn;
        self.holds.len() <= SLOTS && self.holds.iter().all(fits) && self.turn < u64::MAX / 2
    }

    /// Begins a turn. Returns its slot, and what was written off to make room.
    pub fn open(&mut self, round: u64, peers: Vec<Seat>) -> (usize, Vec<(u64, Seat)>) {
        let free = (0..SLOTS).find(|slot| self.holds.iter().all(|hold| hold.slot != *slot));
        let (slot, lost) = free.map(|slot| (slot, Vec::new())).unwrap_or_else(|| {
            let Hold {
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
        self.turn += 1;
        self.holds.push(Hold {
            turn: self.turn,
            round,
            slot,
            accounts: peers.into_iter().map(account).collect(),
        });
        (slot, lost)
    }

    /// Ends the turn at hand. Its flows count if the trainer has `taken` its result.
    pub fn close(&mut self, taken: bool) {
        self.ended = self.turn;
        for account in self.holds.iter_mut().flat_map(|hold| &mut hold.accounts) {
            account.entries.retain_mut(|entry| {
                entry.pending_in.take().is_none() || taken && entry.weight > 0.0
            });
        }
        self.forget(|_, _| false);
    }

    pub fn hold(&self, turn: u64) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.turn == turn)
    }

    pub fn slots(&self) -> Vec<usize> {
        self.holds.iter().map(|hold| hold.slot).collect()
    }

    /// Notes a flow of the turn at hand. One of weight 0 only keeps the neighbour's slot meanwhile.
    pub fn claim(&mut self, peer: Token, Debt { own, other, weight }: Debt) {
        let pending_in = Some(self.turn);
        if let Some(account) = self.account_mut(own, peer) {
            account.entries.push(Entry {
                other,
                weight,
                pending_in,
            });
        }
    }

    pub fn withdraw(&mut self, peer: Token, own: u64, other: u64) {
        if let Some(account) = self.account_mut(own, peer) {
            (account.entries).retain(|entry| entry.other != other || entry.pending_in.is_none());
        }
    }

    /// The turns that are held for that member, and the claims from them.
    pub fn statement(&self, peer: Token) -> (Vec<u64>, Vec<Claim>) {
        let (mut holds, mut claims) = (Vec::new(), Vec::new());
        for (hold, account) in self.accounts().filter(|(_, a)| a.peer.token == peer) {
            holds.push(hold.turn);
            claims.extend(account.entries.iter().map(|entry| Claim {
                own: hold.turn,
                other: entry.other,
                weight: entry.weight,
                made: entry.pending_in.is_none(),
            }));
        }
        (holds, claims)
    }

    pub fn debts(&self, word: &Word) -> Vec<Debt> {
        let with_peer = |(hold, account): &(&Hold, &Account)| {
            account.peer.token == word.token && hold.turn <= self.ended
        };
        let accounts = self.accounts().filter(with_peer);
        accounts
            .flat_map(|(hold, a)| a.debts(hold.turn, word))
            .collect()
    }

    /// Closes the accounts that this word settles and, if `forgiving`, those that are one-sided.
    pub fn reconcile(&mut self, word: &Word, forgiving: bool) {
        let ended = self.ended;
        for hold in self.holds.iter_mut().filter(|hold| hold.turn <= ended) {
            hold.accounts.retain(|account| {
                account.peer.token != word.token
                    || (account.balance(hold.turn, Some(word)))
                        .is_some_and(|balance| !(forgiving && balance.is_one_sided()))
            });
        }
        self.forget(|_, _| false);
    }

    /// Closes the accounts of which `gone` says so, given their turn, whatever their balance.
    pub fn forget(&mut self, mut gone: impl FnMut(u64, &Seat) -> bool) {
        let ended = self.ended;
        self.holds.retain_mut(|hold| {
            hold.accounts
                .retain(|account| !gone(hold.turn, &account.peer));
            hold.turn > ended || !hold.accounts.is_empty()
        });
    }

    /// Follows a member to the next life of its agent.
    pub fn rename(&mut self, seat: &Seat) {
        let accounts = self.holds.iter_mut().flat_map(|hold| &mut hold.accounts);
        for account in accounts.filter(|account| account.peer.token == seat.token) {
            account.peer.id = seat.id.clone();
        }
    }

    /// The open accounts of the turns that are over, each with its turn and its member.
    pub fn unsettled<'a>(
        &'a self,
        word_of: impl Fn(Token) -> Option<&'a Word>,
    ) -> impl Iterator<Item = (u64, &'a Seat, Unsettled)> {
        let over = self.accounts().filter(|(hold, _)| hold.turn <= self.ended);
        over.filter_map(move |(hold, account)| {
            let unsettled = Unsettled {
                member: account.peer.name.clone(),
                round: hold.round,
                balance: account.balance(hold.turn, word_of(account.peer.token))?,
            };
            Some((hold.turn, &account.peer, unsettled))
        })
    }

    pub fn peers(&self) -> impl Iterator<Item = &Seat> {
        self.accounts().map(|(_, account)| &account.peer)
    }

    pub fn deals_with(&self, peer: Token) -> bool {
        self.peers().any(|seat| seat.token == peer)
    }

    fn accounts(&self) -> impl Iterator<Item = (&Hold, &Account)> {
        (self.holds.iter()).flat_map(|hold| hold.accounts.iter().map(move |a| (hold, a)))
    }

    fn account_mut(&mut self, turn: u64, peer: Token) -> Option<&mut Account> {
        let hold = self.holds.iter_mut().find(|hold| hold.turn == turn)?;
        hold.accounts.iter_mut().find(|a| a.peer.token == peer)
    }
}
