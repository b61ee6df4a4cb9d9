//! The waits under way, indexed by client and by goal. A client has at most one wait.
//!
//! Start at [`Waits::insert`] and [`Waits::reach`].

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Blob;
use super::messages::{ClientId, weight};
use crate::cluster::Duration;

/// One thing that a client waits for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Goal {
    /// CuPy's barrier, which has no name.
    #[serde(rename = "gathering")]
    CupyBarrier,
    Barrier {
        key: Blob,
    },
    Key {
        key: Blob,
    },
}

/// One client's wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Wait {
    pub client: ClientId,
    pub since: Duration,
    /// The goals that are not yet reached.
    pub goals: BTreeSet<Goal>,
    /// The number of clients that a barrier needs.
    pub size: i64,
}

/// Numbers the waits in the order of their arrival.
type Ticket = u64;

/// All waits of a store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Wait>", into = "Vec<Wait>")]
pub(super) struct Waits {
    all: BTreeMap<Ticket, Wait>,
    by_client: BTreeMap<ClientId, Ticket>,
    by_goal: BTreeMap<Goal, BTreeSet<Ticket>>,
    bytes: usize,
}

impl Goal {
    fn weight(&self) -> usize {
        match self {
            Self::CupyBarrier => 0,
            Self::Barrier { key } | Self::Key { key } => weight([key]),
        }
    }
}

impl From<Vec<Wait>> for Waits {
    fn from(list: Vec<Wait>) -> Self {
        let mut waits = Self::default();
        for wait in list {
            waits.insert(wait);
        }
        waits
    }
}

impl From<Waits> for Vec<Wait> {
    fn from(waits: Waits) -> Self {
        waits.all.into_values().collect()
    }
}

impl Waits {
    /// The memory that the awaited keys take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn has(&self, client: &ClientId) -> bool {
        self.by_client.contains_key(client)
    }

    pub fn insert(&mut self, wait: Wait) {
        let ticket = self.all.last_key_value().map_or(0, |(last, _)| last + 1);
        for goal in &wait.goals {
            self.bytes += goal.weight();
            self.by_goal.entry(goal.clone()).or_default().insert(ticket);
        }
        self.by_client.insert(wait.client.clone(), ticket);
        self.all.insert(ticket, wait);
    }

    /// Ends a client's wait, and returns whether it had one.
    pub fn remove(&mut self, client: &ClientId) -> bool {
        let Some(ticket) = self.by_client.remove(client) else {
            return false;
        };
        let goals = self
            .all
            .remove(&ticket)
            .into_iter()
            .flat_map(|wait| wait.goals);
        for goal in goals {
            self.unlist(&goal, ticket);
        }
        true
    }

    /// All waits, oldest first.
    pub fn all(&self) -> impl Iterator<Item = &Wait> {
        self.all.values()
    }

    /// The waits for `goal`, oldest first.
    pub fn on(&self, goal: &Goal) -> impl Iterator<Item = &Wait> + use<'_> {
        let tickets = self.by_goal.get(goal).into_iter().flatten();
        tickets.filter_map(|ticket| self.all.get(ticket))
    }

    pub fn count_on(&self, goal: &Goal) -> usize {
        self.by_goal.get(goal).map_or(0, BTreeSet::len)
    }

    /// Marks `goal` as reached for its oldest waiters, up to `most` of them. Ends the waits that
    /// then have no goal left, and returns their clients.
    pub fn reach(&mut self, goal: &Goal, most: usize) -> Vec<ClientId> {
        let tickets = self.by_goal.get(goal).into_iter().flatten();
        let mut released = Vec::new();
        for ticket in tickets.take(most).copied().collect::<Vec<_>>() {
            self.unlist(goal, ticket);
            if let Some(wait) = self.all.get_mut(&ticket)
                && wait.goals.remove(goal)
                && wait.goals.is_empty()
            {
                released.push(wait.client.clone());
            }
        }
        for client in &released {
            self.remove(client);
        }
        released
    }

    fn unlist(&mut self, goal: &Goal, ticket: Ticket) {
        self.bytes -= goal.weight();
        if let Some(tickets) = self.by_goal.get_mut(goal)
            && tickets.remove(&ticket)
            && tickets.is_empty()
        {
            self.by_goal.remove(goal);
        }
    }
}
