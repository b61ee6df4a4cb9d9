//! An attempt: one try at a round, with the state of each of its edges.

use std::collections::BTreeMap;

use crate::cluster::MemberName;
use crate::sharing::announcement::{Occupant, TrainerToken};
use crate::sharing::ledger::EdgeFlow;
use crate::sharing::messages::Intent;
use crate::sharing::mixing::Form;
use crate::sharing::{EdgeState, Vertex};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Loading,
    Packing,
    Exchanging,
    /// The sum is whole, and waits for the trainer.
    Ready,
}

pub struct Attempt {
    pub number: u64,
    pub round: u64,
    pub slot: usize,
    pub phase: Phase,
    pub edges: Vec<Edge>,
    pub payments: Vec<(Occupant, Inflow)>,
    /// Why its own tensors cannot be offered.
    pub not_finite: Option<String>,
    pub adopts: bool,
    /// The edges whose earlier flows the sum still holds.
    pub carried: BTreeMap<TrainerToken, Link>,
}

pub struct Edge {
    pub vertex: Vertex,
    pub occupant: Option<Occupant>,
    pub chosen: bool,
    pub state: EdgeState,
    /// Whether the attempt's offer stands. It does on an edge that is left out by agreement, too.
    pub offered: bool,
    /// The neighbour's attempt, which is to have this member's tensors before the step ends.
    pub serves: Option<u64>,
    pub inflow: Option<Inflow>,
    /// Where the neighbour was, if it had passed this round.
    pub ahead: Option<u64>,
}

pub struct Inflow {
    pub flow: EdgeFlow,
    /// Of the neighbour's public copy.
    pub version: u64,
    /// The number and the form of its latest pull.
    pub pull: Option<(u64, Form)>,
    pub is_whole: bool,
    pub has_failed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Link {
    pub weight: f64,
    pub version: u64,
}

/// With CHOCO, the sum of one round is the start of the next: only the changes to the public
/// copies are added. This is what it was last made of.
pub struct Basis {
    pub version: u64,
    pub links: BTreeMap<TrainerToken, Link>,
}

impl Inflow {
    pub fn new(flow: EdgeFlow, version: u64) -> Self {
        Self {
            flow,
            version,
            pull: None,
            is_whole: false,
            has_failed: false,
        }
    }

    pub fn link(&self) -> Link {
        Link {
            weight: self.flow.weight,
            version: self.version,
        }
    }

    pub fn follows(&self, link: &Link) -> bool {
        link.weight == self.flow.weight && link.version.wrapping_add(1) == self.version
    }
}

impl Attempt {
    pub fn is_open(&self) -> bool {
        self.phase >= Phase::Exchanging
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    pub fn degree(&self) -> usize {
        self.edges.iter().filter(|edge| edge.chosen).count()
    }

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

    /// Those of its edges, without the payments.
    pub fn mixed(&self) -> impl Iterator<Item = (&Occupant, &Inflow)> {
        (self.edges.iter()).filter_map(|edge| edge.occupant.as_ref().zip(edge.inflow.as_ref()))
    }

    pub fn inflows(&self) -> impl Iterator<Item = (&Occupant, &Inflow)> {
        (self.mixed()).chain(
            self.payments
                .iter()
                .map(|(occupant, inflow)| (occupant, inflow)),
        )
    }

    /// Each says whether it is a payment.
    pub fn inflows_mut(&mut self) -> impl Iterator<Item = (&Occupant, &mut Inflow, bool)> {
        let edges = self.edges.iter_mut();
        let mixed = edges.filter_map(|e| Some((e.occupant.as_ref()?, e.inflow.as_mut()?, false)));
        mixed.chain((self.payments.iter_mut()).map(|(occupant, inflow)| (&*occupant, inflow, true)))
    }

    pub fn partners(&self) -> Vec<MemberName> {
        self.mixed()
            .map(|(occupant, _)| occupant.name.clone())
            .collect()
    }

    /// Whether no neighbour took part, not even to decline.
    pub fn had_no_neighbour(&self) -> bool {
        (self.edges.iter()).all(|edge| !edge.offered && edge.ahead.is_none())
    }
}
