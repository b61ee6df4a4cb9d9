//! The graphs that say who mixes with whom, and the topologies from which they are made.
//!
//! An operator sets a [`Topology`], and [`Topology::graph`] makes each round's [`Graph`] from it.

mod error;
mod generate;
mod parse;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

pub use self::error::ParseError;
pub use self::generate::Kind;
pub use self::parse::{Format, parse};
use crate::cluster::{RunName, list, sanitize};

/// A member's place in the graph, which is its rank.
pub type Vertex = u32;

pub const MAX_VERTICES: u32 = 1_024;
/// The most edges of a graph that is given as a list.
pub const MAX_EDGES: usize = 65_536;

/// An undirected graph with no self-loops. Its vertices need not be consecutive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// The sorted neighbours of each vertex.
    neighbours: BTreeMap<Vertex, Vec<Vertex>>,
}

impl Graph {
    /// Merges repeated edges, and leaves out self-loops and edges with an end that is not in
    /// `vertices`.
    pub fn new(
        vertices: impl IntoIterator<Item = Vertex>,
        edges: impl IntoIterator<Item = (Vertex, Vertex)>,
    ) -> Self {
        let mut neighbours: BTreeMap<_, _> = vertices.into_iter().map(|v| (v, vec![])).collect();
        for (a, b) in edges {
            if a != b && neighbours.contains_key(&a) && neighbours.contains_key(&b) {
                neighbours.entry(a).or_default().push(b);
                neighbours.entry(b).or_default().push(a);
            }
        }
        for around in neighbours.values_mut() {
            around.sort_unstable();
            around.dedup();
        }
        Self { neighbours }
    }

    /// The number of vertices.
    pub fn size(&self) -> usize {
        self.neighbours.len()
    }

    pub fn vertices(&self) -> impl Iterator<Item = Vertex> {
        self.neighbours.keys().copied()
    }

    pub fn neighbours(&self, vertex: Vertex) -> &[Vertex] {
        self.neighbours.get(&vertex).map_or(&[], Vec::as_slice)
    }

    /// Every edge once, with its lower end first.
    pub fn edges(&self) -> impl Iterator<Item = (Vertex, Vertex)> {
        self.neighbours
            .iter()
            .flat_map(|(&a, around)| around.iter().filter(move |&&b| a < b).map(move |&b| (a, b)))
    }

    /// The mixing weight of an edge.
    pub fn weight(&self, a: Vertex, b: Vertex) -> f64 {
        metropolis(self.neighbours(a).len(), self.neighbours(b).len())
    }

    /// The subgraph induced by the vertices to `keep`.
    pub fn among(&self, keep: impl Fn(Vertex) -> bool) -> Self {
        Self::new(self.vertices().filter(|&v| keep(v)), self.edges())
    }

    /// The connected components, each in the order of a depth-first walk.
    pub fn parts(&self) -> Vec<Vec<Vertex>> {
        let mut parts = Vec::new();
        let mut seen = BTreeSet::new();
        for start in self.vertices() {
            let mut part = Vec::new();
            let mut stack = vec![start];
            while let Some(vertex) = stack.pop() {
                if seen.insert(vertex) {
                    part.push(vertex);
                    stack.extend(self.neighbours(vertex).iter().rev());
                }
            }
            if !part.is_empty() {
                parts.push(part);
            }
        }
        parts
    }

    /// Describes the components, as in `2 parts: {0, 1 and 2} and {3}`, unless the graph is
    /// connected.
    pub fn describe_parts(&self) -> Option<String> {
        let parts = self.parts();
        let braced = |part: &Vec<Vertex>| format!("{{{}}}", list(BTreeSet::from_iter(part)));
        (parts.len() > 1)
            .then(|| format!("{} parts: {}", parts.len(), list(parts.iter().map(braced))))
    }
}

/// The Metropolis-Hastings weight of an edge between two vertices of those degrees.
pub fn metropolis(ours: usize, theirs: usize) -> f64 {
    1.0 / (1.0 + ours.max(theirs).max(1) as f64)
}

