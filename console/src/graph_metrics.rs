//! Measures of a neighbour graph: how fast it mixes, how wide it is, and where it would break.
//!
//! Start at `GraphMetrics::of`.

use nalgebra::DMatrix;
use petgraph::algo::articulation_points::articulation_points;
use petgraph::algo::dijkstra;
use petgraph::graph::{NodeIndex, UnGraph};
use serde::Serialize;
use zwerm_core::cluster::list;
use zwerm_core::sharing::{Graph, Vertex};

use crate::show;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GraphMetrics {
    pub connected: bool,
    /// 1 minus the second largest absolute eigenvalue of the weight matrix.
    pub spectral_gap: f64,
    /// `None` unless the graph is connected.
    pub diameter: Option<usize>,
    /// The vertices whose loss would split the graph.
    pub cut_vertices: Vec<Vertex>,
}

impl GraphMetrics {
    /// Measures `part`, a subgraph of `whole`. Its edges keep their weights in `whole`.
    pub fn of(part: &Graph, whole: &Graph) -> Self {
        let vertices: Vec<_> = part.vertices().collect();
        let index_of = |vertex| vertices.partition_point(|&lower| lower < vertex);
        let mut graph = UnGraph::<(), ()>::default();
        for _ in &vertices {
            graph.add_node(());
        }
        let mut weights = DMatrix::<f64>::identity(vertices.len(), vertices.len());
        for (a, b) in part.edges() {
            let weight = whole.weight(a, b);
            let [a, b] = [a, b].map(index_of);
            graph.add_edge(NodeIndex::new(a), NodeIndex::new(b), ());
            for (from, to) in [(a, b), (b, a)] {
                weights[(from, to)] = weight;
                weights[(from, from)] -= weight;
            }
        }
        let connected = part.parts().len() == 1;
        let mut cut_vertices: Vec<_> = articulation_points(&graph)
            .into_iter()
            .map(|cut| vertices[cut.index()])
            .collect();
        cut_vertices.sort_unstable();
        Self {
            connected,
            spectral_gap: if connected {
                spectral_gap(&weights)
            } else {
                0.0
            },
            diameter: if connected { diameter(&graph) } else { None },
            cut_vertices,
        }
    }

    pub fn describe_mixing(&self) -> String {
        match self.diameter {
            Some(diameter) => {
                let gap = show::figure(self.spectral_gap);
                format!("spectral gap {gap}, diameter {diameter}")
            }
            None => "not connected: spectral gap 0".to_owned(),
        }
    }

    pub fn describe_cut_vertices(&self) -> String {
        match self.cut_vertices.len() {
            0 => "no cut vertex".to_owned(),
            1 => format!("cut vertex {}", list(&self.cut_vertices)),
            _ => format!("cut vertices {}", list(&self.cut_vertices)),
        }
    }
}

/// The longest of the shortest paths, in edges. The graph must be connected.
fn diameter(graph: &UnGraph<(), ()>) -> Option<usize> {
    let size = graph.node_count();
    // A complete graph would take the longest to search, and its diameter is known.
    if 2 * graph.edge_count() + size == size * size {
        return Some(usize::from(size > 1));
    }
    let eccentricity = |from| dijkstra(graph, from, None, |_| 1usize).into_values().max();
    graph.node_indices().filter_map(eccentricity).max()
}

fn spectral_gap(weights: &DMatrix<f64>) -> f64 {
    let mut magnitudes: Vec<_> = weights
        .symmetric_eigenvalues()
        .iter()
        .map(|eigenvalue| eigenvalue.abs())
        .collect();
    magnitudes.sort_by(|a, b| b.total_cmp(a));
    (1.0 - magnitudes.get(1).unwrap_or(&0.0)).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_has_the_gap_of_the_formula_and_loses_it_with_a_vertex() {
        let ring = Graph::new(0..6, (0..6).map(|v| (v, (v + 1) % 6)));
        let metrics = GraphMetrics::of(&ring, &ring);
        assert!((metrics.spectral_gap - 1.0 / 3.0).abs() < 1e-12);
        assert_eq!((metrics.diameter, metrics.cut_vertices), (Some(3), vec![]));
        let path = GraphMetrics::of(&ring.among(|v| v != 2), &ring);
        let gap = (2.0 - 2.0 * (std::f64::consts::PI / 5.0).cos()) / 3.0;
        assert!((path.spectral_gap - gap).abs() < 1e-12);
        assert_eq!((path.diameter, path.cut_vertices), (Some(4), vec![0, 4, 5]));
        let split = GraphMetrics::of(&ring.among(|v| v % 3 != 0), &ring);
        assert_eq!(
            (split.connected, split.spectral_gap, split.diameter),
            (false, 0.0, None)
        );
        assert!(!GraphMetrics::of(&Graph::default(), &ring).connected);
    }
}
