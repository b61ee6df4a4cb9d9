//! From the members that were drawn to a group: who can reach whom, and who reduces what.
//!
//! Tensors pass only between a reducer and the others. So two members that cannot reach each other
//! can be in one group, if neither reduces, and a *hub*, which all can reach, passes on their words.

use std::collections::BTreeMap;
use std::ops::Range;

use super::messages::Seek;
use super::partition::{self, Site};
use super::{Cut, MAX_GROUP, MemberRole, Seat, moshpit};
use crate::cluster::{MemberName, NodeId, NodeName};

pub(super) struct Seating<'a> {
    /// In the order of their names, which decides the last bit of a sum.
    seeks: Vec<&'a Seek>,
    /// With cuts that leave no way to form a group, trying is better than waiting.
    heeds_cuts: bool,
    /// Members that had to be left out, and why.
    pub barred: Vec<(MemberName, Cut)>,
}

impl<'a> Seating<'a> {
    /// `None` if nobody could reduce.
    pub fn plan(drawn: &[&'a Seek], auxiliaries: &[&'a Seek], min: usize) -> Option<Self> {
        let fresh = |heeds_cuts| Self {
            seeks: drawn.to_vec(),
            heeds_cuts,
            barred: Vec::new(),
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

    /// `kept` is as in [`moshpit::Draw`]. A small buffer is reduced on `here` if it can be.
    pub fn seats(&self, bytes: usize, kept: usize, here: &NodeId) -> Vec<Seat> {
        let slices = self.slices(bytes, here);
        let useful = |(seek, slice): &(&&Seek, Range<usize>)| {
            seek.role != MemberRole::Auxiliary || !slice.is_empty()
        };
        let seated: Vec<_> = self.seeks.iter().zip(slices).filter(useful).collect();
        let mut rank = 0;
        let seat = |(seek, slice): &(&&Seek, Range<usize>)| {
            let trail = moshpit::trail(&seek.trail, kept, rank);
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
                trail,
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
        let cuts = |(index, seek): (usize, &&Seek)| {
            let cut = |other: &&'a Seek| {
                Some((
                    node(other),
                    self.cut(other, seek).filter(|&cut| count(cut))?,
                ))
            };
            let cuts: BTreeMap<_, _> = self.seeks.iter().filter_map(cut).collect();
            Some((cuts.len(), index, cuts.into_values().next()?))
        };
        let worst = self
            .seeks
            .iter()
            .enumerate()
            .filter_map(cuts)
            .max_by_key(|(nodes, ..)| *nodes);
        let Some((_, index, cut)) = worst.filter(|(nodes, ..)| *nodes >= least) else {
            return false;
        };
        self.barred
            .push((self.seeks.remove(index).name.clone(), cut));
        true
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
        let hubs: Vec<_> = self.seeks.iter().map(|seek| self.is_hub(seek)).collect();
        let mut fractions = vec![0.0; hubs.len()];
        if bytes <= partition::SMALL {
            let best = (0..hubs.len())
                .filter(|&rank| hubs[rank])
                .min_by_key(|&rank| node(self.seeks[rank]) != here);
            fractions[best.unwrap_or_default()] = 1.0;
            return partition::slices(bytes, &fractions);
        }
        let mut sites = BTreeMap::<&NodeName, Site>::new();
        for (seek, hub) in self.seeks.iter().zip(&hubs) {
            let site = sites.entry(&node(seek).name).or_default();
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
