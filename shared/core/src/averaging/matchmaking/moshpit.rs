//! Splits a run's members into groups, as Moshpit all-reduce does, when one group cannot take all.
//!
//! If the members fill G groups of M, each group has a number, its *line*, and sends its member of
//! rank r to line (line × M + r) mod G for the next round. With M^d members that is Moshpit's grid:
//! any d rounds mix all with all. With members left over there are no lines, and the members of one
//! group are merely spread over the next groups as evenly as possible.
//!
//! [`Grouper::ideal`] is tried first, and [`Grouper::form_groups`] is the fallback.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::averaging::grid::GridLine;
use crate::averaging::messages::GroupRequest;
use crate::averaging::{Cuts, MemberRole};

/// One group, as indices into the pool.
pub(super) struct Selection {
    pub members: Vec<usize>,
    pub grid_line: Option<GridLine>,
}

/// Forms groups of `size` from a pool, for a run that has `members` in all.
pub(super) struct Grouper<'a> {
    pub pool: &'a [&'a GroupRequest],
    pub size: usize,
    pub members: usize,
    /// How many lines have been handed to groups that had none.
    pub opened: &'a mut usize,
    pub avoided_nodes: &'a Cuts,
}

impl Grouper<'_> {
    /// A full group that mixes as well as any could, if the pool holds one.
    pub fn ideal(&mut self) -> Option<Selection> {
        let pool = self.pool;
        let size = self.size;
        let Some(of) = self.lines() else {
            let most = size.div_ceil(self.members.div_ceil(size));
            let mut taken = BTreeMap::new();
            let fits = |index: &usize| {
                let parent = &pool[*index].parent;
                let taken = taken.entry(parent).or_insert(0);
                *taken += 1;
                parent.is_none() || *taken <= most
            };
            let members: Vec<_> = (0..pool.len()).filter(fits).take(size).collect();
            return (members.len() == size).then_some(Selection {
                members,
                grid_line: None,
            });
        };
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        let (grid_line, members) = (0..pool.len()).find_map(|index| {
            let grid_line = pool[index].grid_line.filter(|grid_line| grid_line.of == of);
            let queue = queues.entry((pool[index].round, grid_line)).or_default();
            queue.push(index);
            (queue.len() == size).then(|| (grid_line, queue.clone()))
        })?;
        Some(Selection {
            members,
            grid_line: grid_line.or_else(|| self.open_line()),
        })
    }

    /// Forms as many full groups as the pool holds, of the earliest arrivals, or else one short
    /// group. Members of one earlier group are spread round-robin over new lines, which restores
    /// the grid after a fault. Clients, and members that are cut from each other, go into different
    /// groups if possible.
    pub fn form_groups(&mut self) -> Vec<Selection> {
        let pool = self.pool;
        let size = self.size;
        let node = |index: usize| &pool[index].ticket.member.node.name;
        let mut order: Vec<_> = (0..pool.len())
            .filter(|&index| !self.avoided_nodes.contains_key(node(index)))
            .collect();
        if order.len() < size {
            order = (0..pool.len()).collect();
        }
        let mut groups = vec![Vec::new(); (order.len() / size).max(1)];
        let number = groups.len();
        order.truncate(number * size);
        let is_client = |index: usize| pool[index].role == MemberRole::Client;
        order.sort_by_key(|&index| {
            (
                Reverse((pool[index].cuts.len(), is_client(index))),
                &pool[index].parent,
            )
        });
        for (place, index) in order.into_iter().enumerate() {
            let is_cut = |&other: &usize| {
                pool[index].cuts.contains_key(node(other))
                    || pool[other].cuts.contains_key(node(index))
            };
            let open = (place..place + number)
                .map(|cycle| cycle % number)
                .filter(|&group| groups[group].len() < size);
            let best = open.min_by_key(|&group| {
                let peers = || groups[group].iter();
                let clients = peers()
                    .filter(|&&other| is_client(other) && is_client(index))
                    .count();
                let old = peers()
                    .filter(|&&other| pool[other].parent == pool[index].parent)
                    .count();
                (peers().any(is_cut), clients, old)
            });
            groups[best.unwrap_or_default()].push(index);
        }
        let selection = |members| Selection {
            members,
            grid_line: self.open_line(),
        };
        groups.into_iter().map(selection).collect()
    }

    /// The number of lines, if the members fill several groups exactly.
    fn lines(&self) -> Option<u32> {
        let full = self.members > self.size && self.members.is_multiple_of(self.size);
        full.then_some((self.members / self.size) as u32)
    }

    /// The next line for a group that has none.
    fn open_line(&mut self) -> Option<GridLine> {
        let of = self.lines()?;
        *self.opened += 1;
        Some(GridLine {
            number: (*self.opened % of as usize) as u32,
            of,
        })
    }
}
