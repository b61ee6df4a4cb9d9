//! Who goes with whom, when a run has more members than one group takes.
//!
//! On a full grid of M^d members, each remembers its rank in its last d − 1 groups, its *trail*.
//! Those with the same trail have never met, directly or through others, so d rounds mix all with
//! all. With any other number of members, groupmates are merely kept apart as far as can be.

use std::collections::BTreeMap;

use super::messages::Seek;

/// Groups, as indices into the pool.
pub(super) struct Draw {
    pub groups: Vec<Vec<usize>>,
    /// How much of its trail each member keeps before its new rank is added.
    pub kept: usize,
}

/// A full group that mixes as well as any could, if the pool holds one.
pub(super) fn ideal(pool: &[&Seek], size: usize, members: usize) -> Option<Draw> {
    let Some(dimensions) = dimensions(size, members) else {
        let most = size.div_ceil(members.div_ceil(size));
        let mut taken = BTreeMap::new();
        let fits = |index: &usize| {
            let parent = &pool[*index].parent;
            let taken = taken.entry(parent).or_insert(0);
            *taken += 1;
            parent.is_none() || *taken <= most
        };
        let group: Vec<_> = (0..pool.len()).filter(fits).take(size).collect();
        return (group.len() == size).then(|| Draw {
            groups: vec![group],
            kept: 0,
        });
    };
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    (0..pool.len()).find_map(|index| {
        let line = lines
            .entry((pool[index].round, &pool[index].trail))
            .or_default();
        line.push(index);
        (line.len() == size).then(|| Draw {
            groups: vec![line.clone()],
            kept: dimensions - 2,
        })
    })
}

/// As many full groups as the pool holds, of those that came first. Groupmates are dealt out like
/// cards, and trails start afresh, which puts a grid that was disturbed back in order.
pub(super) fn dealt(pool: &[&Seek], size: usize) -> Draw {
    let mut groups = vec![Vec::new(); (pool.len() / size).max(1)];
    let mut order: Vec<_> = (0..pool.len().min(groups.len() * size)).collect();
    order.sort_by_key(|&index| &pool[index].parent);
    let number = groups.len();
    for (place, index) in order.into_iter().enumerate() {
        groups[place % number].push(index);
    }
    Draw { groups, kept: 0 }
}

/// A member's trail after a round in which it has that rank.
pub(super) fn trail(before: &[u16], kept: usize, rank: usize) -> Vec<u16> {
    let kept = &before[before.len().saturating_sub(kept)..];
    [kept, &[rank as u16]].concat()
}

/// d, if there are M^d members and d is at least 2.
fn dimensions(size: usize, members: usize) -> Option<usize> {
    let dimensions = members.checked_ilog(size).filter(|&d| d >= 2)?;
    (size.pow(dimensions) == members).then_some(dimensions as usize)
}
