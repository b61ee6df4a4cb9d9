//! Generates the standard topologies. Every agent must get the same graph, so each algorithm is
//! part of the wire format. All the graphs are connected, at any size.
//!
//! Start at [`Kind::edges`].

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::StableRng;

/// How many edge swaps are tried for each chord of a random regular graph.
const SWAPS: usize = 8;
/// One in this many of a small world's longer edges goes to a random vertex instead.
const SHORTCUTS: usize = 4;

type Edges = BTreeSet<(usize, usize)>;

/// A family of generated graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Ring,
    Star,
    Full,
    Regular,
    SmallWorld,
    Torus,
    Exponential,
    /// A new random regular graph for each round.
    Changing,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Ring,
        Self::Star,
        Self::Full,
        Self::Regular,
        Self::SmallWorld,
        Self::Torus,
        Self::Exponential,
        Self::Changing,
    ];
    pub const DEFAULT_DEGREE: u32 = 4;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Star => "star",
            Self::Full => "full",
            Self::Regular => "regular",
            Self::SmallWorld => "small-world",
            Self::Torus => "torus",
            Self::Exponential => "exponential",
            Self::Changing => "changing",
        }
    }

    /// Whether the graph depends on the degree and the seed.
    pub fn is_random(self) -> bool {
        matches!(self, Self::Regular | Self::SmallWorld | Self::Changing)
    }

    /// The edges of this kind of graph on the vertices `0..size`.
    pub(super) fn edges(self, size: usize, degree: usize, seed: u64, round: u64) -> Edges {
        match self {
            _ if size < 2 => Edges::new(),
            Self::Ring => circulant(size, [1]),
            Self::Star => (1..size).map(|leaf| (0, leaf)).collect(),
            Self::Full => circulant(size, 1..=size / 2),
            Self::Regular => regular(size, degree, StableRng::new(seed, 0)),
            Self::Changing => regular(size, degree, StableRng::new(seed, round)),
            Self::SmallWorld => small_world(size, degree, StableRng::new(seed, 0)),
            Self::Torus => torus(size),
            Self::Exponential => circulant(size, (0..=(size - 1).ilog2()).map(|bit| 1 << bit)),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// An edge, with its lower end first.
fn edge(a: usize, b: usize) -> (usize, usize) {
    (a.min(b), a.max(b))
}

/// A circulant graph: each vertex is joined to those that lie `steps` further round a circle.
fn circulant(size: usize, steps: impl IntoIterator<Item = usize>) -> Edges {
    let round = |step| (0..size).map(move |vertex| edge(vertex, (vertex + step) % size));
    steps.into_iter().flat_map(round).collect()
}

/// A random regular graph: a ring, which keeps it connected, and chords whose ends are swapped at
/// random. If size and degree are both odd, one vertex has an edge fewer.
fn regular(size: usize, degree: usize, mut rng: StableRng) -> Edges {
    let degree = degree.clamp(2, size.max(3) - 1);
    let mut edges = circulant(size, 1..=degree / 2);
    if degree % 2 == 1 {
        edges.extend((0..size / 2).map(|vertex| (vertex, vertex + size / 2)));
    }
    let mut chords: Vec<_> = edges.difference(&circulant(size, [1])).copied().collect();
    for _ in 0..SWAPS * chords.len() {
        let (first, second) = (rng.below(chords.len()), rng.below(chords.len()));
        let ((a, b), (c, d)) = (chords[first], chords[second]);
        let (c, d) = if rng.below(2) == 0 { (c, d) } else { (d, c) };
        let swapped = [edge(a, c), edge(b, d)];
        if first != second && swapped.iter().all(|e| e.0 != e.1 && !edges.contains(e)) {
            for (index, new) in [first, second].into_iter().zip(swapped) {
                edges.remove(&std::mem::replace(&mut chords[index], new));
                edges.insert(new);
            }
        }
    }
    let mut names: Vec<_> = (0..size).collect();
    for last in 1..size {
        names.swap(last, rng.below(last + 1));
    }
    edges
        .iter()
        .map(|&(a, b)| edge(names[a], names[b]))
        .collect()
}

/// A Watts-Strogatz graph, except that the ring's own edges are never rewired.
fn small_world(size: usize, degree: usize, mut rng: StableRng) -> Edges {
    let mut edges = circulant(size, 1..=degree.div_ceil(2).min(size / 2));
    for (a, b) in &edges - &circulant(size, [1]) {
        let far = rng.below(size);
        if rng.below(SHORTCUTS) == 0 && far != a && edges.insert(edge(a, far)) {
            edges.remove(&(a, b));
        }
    }
    edges
}

/// A torus that is as square as the size allows. A size that makes no grid at least three wide gets
/// a twisted torus, whose rows run on into one another.
fn torus(size: usize) -> Edges {
    let Some(rows) = (3..=size.isqrt()).rfind(|&rows| size.is_multiple_of(rows)) else {
        return match size {
            4 | 6 | 8 => grid(2, size / 2),
            _ => circulant(size, [1, size.isqrt()]),
        };
    };
    grid(rows, size / rows)
}

/// A grid that wraps round in both directions.
fn grid(rows: usize, columns: usize) -> Edges {
    let size = rows * columns;
    let onwards = |vertex: usize| {
        let right = vertex - vertex % columns + (vertex + 1) % columns;
        [edge(vertex, right), edge(vertex, (vertex + columns) % size)]
    };
    (0..size).flat_map(onwards).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sharing::Graph;

    fn graph(kind: Kind, size: usize, degree: usize, seed: u64, round: u64) -> Graph {
        let edges = kind.edges(size, degree, seed, round);
        assert!(edges.iter().all(|&(a, b)| a < b && b < size), "{kind}");
        let edges = edges.into_iter().map(|(a, b)| (a as u32, b as u32));
        Graph::new(0..size as u32, edges)
    }

    fn degrees(graph: &Graph) -> Vec<usize> {
        let mut degrees: Vec<_> = graph
            .vertices()
            .map(|v| graph.neighbours(v).len())
            .collect();
        degrees.sort_unstable();
        degrees
    }

    #[test]
    fn every_kind_is_connected_at_every_size() {
        for kind in Kind::ALL {
            for (size, degree) in (1..40).flat_map(|size| [2, 3, 4, 7, 50].map(|d| (size, d))) {
                let parts = graph(kind, size, degree, 7, 3).parts();
                assert_eq!(parts.len(), 1, "{kind} of {size}, degree {degree}");
            }
        }
    }

    #[test]
    fn degrees_are_those_of_the_kind() {
        let cases = [
            (Kind::Ring, 16, 2),
            (Kind::Full, 16, 15),
            (Kind::Regular, 16, 5),
            (Kind::Changing, 16, 5),
            (Kind::Torus, 16, 4),
            (Kind::Torus, 17, 4),
            (Kind::Torus, 6, 3),
            (Kind::Exponential, 16, 7),
        ];
        for (kind, size, degree) in cases {
            assert_eq!(degrees(&graph(kind, size, 5, 1, 1)), vec![degree; size]);
        }
        assert_eq!(degrees(&graph(Kind::Star, 4, 5, 1, 1)), [1, 1, 1, 3]);
        assert_eq!(degrees(&graph(Kind::Regular, 5, 3, 1, 1)), [2, 3, 3, 3, 3]);
        assert_eq!(graph(Kind::SmallWorld, 30, 4, 1, 1).edges().count(), 60);
    }

    #[test]
    fn a_seed_decides_the_graph_and_only_a_changing_one_follows_the_round() {
        for kind in Kind::ALL {
            let of = |seed, round| graph(kind, 24, 4, seed, round);
            assert_eq!(of(1, 1) != of(2, 1), kind.is_random(), "{kind}");
            assert_eq!(of(1, 1) != of(1, 2), kind == Kind::Changing, "{kind}");
        }
    }
}
