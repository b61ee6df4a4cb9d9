//! Who is in a run and on which vertex, as all its nodes conclude from the same cards.
//!
//! A node is in the run while any node of the run reaches it. So a cut between two nodes costs the
//! edges between them, and does not give them different graphs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::cards::{Card, RunCard, Seat, Token};
use super::{Absence, EdgeState, Vertex};
use crate::cluster::{HealthChange, Incarnation, MemberId, NodeId, NodeName, NodeState, RunName};
use crate::tensor::Fingerprint;

/// The other nodes' cards, and their health.
#[derive(Default)]
pub struct Directory {
    sites: BTreeMap<NodeName, (Incarnation, BTreeMap<RunName, RunCard>)>,
    health: BTreeMap<NodeName, (Incarnation, NodeState)>,
}

impl Directory {
    /// Returns the runs whose card has changed.
    pub fn set_cards(&mut self, node: &NodeId, cards: Vec<RunCard>) -> BTreeSet<RunName> {
        let own = |card: &RunCard| card.members.iter().all(|card| card.seat.id.node == *node);
        let new = cards.into_iter().filter(own);
        let new: BTreeMap<_, _> = new.map(|card| (card.run.clone(), card)).collect();
        let site = self.sites.entry(node.name.clone()).or_default();
        if site.0 > node.incarnation {
            return BTreeSet::new();
        }
        let (_, old) = std::mem::replace(site, (node.incarnation, new));
        let runs = old.keys().chain(site.1.keys());
        runs.filter(|run| old.get(run) != site.1.get(run))
            .cloned()
            .collect()
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.sites.remove(node);
        self.health.remove(node);
    }

    pub fn set_health(&mut self, change: &HealthChange) {
        let health = (change.node.incarnation, change.state);
        self.health.insert(change.node.name.clone(), health);
    }

    /// What an earlier life of the node said does not count.
    pub fn card(&self, node: &NodeName, run: &RunName) -> Option<&RunCard> {
        let (life, runs) = self.sites.get(node)?;
        let is_outlived = self.health.get(node).is_some_and(|(now, _)| now > life);
        runs.get(run).filter(|_| !is_outlived)
    }

    pub fn nodes(&self, run: &RunName) -> impl Iterator<Item = &NodeName> {
        self.sites
            .keys()
            .filter(|node| self.card(node, run).is_some())
    }

    /// Whether the agent that the member was attached to says that it no longer is.
    pub fn has_left(&self, run: &RunName, id: &MemberId) -> bool {
        self.sites.get(&id.node.name).is_some_and(|(life, runs)| {
            let mut cards = runs.get(run).into_iter().flat_map(|card| &card.members);
            *life == id.node.incarnation && cards.all(|card| card.seat.id != *id)
        })
    }

    /// `None` for a node whose present life has not been judged yet.
    fn state(&self, node: &NodeName) -> Option<NodeState> {
        let (life, state) = self.health.get(node)?;
        (*life >= self.sites.get(node)?.0).then_some(*state)
    }

    pub fn reaches(&self, run: &RunName) -> Vec<NodeName> {
        let is_live = |node: &&NodeName| self.state(node).is_some_and(|s| s != NodeState::Down);
        self.nodes(run).filter(is_live).cloned().collect()
    }
}

#[derive(Default)]
pub struct Seating {
    /// Of every node that has a card, and whether this node counts that one down.
    cards: BTreeMap<MemberId, (Card, bool)>,
    tokens: BTreeMap<Token, MemberId>,
    nodes: BTreeSet<NodeName>,
    /// Those that mix, whether or not the graph has their vertices.
    pub seats: BTreeMap<Vertex, Seat>,
    /// The schema that the run goes by.
    pub schema: Option<Fingerprint>,
    /// The latest epochs that the nodes on which the run has begun have promised for.
    pub started: BTreeSet<u64>,
}

