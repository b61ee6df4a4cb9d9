//! The two kinds of barrier. CuPy's barrier counts the clients that wait now, and PyTorch's counts
//! arrivals under a key.
//!
//! [`Store::gather`] handles an arrival at CuPy's barrier, and [`Store::arrive`] an arrival at
//! PyTorch's.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::messages::ClientId;
use super::waits::{Goal, Wait, Waits};
use super::{Blob, Reply, Store};
use crate::cluster::{Duration, NodeName};

/// How many cohorts are remembered, and how many keys for each. The oldest are forgotten first.
/// Their barriers then stay open, as every used barrier does on PyTorch's own server.
const MAX_COHORTS: usize = 256;
const MAX_KEYS: usize = 256;

/// Clients that have passed barriers together, and the keys of those barriers. If the clients reuse
/// such a key, they wait for one another again.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Cohort {
    members: BTreeSet<ClientId>,
    keys: VecDeque<Blob>,
    /// How many members have disconnected. The others still wait for that many replacements.
    #[serde(default)]
    departed: usize,
}

impl Cohort {
    /// Whether this cohort has passed the barrier `key` before, and is of that size.
    fn meets_at(&self, key: &Blob, size: i64) -> bool {
        (self.members.len() + self.departed) as i64 == size && self.keys.contains(key)
    }
}

/// What the store remembers of past barriers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Barriers {
    #[serde(rename = "crews")]
    cohorts: VecDeque<Cohort>,
    /// How many clients came from each node to CuPy's last barrier.
    #[serde(rename = "last_gathering")]
    pub last_cupy_barrier: BTreeMap<NodeName, usize>,
}

impl Barriers {
    /// Takes a client that has disconnected out of its cohorts.
    pub fn leave(&mut self, client: &ClientId) {
        self.cohorts.retain_mut(|cohort| {
            cohort.departed += usize::from(cohort.members.remove(client));
            !cohort.members.is_empty()
        });
    }

    /// The cohort in which `client` has passed this barrier before, if it has.
    fn cohort(&self, key: &Blob, client: &ClientId, size: i64) -> Option<&BTreeSet<ClientId>> {
        let fits = |cohort: &&Cohort| cohort.members.contains(client) && cohort.meets_at(key, size);
        self.cohorts.iter().find(fits).map(|cohort| &cohort.members)
    }

    /// Lets a newcomer replace a member that has left, if the others are waiting for it.
    fn replace_departed(&mut self, key: &Blob, client: &ClientId, size: i64, waits: &Waits) {
        let goal = Goal::Barrier { key: key.clone() };
        let wants = |cohort: &&mut Cohort| {
            let has_vacancy = cohort.departed > 0 && cohort.meets_at(key, size);
            let is_waiting = || {
                waits
                    .on(&goal)
                    .any(|wait| cohort.members.contains(&wait.client))
            };
            has_vacancy && !cohort.members.contains(client) && is_waiting()
        };
        if let Some(cohort) = self.cohorts.iter_mut().find(wants) {
            cohort.members.insert(client.clone());
            cohort.departed -= 1;
        }
    }

    pub fn forget_key(&mut self, key: &Blob) {
        for cohort in &mut self.cohorts {
            cohort.keys.retain(|own| own != key);
        }
    }

    /// Remembers that `members` have passed the barrier `key` together.
    fn record_passage(&mut self, key: &Blob, members: BTreeSet<ClientId>) {
        let known = self
            .cohorts
            .iter()
            .position(|cohort| cohort.members == members && cohort.departed == 0);
        let mut cohort = known
            .and_then(|index| self.cohorts.remove(index))
            .unwrap_or(Cohort {
                members,
                keys: VecDeque::new(),
                departed: 0,
            });
        cohort.keys.retain(|own| own != key);
        cohort.keys.push_front(key.clone());
        cohort.keys.truncate(MAX_KEYS);
        self.cohorts.push_front(cohort);
        self.cohorts.truncate(MAX_COHORTS);
    }
}

impl Store {
    /// Handles a client's arrival at PyTorch's barrier, and releases the waiters if it is complete.
    ///
    /// On its first use, a barrier opens when the counter under `key` reaches `size`. If the
    /// client's cohort has passed it before, it opens when the whole cohort waits again.
    pub(super) fn arrive(
        &mut self,
        now: Duration,
        client: &ClientId,
        key: &Blob,
        size: i64,
    ) -> Result<(), String> {
        let total = self.table.add(key, 1)?;
        self.written(key);
        self.barriers
            .replace_departed(key, client, size, &self.waits);
        let goal = Goal::Barrier { key: key.clone() };
        self.waits.insert(Wait {
            client: client.clone(),
            since: now,
            goals: [goal.clone()].into(),
            size,
        });
        let waiting = || self.waits.on(&goal);
        let passing: BTreeSet<_> = match self.barriers.cohort(key, client, size) {
            Some(_) if self.waits.count_on(&goal) < size as usize => return Ok(()),
            Some(cohort)
                if waiting()
                    .filter(|wait| cohort.contains(&wait.client))
                    .count()
                    < size as usize =>
            {
                return Ok(());
            }
            Some(cohort) => cohort.clone(),
            None if total < size => return Ok(()),
            None => {
                let is_again =
                    |wait: &&Wait| self.barriers.cohort(key, &wait.client, wait.size).is_some();
                waiting()
                    .filter(|wait| !is_again(wait))
                    .map(|wait| wait.client.clone())
                    .collect()
            }
        };
        for client in &passing {
            self.release(client);
        }
        if size > 1 && passing.len() as i64 == size {
            self.barriers.record_passage(key, passing);
        }
        Ok(())
    }

    /// Handles a client's arrival at CuPy's barrier.
    pub(super) fn gather(&mut self, now: Duration, client: &ClientId) -> Result<(), String> {
        let size = self
            .spec
            .world_size
            .ok_or("a barrier needs a world size: open the store with --world-size N")?;
        self.waits.insert(Wait {
            client: client.clone(),
            since: now,
            goals: [Goal::CupyBarrier].into(),
            size: size.into(),
        });
        self.release_cupy_barrier();
        Ok(())
    }

    /// Releases CuPy's barrier if enough clients wait. A waiter whose endpoint is unreachable or
    /// still catching up may have gone, and so does not count.
    pub(super) fn release_cupy_barrier(&mut self) {
        let size = self
            .spec
            .world_size
            .map_or(usize::MAX, |size| size.max(1) as usize);
        while self.waits.count_on(&Goal::CupyBarrier) >= size {
            let waiting = self.waits.on(&Goal::CupyBarrier).map(|wait| &wait.client);
            let present: Vec<_> = waiting
                .filter(|id| self.is_up_to_date(&id.0))
                .take(size)
                .cloned()
                .collect();
            if present.len() < size {
                return;
            }
            self.barriers.last_cupy_barrier.clear();
            for client in present {
                self.release(&client);
                *self.barriers.last_cupy_barrier.entry(client.0).or_default() += 1;
            }
        }
    }

    fn release(&mut self, client: &ClientId) {
        self.waits.remove(client);
        self.reply(client, Reply::Released);
    }
}
