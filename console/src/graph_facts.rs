//! What can be said of a graph: how fast it mixes, how wide it is, and where it would break.

use nalgebra::DMatrix;
use petgraph::algo::articulation_points::articulation_points;
use petgraph::algo::dijkstra;
use petgraph::graph::{NodeIndex, UnGraph};
use serde::Serialize;
use zwerm_core::cluster::list;
use zwerm_core::sharing::{Graph, Vertex};

use crate::show;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Facts {
    pub connected: bool,
    /// 1 minus the second largest absolute eigenvalue of the weight matrix.
    pub spectral_gap: f64,
    /// `None` unless it is connected.
    pub diameter: Option<usize>,
    /// Those whose loss would split it.
    pub cut_vertices: Vec<Vertex>,
}

impl Facts {
    /// Of `part`, whose edges have the weights that they have in `whole`.
    pub fn of(part: &Graph, whole: &Graph) -> Self {
        let vertices: Vec<_> = part.vertices().collect();
        let index = |vertex| vertices.partition_point(|&lower| lower < vertex);
        let mut links = UnGraph::<(), ()>::default();
        vertices.iter().for_each(|_| _ = links.add_node(()));
        let mut weights = DMatrix::<f64>::identity(vertices.len(), vertices.len());
        for (a, b) in part.edges() {
            let (weight, a, b) = (whole.weight(a, b), index(a), index(b));
            links.add_edge(NodeIndex::new(a), NodeIndex::new(b), ());
            for (from, to) in [(a, b), (b, a)] {
                weights[(from, to)] = weight;
                weights[(from, from)] -= weight;
            }
        }
        let connected = part.parts().len() == 1;
        let is_full = 2 * links.edge_count() + vertices.len() == vertices.len().pow(2);
        let reach = |from| dijkstra(&links, from, None, |_| 1usize).into_values().max();
        let cuts = articulation_points(&links).into_iter();
        let mut cut_vertices: Vec<_> = cuts.map(|cut| vertices[cut.index()]).collect();
        cut_vertices.sort_unstable();
        Self {
            connected,
            spectral_gap: if connected { gap(&weights) } else { 0.0 },
            diameter: match connected {
                true if is_full => Some(usize::from(vertices.len() > 1)),
                true => links.node_indices().filter_map(reach).max(),
                false => None,
            },
            cut_vertices,
        }
    }

    pub fn gap_and_diameter(&self) -> String {
        match self.diameter {
            Some(diameter) => {
                let gap = show::figure(self.spectral_gap);
                format!("spectral gap {gap}, diameter {diameter}")
            }
            None => "not connected: spectral gap 0".to_owned(),
        }
    }

    pub fn cuts(&self) -> String {
        match self.cut_vertices.len() {
            0 => "no cut vertex".to_owned(),
            1 => format!("cut vertex {}", list(&self.cut_vertices)),
            _ => format!("cut vertices {}", list(&self.cut_vertices)),
        }
    }
}

fn gap(weights: &DMatrix<f64>) -> f64 {
    let mut sizes: Vec<_> = weights
        .symmetric_eigenvalues()
        .iter()
        .map(|e| e.abs())
        .collect();
    sizes.sort_by(|a, b| b.total_cmp(a));
    (1.0 - sizes.get(1).unwrap_or(&0.0)).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_has_the_gap_of_the_formula_and_loses_it_with_a_vertex() {
        let ring = Graph::new(0..6, (0..6).map(|v| (v, (v + 1) % 6)));
        let facts = Facts::of(&ring, &ring);
        assert!((facts.spectral_gap - 1.0 / 3.0).abs() < 1e-12);
        assert_eq!((facts.diameter, facts.cut_vertices), (Some(3), vec![]));
        let path = Facts::of(&ring.among(|v| v != 2), &ring);
        let gap = (2.0 - 2.0 * (std::f64::consts::PI / 5.0).cos()) / 3.0;
        assert!((path.spectral_gap - gap).abs() < 1e-12);
        assert_eq!((path.diameter, path.cut_vertices), (Some(4), vec![0, 4, 5]));
        let split = Facts::of(&ring.among(|v| v % 3 != 0), &ring);
        assert_eq!(
            (split.connected, split.spectral_gap, split.diameter),
            (false, 0.0, None)
        );
        assert!(!Facts::of(&Graph::default(), &ring).connected);
    }
}
