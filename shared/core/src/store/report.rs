//! Reports a store's contents: its keys, who waits for what, and who has not arrived.
//!
//! Start at [`Store::report`].

use std::collections::{BTreeMap, BTreeSet};

use super::table::Archived;
use super::waits::{Goal, Wait};
use super::{Absentee, Awaited, Contents, KeyStatus, Protocol, Store, WaitGroup, Waiter};
use crate::cluster::{Duration, NodeName};

/// A wait is listed under this many of the keys that it lacks.
const KEYS_OF_A_WAIT: usize = 16;

/// How many entries each list of a report has at most.
#[derive(Clone, Copy)]
pub struct Detail {
    wait_groups: usize,
    waiters: usize,
    absent: usize,
    keys: usize,
}

impl Detail {
    /// The limits for an announcement, which every node is sent.
    pub const BRIEF: Self = Self {
        wait_groups: 6,
        waiters: 16,
        absent: 16,
        keys: 32,
    };
    /// The limits for an operator's query.
    pub const FULL: Self = Self {
        wait_groups: 1_024,
        waiters: 4_096,
        absent: 64,
        keys: 10_000,
    };
}

impl Store {
    /// Describes the store. `nodes` are all the nodes of the cluster.
    pub fn report(&self, now: Duration, nodes: &[NodeName], detail: Detail) -> Contents {
        let table = &self.table;
        let entries = table.entries.iter().map(|(key, entry)| KeyStatus {
            key: key.to_string(),
            bytes: entry.value.len(),
            length: None,
            is_leftover: table.is_old(entry.era),
        });
        let queues = table.queues.iter().map(|(key, queue)| KeyStatus {
            key: key.to_string(),
            bytes: queue.values.iter().map(|value| value.len()).sum(),
            length: Some(queue.values.len()),
            is_leftover: table.is_old(Some(queue.era)),
        });
        let archived = table.archive.iter().map(|(key, old)| KeyStatus {
            key: key.to_string(),
            bytes: old.bytes(),
            length: match old {
                Archived::Value(_) => None,
                Archived::Queue(values) => Some(values.len()),
            },
            is_leftover: true,
        });
        let mut groups = BTreeMap::<&Goal, Vec<&Wait>>::new();
        for wait in self.waits.all() {
            for goal in wait.goals.iter().take(KEYS_OF_A_WAIT) {
                groups.entry(goal).or_default().push(wait);
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(goal, waits)| (matches!(goal, Goal::Key { .. }), waits[0].since));
        groups.truncate(detail.wait_groups);
        Contents {
            keys: table.entries.len() + table.archive.len(),
            queues: table.queues.len(),
            bytes: table.bytes,
            clients: self.clients.len(),
            waiting: self.waits.len(),
            leftovers: table.leftovers + table.archive.len(),
            leftover_used: self.leftover_used.as_ref().map(ToString::to_string),
            wait_groups: groups
                .iter()
                .map(|(goal, waits)| self.wait_group(now, goal, waits, nodes, detail))
                .collect(),
            listed: queues
                .chain(entries)
                .chain(archived)
                .take(detail.keys)
                .collect(),
        }
    }

    /// Describes the clients that wait for one goal.
    fn wait_group(
        &self,
        now: Duration,
        goal: &Goal,
        waits: &[&Wait],
        nodes: &[NodeName],
        detail: Detail,
    ) -> WaitGroup {
        let waiter = |wait: &&Wait| {
            let client = self.clients.get(&wait.client)?;
            let node = wait.client.0.clone();
            let reachable = self.is_attached(&node);
            Some(Waiter {
                node,
                process: client.process,
                protocol: client.protocol,
                seconds: now - wait.since,
                reachable,
            })
        };
        let waiters: Vec<_> = waits.iter().filter_map(waiter).collect();
        let mut present = BTreeMap::<&NodeName, usize>::new();
        for waiter in waiters.iter().filter(|waiter| waiter.reachable) {
            *present.entry(&waiter.node).or_default() += 1;
        }
        let (awaited, key, size) = match goal {
            Goal::CupyBarrier => (Awaited::Barrier, None, Some(waits[0].size)),
            Goal::Barrier { key } => (Awaited::Barrier, Some(key.to_string()), Some(waits[0].size)),
            Goal::Key { key } => (Awaited::Key, Some(key.to_string()), None),
        };
        let arrived = present.values().sum::<usize>();
        let absent = self.absent(goal, &waiters);

        // List a node for each client that is known to take part and has not arrived. If those are
        // too few to fill the barrier, the rest may be on any node that has sent no client.
        let mut known: Vec<_> = absent.iter().map(|absentee| &absentee.node).collect();
        if *goal == Goal::CupyBarrier {
            for (node, before) in &self.barriers.last_cupy_barrier {
                known.extend(std::iter::repeat_n(
                    node,
                    before.saturating_sub(present.get(node).copied().unwrap_or(0)),
                ));
            }
        }
        if (known.len() as i64) < size.map_or(1, |size| size.saturating_sub(arrived as i64)) {
            known.extend(
                nodes
                    .iter()
                    .filter(|node| self.spec.is_on(node) && !present.contains_key(node)),
            );
        }
        let missing = known
            .into_iter()
            .cloned()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        WaitGroup {
            awaited,
            key,
            size,
            arrived,
            missing,
            was_left: matches!(goal, Goal::Key { key } if self.table.archive.contains_key(key)),
            waiters: waiters.into_iter().take(detail.waiters).collect(),
            absent: absent.into_iter().take(detail.absent).collect(),
        }
    }

    /// The connected processes that do not wait for `goal`. A process may have several connections,
    /// and counts as present if any of them waits.
    fn absent(&self, goal: &Goal, waiters: &[Waiter]) -> BTreeSet<Absentee> {
        let present: BTreeSet<_> = waiters
            .iter()
            .filter(|w| w.reachable)
            .map(|w| (&w.node, w.process.pid))
            .collect();
        let others = self.clients.iter().filter(|(id, client)| {
            let could_arrive = *goal != Goal::CupyBarrier || client.protocol == Protocol::Cupy;
            could_arrive && !present.contains(&(&id.0, client.process.pid))
        });
        others
            .map(|(id, client)| Absentee {
                node: id.0.clone(),
                process: client.process,
            })
            .collect()
    }
}
