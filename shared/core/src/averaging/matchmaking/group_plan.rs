//! Plans one group: which of the chosen members can be in it, and which slice each reduces.
//!
//! Tensors pass only between a reducer and the others. So two members that cannot reach each other
//! can be in one group, if neither reduces, and a *hub*, which all can reach, relays their reports.
//!
//! [`GroupPlan::plan`] chooses the members, and [`GroupPlan::participants`] their slices.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::averaging::grid::GridLine;
use crate::averaging::messages::GroupRequest;
use crate::averaging::partition::{self, NodeLink};
use crate::averaging::{Cut, MAX_GROUP, MemberRole, Participant};
use crate::cluster::{NodeId, NodeName};

/// The most lanes that one group opens to a node. Every member opens a lane to every reducer on
/// another node, so in a large group only some of a node's members reduce.
const LANES_TO_A_NODE: usize = MAX_GROUP;

/// The members of a group that is about to start.
pub(super) struct GroupPlan<'a> {
    /// The members' requests, sorted by name. That order decides the last bit of a sum.
    pub requests: Vec<&'a GroupRequest>,
    /// Whether the plan keeps lanes off the cuts. It does not if they leave no way to form a group,
    /// since trying anyway is better than waiting.
    heeds_cuts: bool,
}

impl<'a> GroupPlan<'a> {
    /// Drops members until the rest have a hub, but keeps `min`. Returns `None` if nobody could
    /// reduce.
    pub fn plan(
        selected: &[&'a GroupRequest],
        auxiliaries: &[&'a GroupRequest],
        min: usize,
    ) -> Option<Self> {
        let fresh = |heeds_cuts| Self {
            requests: selected.to_vec(),
            heeds_cuts,
        };
        let mut group_plan = fresh(true);
        // If two other nodes avoid a member, the fault is that member's.
        while group_plan.requests.len() > min
            && group_plan.remove_most_cut(2, |cut| cut != Cut::Silent)
        {}
        while !group_plan.complete(auxiliaries) {
            if group_plan.requests.len() <= min || !group_plan.remove_most_cut(1, |_| true) {
                group_plan = fresh(false);
                return group_plan.complete(auxiliaries).then_some(group_plan);
            }
        }
        Some(group_plan)
    }

    /// Gives each member its rank and its slice. A small buffer is reduced on the node `here` if
    /// possible.
    pub fn participants(
        &self,
        bytes: usize,
        grid_line: Option<GridLine>,
        here: &NodeId,
    ) -> Vec<Participant> {
        let slices = self.slices(bytes, here);
        let useful = |(request, slice): &(&&GroupRequest, Range<usize>)| {
            request.role != MemberRole::Auxiliary || !slice.is_empty()
        };
        let placed: Vec<_> = self.requests.iter().zip(slices).filter(useful).collect();
        let members = placed
            .iter()
            .filter(|(request, _)| request.role != MemberRole::Auxiliary);
        let size = members.count();
        let mut rank = 0;
        let participant = |(request, slice): &(&&GroupRequest, Range<usize>)| {
            let grid_line = grid_line.and_then(|grid_line| grid_line.next(size, rank));
            rank += usize::from(request.role != MemberRole::Auxiliary);
            Participant {
                ticket: request.ticket.clone(),
                name: request.name.clone(),
                ready: request.ready,
                slice: slice.clone(),
                gather: request.gather.clone(),
                role: request.role,
                cut_from: (0..placed.len())
                    .filter(|&other| self.cut(request, placed[other].0).is_some())
                    .collect(),
                parent: request.parent.clone(),
                grid_line,
            }
        };
        placed.iter().map(participant).collect()
    }

    /// Adds the auxiliaries that all can reach, and returns whether the group then has a hub.
    fn complete(&mut self, auxiliaries: &[&'a GroupRequest]) -> bool {
        let selected = self.requests.len();
        for auxiliary in auxiliaries {
            if self.requests.len() < MAX_GROUP && self.is_hub(auxiliary) {
                self.requests.push(auxiliary);
            }
        }
        let complete = self.requests.len() > selected
            || self.requests.iter().any(|request| self.is_hub(request));
        self.requests.sort_by(|a, b| a.name.cmp(&b.name));
        complete
    }

    /// Removes the member that is cut from the most nodes, if that is at least `least`, and returns
    /// whether it did. Only cuts for which `count` holds are counted.
    fn remove_most_cut(&mut self, least: usize, count: fn(Cut) -> bool) -> bool {
        let cut_from = |request: &GroupRequest| {
            let others = self
                .requests
                .iter()
                .filter(|other| self.cut(other, request).is_some_and(count));
            others
                .map(|other| node(other))
                .collect::<BTreeSet<_>>()
                .len()
        };
        let worst = self
            .requests
            .iter()
            .map(|request| cut_from(request))
            .zip(0..)
            .max();
        let Some((_, index)) = worst.filter(|(nodes, _)| *nodes >= least) else {
            return false;
        };
        self.requests.remove(index);
        true
    }

    /// The cut between two members, as either of them reports it.
    fn cut(&self, one: &GroupRequest, other: &GroupRequest) -> Option<Cut> {
        let of = |from: &GroupRequest, to: &GroupRequest| from.cuts.get(&node(to).name).copied();
        of(one, other)
            .or(of(other, one))
            .filter(|_| self.heeds_cuts && node(one) != node(other))
    }

    /// Whether every member of the group can reach this member. A client accepts no connections, so
    /// it is a hub only if all members are on its own agent.
    fn is_hub(&self, request: &GroupRequest) -> bool {
        self.requests.iter().all(|other| match request.role {
            MemberRole::Client => node(other) == node(request),
            _ => self.cut(request, other).is_none(),
        })
    }

    /// The slice of each member, in proportion to its node's bandwidth.
    fn slices(&self, bytes: usize, here: &NodeId) -> Vec<Range<usize>> {
        // The link of a member that is catching up is busy enough.
        let is_free = |request: &&GroupRequest| self.is_hub(request) && !request.follows();
        let any_free = self.requests.iter().any(is_free);
        let reduces = |request: &&GroupRequest| match any_free {
            true => is_free(request),
            false => self.is_hub(request),
        };
        let mut hubs: Vec<_> = self.requests.iter().map(reduces).collect();
        let mut fractions = vec![0.0; hubs.len()];
        if bytes <= partition::SMALL_BYTES {
            let best = (0..hubs.len())
                .filter(|&rank| hubs[rank])
                .min_by_key(|&rank| node(self.requests[rank]) != here);
            fractions[best.unwrap_or_default()] = 1.0;
            return partition::slices(bytes, &fractions);
        }
        let mut links = BTreeMap::<&NodeName, NodeLink>::new();
        let most_reducers = LANES_TO_A_NODE / self.requests.len();
        for (request, hub) in self.requests.iter().zip(&mut hubs) {
            let link = links.entry(&node(request).name).or_default();
            *hub &= link.reducers < most_reducers;
            link.contributors += usize::from(request.role != MemberRole::Auxiliary);
            link.reducers += usize::from(*hub);
            link.bandwidth = link.bandwidth.max(request.bandwidth);
        }
        let by_node = partition::fractions_by_node(&links.values().copied().collect::<Vec<_>>());
        let by_node: BTreeMap<_, _> = links.keys().zip(by_node).collect();
        for rank in (0..hubs.len()).filter(|&rank| hubs[rank]) {
            let name = &node(self.requests[rank]).name;
            fractions[rank] = by_node[&name] / links[name].reducers as f64;
        }
        partition::slices(bytes, &fractions)
    }
}

fn node(request: &GroupRequest) -> &NodeId {
    &request.ticket.member.node
}
