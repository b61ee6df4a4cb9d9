//! From the members that were drawn to a group: who can reach whom, and who reduces what.
//!
//! Tensors pass only between a reducer and the others. So two members that cannot reach each other
//! can be in one group, if neither reduces, and a *hub*, which all can reach, passes on their words.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::averaging::{Cut, MAX_GROUP, MemberRole, Seat};
use crate::averaging::grid::Line;
use crate::averaging::messages::Seek;
use crate::averaging::partition::{self, Site};
use crate::cluster::{NodeId, NodeName};

/// Every member opens a lane to every reducer on another node. A node's members share its link, so
/// in a large group only some of them reduce: as many as keep the lanes to that node within this.
const LANES_TO_A_NODE: usize = MAX_GROUP;

pub(super) struct Seating<'a> {
    /// In the order of their names, which decides the last bit of a sum.
    pub seeks: Vec<&'a Seek>,
    /// With cuts that leave no way to form a group, trying is better than waiting.
    heeds_cuts: bool,
}

impl<'a> Seating<'a> {
    /// `None` if nobody could reduce.
    pub fn plan(drawn: &[&'a Seek], auxiliaries: &[&'a Seek], min: usize) -> Option<Self> {
        let fresh = |heeds_cuts| Self {
            seeks: drawn.to_vec(),
            heeds_cuts,
        };
        let mut seating = fresh(true);
        // A member that two others avoid is itself what is wrong.
        while seating.seeks.len() > min && seating.bar_the_most_cut(2, |cut| cut != Cut::Silent) {}
        while !seating.complete(auxiliaries) {
            if seating.seeks.len() <= min || !seating.bar_the_most_cut(1, |_| true) {
                seating = fresh(false);
                return seating.complete(auxiliaries).then_some(seating);
            }
        }
        Some(seating)
    }

    /// A small buffer is reduced on `here` if it can be.
    pub fn seats(&self, bytes: usize, line: Option<Line>, here: &NodeId) -> Vec<Seat> {
        let slices = self.slices(bytes, here);
        let useful = |(seek, slice): &(&&Seek, Range<usize>)| {
            seek.role != MemberRole::Auxiliary || !slice.is_empty()
        };
        let seated: Vec<_> = self.seeks.iter().zip(slices).filter(useful).collect();
        let members = seated
            .iter()
            .filter(|(seek, _)| seek.role != MemberRole::Auxiliary);
        let (size, mut rank) = (members.count(), 0);
        let seat = |(seek, slice): &(&&Seek, Range<usize>)| {
            let line = line.and_then(|line| line.next(size, rank));
            rank += usize::from(seek.role != MemberRole::Auxiliary);
            Seat {
                ticket: seek.ticket.clone(),
                name: seek.name.clone(),
                ready: seek.ready,
                slice: slice.clone(),
                gather: seek.gather.clone(),
                role: seek.role,
                cut_from: (0..seated.len())
                    .filter(|&other| self.cut(seek, seated[other].0).is_some())
                    .collect(),
                parent: seek.parent.clone(),
                line,
            }
        };
        seated.iter().map(seat).collect()
    }

    /// Adds the auxiliaries that all can reach, if there is then a hub.
    fn complete(&mut self, auxiliaries: &[&'a Seek]) -> bool {
        let drawn = self.seeks.len();
        for auxiliary in auxiliaries {
            if self.seeks.len() < MAX_GROUP && self.is_hub(auxiliary) {
                self.seeks.push(auxiliary);
            }
        }
        let complete = self.seeks.len() > drawn || self.seeks.iter().any(|seek| self.is_hub(seek));
        self.seeks.sort_by(|a, b| a.name.cmp(&b.name));
        complete
    }

    /// Says whether any member had cuts that `count` with at least that many nodes.
    fn bar_the_most_cut(&mut self, least: usize, count: fn(Cut) -> bool) -> bool {
        let cut_from = |seek: &Seek| {
            let others = self
                .seeks
                .iter()
                .filter(|other| self.cut(other, seek).is_some_and(count));
            others
                .map(|other| node(other))
                .collect::<BTreeSet<_>>()
                .len()
        };
        let worst = self.seeks.iter().map(|seek| cut_from(seek)).zip(0..).max();
        let barred = worst.filter(|(nodes, _)| *nodes >= least);
        barred.map(|(_, index)| self.seeks.remove(index)).is_some()
    }

    fn cut(&self, one: &Seek, other: &Seek) -> Option<Cut> {
        let of = |from: &Seek, to: &Seek| from.cuts.get(&node(to).name).copied();
        of(one, other)
            .or(of(other, one))
            .filter(|_| self.heeds_cuts && node(one) != node(other))
    }

    /// A client accepts no connections, and needs none from members on its own agent.
    fn is_hub(&self, seek: &Seek) -> bool {
        self.seeks.iter().all(|other| match seek.role {
            MemberRole::Client => node(other) == node(seek),
            _ => self.cut(seek, other).is_none(),
        })
    }

    fn slices(&self, bytes: usize, here: &NodeId) -> Vec<Range<usize>> {
        // The link of a member that is catching up is busy enough.
        let is_free = |seek: &&Seek| self.is_hub(seek) && !seek.follows();
        let any_free = self.seeks.iter().any(is_free);
        let reduces = |seek: &&Seek| self.is_hub(seek) && !(any_free && seek.follows());
        let mut hubs: Vec<_> = self.seeks.iter().map(reduces).collect();
        let mut fractions = vec![0.0; hubs.len()];
        if bytes <= partition::SMALL {
            let best = (0..hubs.len())
                .filter(|&rank| hubs[rank])
                .min_by_key(|&rank| node(self.seeks[rank]) != here);
            fractions[best.unwrap_or_default()] = 1.0;
            return partition::slices(bytes, &fractions);
        }
        let mut sites = BTreeMap::<&NodeName, Site>::new();
        let most_reducers = LANES_TO_A_NODE / self.seeks.len();
        for (seek, hub) in self.seeks.iter().zip(&mut hubs) {
            let site = sites.entry(&node(seek).name).or_default();
            *hub &= site.reducers < most_reducers;
            site.contributors += usize::from(seek.role != MemberRole::Auxiliary);
            site.reducers += usize::from(*hub);
            site.bandwidth = site.bandwidth.max(seek.bandwidth);
        }
        let shares = partition::shares(&sites.values().copied().collect::<Vec<_>>());
        let shares: BTreeMap<_, _> = sites.keys().zip(shares).collect();
        for rank in (0..hubs.len()).filter(|&rank| hubs[rank]) {
            let name = &node(self.seeks[rank]).name;
            fractions[rank] = shares[&name] / sites[name].reducers as f64;
        }
        partition::slices(bytes, &fractions)
    }
}

fn node(seek: &Seek) -> &NodeId {
    &seek.ticket.member.node
}