/// The graph that an operator has asked for: a list of edges, or a rule to generate them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Topology {
    /// A given graph. Its vertices are `0..size`, whether or not members occupy them.
    Fixed {
        size: u32,
        edges: Vec<(Vertex, Vertex)>,
        /// The name of the file that it came from.
        source: String,
    },
    /// A graph that is generated on the vertices of the current members.
    Generated {
        kind: Kind,
        degree: u32,
        seed: u64,
        /// How many members the first round waits for.
        size: Option<u32>,
    },
}

/// A ring, for a run whose graph has not been set.
impl Default for Topology {
    fn default() -> Self {
        Self::Generated {
            kind: Kind::Ring,
            degree: Kind::DEFAULT_DEGREE,
            seed: 0,
            size: None,
        }
    }
}

impl Topology {
    /// Checks the limits, and that a given graph is connected.
    pub fn check(&self) -> Result<(), String> {
        if let Some(size) = self
            .size()
            .filter(|size| !(1..=MAX_VERTICES).contains(size))
        {
            return Err(format!(
                "a graph has 1 to {MAX_VERTICES} vertices, and this one has {size}"
            ));
        }
        match self {
            Self::Fixed { size, edges, .. } => {
                let wrong = |&&(a, b): &&(Vertex, Vertex)| a == b || a.max(b) >= *size;
                if let Some((a, b)) = edges.iter().find(wrong) {
                    return Err(format!("{a} {b} is no edge among {size} vertices"));
                }
                if edges.len() > MAX_EDGES {
                    return Err(format!("a graph may list {MAX_EDGES} edges at most"));
                }
                let parts = self.graph(&[], 0).describe_parts();
                parts.map_or(Ok(()), |parts| {
                    Err(format!("the graph is not connected. It has {parts}"))
                })
            }
            Self::Generated { degree, .. } if !(2..MAX_VERTICES).contains(degree) => {
                Err(format!("a degree is from 2 to {}", MAX_VERTICES - 1))
            }
            Self::Generated { .. } => Ok(()),
        }
    }

    /// The number of members that the topology is meant for, if it says.
    pub fn size(&self) -> Option<u32> {
        match self {
            Self::Fixed { size, .. } => Some(*size),
            Self::Generated { size, .. } => *size,
        }
    }

    /// The number of vertices that members may occupy.
    pub fn room(&self) -> Vertex {
        match self {
            Self::Fixed { size, .. } => (*size).min(MAX_VERTICES),
            _ => MAX_VERTICES,
        }
    }

    pub fn changes_each_round(&self) -> bool {
        matches!(self, Self::Generated { kind, .. } if *kind == Kind::Changing)
    }

    /// The graph of `round`, when members occupy the sorted vertices `taken`.
    pub fn graph(&self, taken: &[Vertex], round: u64) -> Graph {
        match self {
            Self::Fixed { edges, .. } => Graph::new(0..self.room(), edges.iter().copied()),
            Self::Generated {
                kind, degree, seed, ..
            } => {
                let edges = kind.edges(taken.len(), *degree as usize, *seed, round);
                let placed = edges.into_iter().map(|(a, b)| (taken[a], taken[b]));
                Graph::new(taken.iter().copied(), placed)
            }
        }
    }

    /// A hash of the topology. Agents compare it, so what is hashed is part of the wire format.
    pub(super) fn digest(&self) -> u64 {
        let mut hasher = Xxh3Default::new();
        match self {
            Self::Fixed { edges, .. } => edges
                .iter()
                .for_each(|(a, b)| hasher.update(format!("{a} {b},").as_bytes())),
            Self::Generated {
                kind, degree, seed, ..
            } => hasher.update(format!("{kind} {degree} {seed}").as_bytes()),
        }
        hasher.digest()
    }
}

/// Shows the kind of graph, or the name of its file.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed { source, .. } => f.write_str(&sanitize(source)),
            Self::Generated { kind, .. } => kind.fmt(f),
        }
    }
}

/// A run's graph as every agent stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredGraph {
    pub run: RunName,
    /// The counter of the record that holds the graph.
    pub version: u64,
    #[serde(rename = "wiring")]
    pub topology: Topology,
    /// Who set it.
    pub by: String,
}