impl Seating {
    pub fn of(node: &NodeName, own: &RunCard, directory: &Directory) -> Self {
        let card_of = |of: &NodeName| match of == node {
            true => Some(own),
            false => directory.card(of, &own.run),
        };
        let mut seating = Self::default();
        for node in directory.nodes(&own.run).chain([node]) {
            let is_down = directory.state(node) == Some(NodeState::Down);
            for card in card_of(node).iter().flat_map(|card| &card.members) {
                let Seat { id, token, .. } = &card.seat;
                seating.tokens.insert(*token, id.clone());
                seating.cards.insert(id.clone(), (card.clone(), is_down));
            }
        }
        let mut unvisited = vec![node];
        while let Some(node) = unvisited.pop() {
            if let Some(card) = card_of(node)
                && seating.nodes.insert(node.clone())
            {
                let latest = card.promises.last().filter(|_| card.started);
                seating.started.extend(latest.map(|promise| promise.key));
                unvisited.extend(card.reaches.iter().filter(|n| !seating.nodes.contains(n)));
            }
        }
        seating.schema = seating.leading_schema();
        let mut fitting: Vec<_> = seating.present().collect();
        fitting.retain(|card| Some(card.schema) == seating.schema);
        fitting.sort_by_key(|card| (card.ranked, card.claim, Reverse(&card.seat.id)));
        let seat = |card: &Card| (card.seat.vertex, card.seat.clone());
        seating.seats = fitting.into_iter().map(seat).collect();
        seating
    }

    /// That of the members which have had rounds, or else of the most, or else of the first.
    fn leading_schema(&self) -> Option<Fingerprint> {
        let mut votes = BTreeMap::new();
        for (place, card) in self.within().enumerate() {
            let vote = votes.entry(card.schema).or_insert((0, 0, Reverse(place)));
            (vote.0, vote.1) = (vote.0 + usize::from(card.proven), vote.1 + 1);
        }
        let leading = votes.into_iter().max_by_key(|(_, vote)| *vote);
        leading.map(|(schema, _)| schema)
    }

    /// The members on the nodes that are in the run.
    pub fn within(&self) -> impl Iterator<Item = &Card> {
        let cards = self.cards.values().map(|(card, _)| card);
        cards.filter(|card| self.nodes.contains(&card.seat.id.node.name))
    }

    pub fn present(&self) -> impl Iterator<Item = &Card> {
        self.within().filter(|card| card.absence.is_none())
    }

    /// The lowest vertex that no present member claims.
    pub fn free_vertex(&self) -> Vertex {
        let claimed: BTreeSet<_> = self.present().map(|card| card.seat.vertex).collect();
        (0..).find(|vertex| !claimed.contains(vertex)).unwrap_or(0)
    }

    pub fn next_claim(&self, vertex: Vertex) -> u64 {
        let cards = self.cards.values().map(|(card, _)| card);
        let claims = cards.filter(|card| card.seat.vertex == vertex);
        claims
            .map(|card| card.claim.saturating_add(1))
            .max()
            .unwrap_or(0)
    }

    /// The error says why this node cannot exchange with that member now.
    pub fn presence(&self, id: &MemberId) -> Result<&Seat, EdgeState> {
        match self.cards.get(id) {
            None => Err(EdgeState::Left),
            Some((_, true)) => Err(EdgeState::Lost),
            Some((card, false)) => match card.absence {
                None => Ok(&card.seat),
                Some(Absence::NotFinite) => Err(EdgeState::NotFinite),
                Some(Absence::Frozen) => Err(EdgeState::Frozen),
            },
        }
    }

    /// A member that would sit there if it were not lost, frozen or not finite.
    pub fn absentee(&self, vertex: Vertex) -> Option<&Seat> {
        let mut seats = self.cards.values().map(|(card, _)| &card.seat);
        seats.find(|seat| seat.vertex == vertex && self.presence(&seat.id).is_err())
    }

    /// Where that trainer is now, if it is present.
    pub fn find(&self, token: Token) -> Option<&Seat> {
        self.presence(self.tokens.get(&token)?).ok()
    }

    pub fn knows(&self, token: Token) -> bool {
        self.tokens.contains_key(&token)
    }
}
