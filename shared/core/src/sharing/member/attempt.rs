//! An attempt: one try at a round, with the state of each of its edges.
//!
//! This file has only the state, and queries on it. `prepare.rs` creates an [`Attempt`], and
//! `exchange.rs` advances it.

use std::collections::BTreeMap;

use crate::cluster::MemberName;
use crate::sharing::announcement::{Occupant, TrainerToken};
use crate::sharing::ledger::EdgeFlow;
use crate::sharing::messages::Intent;
use crate::sharing::{EdgeState, Vertex};

/// The phases of an attempt, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    /// The trainer copies its tensors into the slot.
    Loading,
    /// The agent sketches and compresses them.
    Packing,
    /// The offers are out, and the neighbours' tensors are pulled.
    Exchanging,
    /// The sum is complete, and waits for the trainer to take it.
    Ready,
}

/// One member's try at one round.
pub struct Attempt {
    /// The attempt's number. Each member counts its own.
    pub number: u64,
    pub round: u64,
    /// The index of the slot of shared memory that holds the member's tensors.
    pub slot: usize,
    pub phase: Phase,
    pub edges: Vec<Edge>,
    /// The flows of earlier rounds that this attempt compensates for.
    pub payments: Vec<(Occupant, Inflow)>,
    /// Why the member's own tensors cannot be offered.
    pub not_finite: Option<String>,
    /// The member is new, and copies a neighbour's tensors rather than mix.
    pub adopts: bool,
    /// Under CHOCO, the edges whose earlier flows the sum still holds.
    pub carried: BTreeMap<TrainerToken, ChocoTerm>,
}

/// One edge of an attempt.
pub struct Edge {
    pub vertex: Vertex,
    pub occupant: Option<Occupant>,
    /// The trainer wants to mix over this edge.
    pub chosen: bool,
    pub state: EdgeState,
    /// An offer has been sent over this edge, and not withdrawn. This stays true if both ends
    /// agreed to leave the edge out.
    pub offered: bool,
    /// The number of the neighbour's attempt, while that is still pulling this member's tensors.
    /// The step cannot end until it has them.
    pub reader_attempt: Option<u64>,
    pub inflow: Option<Inflow>,
    /// The neighbour's round, if the neighbour had already passed this attempt's round.
    pub later_round: Option<u64>,
}

/// A flow that is being pulled from a neighbour.
pub struct Inflow {
    pub flow: EdgeFlow,
    /// The version of the neighbour's public copy.
    pub version: u64,
    /// The number of the pull that is under way, or has succeeded.
    pub pull: Option<u64>,
    /// All of the flow has been added to the member's sum.
    pub is_fully_added: bool,
    /// The latest pull of this flow has failed.
    pub has_failed: bool,
}

/// One neighbour's term in CHOCO's sum: the edge's weight, and the version of the neighbour's
/// public copy.
#[derive(Clone, Copy, PartialEq)]
pub struct ChocoTerm {
    pub weight: f64,
    pub version: u64,
}

/// What CHOCO's sum was last made of. Under CHOCO the sum of one round is the start of the next,
/// and only the changes to the public copies are added.
pub struct ChocoSum {
    pub version: u64,
    pub terms: BTreeMap<TrainerToken, ChocoTerm>,
}

impl Edge {
    /// Whether the neighbour has yet to answer the offer, or to finish its pull.
    pub fn awaits_neighbour(&self) -> bool {
        self.state == EdgeState::Waiting || self.reader_attempt.is_some()
    }
}

impl Inflow {
    pub fn new(flow: EdgeFlow, version: u64) -> Self {
        Self {
            flow,
            version,
            pull: None,
            is_fully_added: false,
            has_failed: false,
        }
    }

    pub fn choco_term(&self) -> ChocoTerm {
        ChocoTerm {
            weight: self.flow.weight,
            version: self.version,
        }
    }

    /// Whether this flow continues `term`, so that only the change needs to be added.
    pub fn follows(&self, term: &ChocoTerm) -> bool {
        term.weight == self.flow.weight && term.version.wrapping_add(1) == self.version
    }
}

impl Attempt {
    pub fn has_sent_offers(&self) -> bool {
        self.phase >= Phase::Exchanging
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    /// The number of edges that the trainer has chosen to mix over.
    pub fn degree(&self) -> usize {
        self.edges.iter().filter(|edge| edge.chosen).count()
    }

    /// What this member offers to do on `edge`.
    pub fn intent(&self, edge: &Edge) -> Intent {
        match (&self.not_finite, edge.chosen, self.adopts) {
            (Some(_), ..) => Intent::NotFinite,
            (_, false, _) => Intent::Declines,
            (_, _, true) => Intent::Adopts,
            _ => Intent::Mixes,
        }
    }

    pub fn edge_to(&self, token: TrainerToken) -> Option<&Edge> {
        let leads_there = |edge: &&Edge| edge.occupant.as_ref().is_some_and(|s| s.token == token);
        self.edges.iter().find(leads_there)
    }

    /// Whether each flow that is carried over from the last round continues in this one, or has
    /// an edge that is still waiting.
    pub fn can_keep_carried_flows(&self) -> bool {
        self.carried.iter().all(|(&token, term)| {
            self.edge_to(token).is_some_and(|edge| match &edge.inflow {
                Some(inflow) => inflow.follows(term),
                None => edge.state == EdgeState::Waiting,
            })
        })
    }

    /// The flows over the attempt's edges, without the payments.
    pub fn edge_inflows(&self) -> impl Iterator<Item = (&Occupant, &Inflow)> {
        (self.edges.iter()).filter_map(|edge| edge.occupant.as_ref().zip(edge.inflow.as_ref()))
    }

    /// All flows of the attempt, the payments included.
    pub fn inflows(&self) -> impl Iterator<Item = (&Occupant, &Inflow)> {
        (self.edge_inflows()).chain(
            self.payments
                .iter()
                .map(|(occupant, inflow)| (occupant, inflow)),
        )
    }

    /// All flows of the attempt, each with whether it is a payment.
    pub fn inflows_mut(&mut self) -> impl Iterator<Item = (&Occupant, &mut Inflow, bool)> {
        let edges = self.edges.iter_mut();
        let of_edges =
            edges.filter_map(|e| Some((e.occupant.as_ref()?, e.inflow.as_mut()?, false)));
        of_edges
            .chain((self.payments.iter_mut()).map(|(occupant, inflow)| (&*occupant, inflow, true)))
    }

    /// The names of the neighbours whose flows this attempt mixes in.
    pub fn partners(&self) -> Vec<MemberName> {
        self.edge_inflows()
            .map(|(occupant, _)| occupant.name.clone())
            .collect()
    }

    /// The round of the nearest neighbour that is ahead, if no edge is `offered` and the member
    /// would not reach that round anyway.
    pub fn round_to_skip_to(&self) -> Option<u64> {
        if self.edges.iter().any(|edge| edge.offered) {
            return None;
        }
        let nearest = self
            .edges
            .iter()
            .filter_map(|edge| edge.later_round)
            .min()?;
        // An attempt that pays debts completes its own round, and so need not skip to the next.
        let reached = self.round + u64::from(!self.payments.is_empty());
        (nearest > reached).then_some(nearest)
    }

    /// Whether no neighbour took part, not even to decline.
    pub fn had_no_neighbour(&self) -> bool {
        (self.edges.iter()).all(|edge| !edge.offered && edge.later_round.is_none())
    }
}
