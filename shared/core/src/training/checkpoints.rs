//! The checkpoints that agents keep: how one is identified, which are retained, and which nodes get
//! copies.
//!
//! Start at [`Checkpoint`]. [`surplus`] chooses those to delete, and [`Checkpoint::takers`] the
//! nodes that copy one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cluster::{NodeName, Position, RunName};

/// The most states of one run that a node keeps set aside. Those with the fewest rounds go first.
const MAX_SET_ASIDE: usize = 2;

/// What a node announces of its checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoints {
    pub held: Vec<Checkpoint>,
    /// For each run, why the node could not write or read its last checkpoint.
    pub troubles: BTreeMap<RunName, String>,
}

/// A checkpoint that a node holds in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub run: RunName,
    /// The position of the state, without its voters.
    pub position: Position,
    /// This is the run's final checkpoint.
    pub ended: bool,
    /// The run has continued without this checkpoint's last rounds, so nothing resumes from it.
    pub set_aside: bool,
    pub bytes: u64,
    /// Some of the run's own nodes, which are the first to be given a copy.
    pub nodes: Vec<NodeName>,
}

impl Checkpoint {
    /// An id that is the same for all copies, and fit for a file name.
    pub fn id(&self) -> String {
        let ending = if self.ended { "-final" } else { "" };
        format!(
            "{}-{:014x}{ending}",
            self.position.round,
            self.position.branch()
        )
    }

    /// Whether both hold the same state of the same run, and both or neither are final.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        (&self.run, self.ended) == (&other.run, other.ended)
            && self.position.is_same(&other.position)
    }

    /// Whether this checkpoint supersedes `other`. At the same position, a final one does.
    pub fn is_later_than(&self, other: &Self) -> bool {
        match self.position.is_same(&other.position) {
            true => self.ended && !other.ended,
            false => self.position.is_later_than(&other.position),
        }
    }

    /// Whether a run that is at `tip` has continued from before this checkpoint, or has started
    /// anew.
    pub fn is_bypassed_by(&self, tip: &Position) -> bool {
        tip.is_later_than(&self.position) && !tip.includes(&self.position)
    }

    /// The `candidates` that should fetch a copy, so that there are `copies` in all.
    pub fn takers<'a>(
        &self,
        holders: &BTreeSet<&NodeName>,
        candidates: impl Iterator<Item = &'a NodeName>,
        copies: usize,
    ) -> Vec<&'a NodeName> {
        let mut takers: Vec<_> = candidates.filter(|node| !holders.contains(node)).collect();
        takers.sort_by_key(|node| (!self.nodes.contains(node), *node));
        takers.truncate(copies.saturating_sub(holders.len()));
        takers
    }
}

/// The checkpoint that a run would resume from.
pub fn newest<'a>(of_run: impl IntoIterator<Item = &'a Checkpoint>) -> Option<&'a Checkpoint> {
    (of_run.into_iter().filter(|own| !own.set_aside))
        .reduce(|best, next| if next.is_later_than(best) { next } else { best })
}

/// The checkpoints of one run to delete: those beyond the `keep` newest, and those that its final
/// one replaces.
pub fn surplus<'a>(of_run: &[&'a Checkpoint], keep: usize) -> Vec<&'a Checkpoint> {
    let is_surplus = |own: &&Checkpoint| {
        let alike = of_run
            .iter()
            .filter(|other| other.set_aside == own.set_aside);
        if own.set_aside {
            let place = |of: &Checkpoint| (of.position.round, of.id());
            return alike.filter(|other| place(other) > place(own)).count() >= MAX_SET_ASIDE;
        }
        let mut later = alike.filter(|other| other.is_later_than(own));
        later.clone().count() >= keep
            || later.any(|other| other.ended && other.position.includes(&own.position))
    };
    of_run.iter().copied().filter(is_surplus).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(round: u64, ended: bool, set_aside: bool) -> Checkpoint {
        Checkpoint {
            run: "r".parse().unwrap(),
            position: Position {
                round,
                ..Position::default()
            },
            ended,
            set_aside,
            bytes: 1,
            nodes: vec!["n2".parse().unwrap()],
        }
    }

    fn dropped(all: &[Checkpoint]) -> Vec<u64> {
        let surplus = surplus(&all.iter().collect::<Vec<_>>(), 2);
        surplus.iter().map(|own| own.position.round).collect()
    }

    #[test]
    fn the_newest_are_kept_and_those_set_aside_are_counted_apart() {
        let usual = [3, 1, 2].map(|round| at(round, false, false));
        assert_eq!(dropped(&usual[..2]), [0; 0]);
        assert_eq!(dropped(&usual), [1]);
        let aside = [7, 9, 8].map(|round| at(round, false, true));
        assert_eq!(dropped(&[usual, aside].concat()), [1, 7]);
        assert_eq!(dropped(&[at(3, false, false), at(3, true, false)]), [3]);
    }

    #[test]
    fn the_runs_own_nodes_take_copies_first() {
        let nodes = ["n0", "n1", "n2"].map(|name| name.parse::<NodeName>().unwrap());
        let holders = BTreeSet::from([&nodes[0]]);
        let takers = |copies| at(1, false, false).takers(&holders, nodes.iter(), copies);
        assert!(takers(1).is_empty());
        assert_eq!(takers(2), [&nodes[2]]);
        assert_eq!(takers(9), [&nodes[2], &nodes[1]]);
    }
}
