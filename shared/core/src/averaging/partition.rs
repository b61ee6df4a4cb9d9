//! Splits the flat buffer into one slice for each reducer, according to the nodes' bandwidths.
//!
//! [`fractions_by_node`] gives each node its fraction, and [`slices`] turns fractions into ranges
//! of bytes.

use std::ops::Range;

/// Up to this size, one member reduces the whole buffer: latency matters more than bandwidth.
pub(super) const SMALL_BYTES: usize = 64 << 10;
/// The alignment of slices: a cache line, so that no slice starts inside an element.
const ALIGN: usize = 64;
/// Bandwidths within this factor count as equal: a measurement cannot tell them apart.
const SAME_SPEED: f64 = 1.3;

/// A node's link, and the group's members that share it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct NodeLink {
    /// The number of members that have tensors.
    pub contributors: usize,
    /// The number of members that may reduce.
    pub reducers: usize,
    /// The link's speed in bytes a second, if it is known.
    pub bandwidth: Option<u64>,
}

/// Returns the fraction of the buffer that each node reduces, such that the slowest link finishes
/// as early as it can. At least one node must have a reducer.
///
/// Say that a node has c of the n contributors, and reduces the fraction f. In units of the
/// buffer's size, it sends c·(1 − f) of its own tensors to other reducers, and (n − c)·f of means
/// to other contributors. That is c + (n − 2c)·f in all, and it receives as much.
pub(super) fn fractions_by_node(nodes: &[NodeLink]) -> Vec<f64> {
    let contributors: usize = nodes.iter().map(|node| node.contributors).sum();
    let traffic_per_fraction =
        |node: &NodeLink| contributors as f64 - 2.0 * node.contributors as f64;

    // Reducing adds no traffic to a node with at least half of the contributors, so such nodes
    // reduce everything.
    let reduces_for_free = |node: &NodeLink| node.reducers > 0 && traffic_per_fraction(node) <= 0.0;
    if nodes.iter().any(reduces_for_free) {
        let weights = nodes.iter().map(|node| f64::from(reduces_for_free(node)));
        return normalised(weights.collect());
    }

    // The formula above, solved for f: the most that each node can reduce in the given time.
    let speeds = rounded_speeds(nodes);
    let fractions_done_in = |time: f64| {
        nodes.iter().zip(&speeds).map(move |(node, speed)| {
            let spare_traffic = time * speed - node.contributors as f64;
            match node.reducers {
                0 => 0.0,
                _ => (spare_traffic / traffic_per_fraction(node)).max(0.0),
            }
        })
    };
    // Bisect for the shortest time in which those fractions add up to the whole buffer.
    let slowest_speed = speeds.iter().copied().fold(f64::MAX, f64::min);
    let mut too_short = 0.0;
    let mut long_enough = contributors as f64 / slowest_speed;
    for _ in 0..128 {
        let time = f64::midpoint(too_short, long_enough);
        match fractions_done_in(time).sum::<f64>() < 1.0 {
            true => too_short = time,
            false => long_enough = time,
        }
    }
    normalised(fractions_done_in(long_enough).collect())
}

/// Groups similar bandwidths into tiers, and returns each node's rounded up to the fastest of its
/// tier. An unmeasured node gets the median.
fn rounded_speeds(nodes: &[NodeLink]) -> Vec<f64> {
    let speed = |node: &NodeLink| node.bandwidth.map(|rate| rate.max(1) as f64);
    let mut fastest_first: Vec<_> = nodes
        .iter()
        .filter(|node| node.reducers > 0)
        .filter_map(speed)
        .collect();
    fastest_first.sort_by(|a, b| b.total_cmp(a));
    let median = fastest_first
        .get(fastest_first.len() / 2)
        .copied()
        .unwrap_or(1.0);
    let mut tiers = fastest_first;
    tiers.dedup_by(|slower, faster| *slower * SAME_SPEED >= *faster);
    let round_up = |speed: f64| {
        let tier = tiers.iter().copied().rfind(|tier| *tier >= speed);
        tier.unwrap_or(speed)
    };
    nodes
        .iter()
        .map(|node| round_up(speed(node).unwrap_or(median)))
        .collect()
}

/// Scales `weights` to a sum of 1.
fn normalised(weights: Vec<f64>) -> Vec<f64> {
    let sum: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / sum).collect()
}

/// Cuts `bytes` into one aligned slice for each fraction. A fraction of 0 gets an empty slice.
pub(super) fn slices(bytes: usize, fractions: &[f64]) -> Vec<Range<usize>> {
    // The last reducer's slice runs to the end, whatever the rounding has left.
    let last_reducer = fractions.iter().rposition(|&fraction| fraction > 0.0);
    let mut slices = Vec::with_capacity(fractions.len());
    let mut start = 0;
    let mut covered = 0.0;
    for (index, fraction) in fractions.iter().enumerate() {
        covered += fraction;
        let end = match index < last_reducer.unwrap_or(0) {
            true => ((bytes as f64 * covered) as usize).min(bytes) / ALIGN * ALIGN,
            false => bytes,
        };
        slices.push(start..end);
        start = end;
    }
    slices
}

/// Whether slices that a peer sent cover the buffer exactly, in order and aligned.
pub(super) fn cover_exactly<'a>(
    slices: impl Iterator<Item = &'a Range<usize>>,
    bytes: usize,
) -> bool {
    let mut end = 0;
    for slice in slices {
        let is_next = slice.start == end && slice.end >= end;
        let is_aligned = slice.is_empty() || end % ALIGN == 0;
        if !is_next || !is_aligned {
            return false;
        }
        end = slice.end;
    }
    end == bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// One member on each node. A bandwidth of 0 is a client.
    fn nodes(bandwidths: &[u64]) -> Vec<NodeLink> {
        let node = |&rate: &u64| NodeLink {
            contributors: 1,
            reducers: usize::from(rate > 0),
            bandwidth: (rate > 0).then_some(rate),
        };
        bandwidths.iter().map(node).collect()
    }

    fn per_mille(nodes: &[NodeLink]) -> Vec<f64> {
        fractions_by_node(nodes)
            .iter()
            .map(|share| (share * 1e3).round())
            .collect()
    }

    fn slowest(bandwidths: &[u64], fractions: &[f64]) -> f64 {
        let others = bandwidths.len() as f64 - 2.0;
        let time = |(&rate, share): (&u64, &f64)| (1.0 + others * share) / rate as f64;
        bandwidths
            .iter()
            .zip(fractions)
            .map(time)
            .fold(0.0, f64::max)
    }

    #[test]
    fn the_work_goes_to_the_fast() {
        assert_eq!(
            per_mille(&nodes(&[100, 100, 100, 10])),
            [333.0, 333.0, 333.0, 0.0]
        );
        assert_eq!(
            per_mille(&nodes(&[100, 50, 25, 0])),
            [833.0, 167.0, 0.0, 0.0]
        );
        assert_eq!(
            per_mille(&nodes(&[1000, 100, 100, 100])),
            [1000.0, 0.0, 0.0, 0.0]
        );
        assert_eq!(per_mille(&nodes(&[100, 90, 110, 95])), [250.0; 4]);
    }

    #[test]
    fn members_of_one_node_share_its_link_and_an_auxiliary_lends_its_own() {
        let mut nodes = nodes(&[100; 4]);
        nodes[0].contributors = 0;
        assert_eq!(per_mille(&nodes), [400.0, 200.0, 200.0, 200.0]);
        nodes[0].contributors = 4;
        assert_eq!(per_mille(&nodes), [1000.0, 0.0, 0.0, 0.0]);
    }

    proptest! {
        #[test]
        fn no_other_split_is_quicker(
            members in prop::collection::vec((0..12u32, 0.001..1.0f64), 2..9),
        ) {
            let bandwidths: Vec<_> = members.iter().map(|(power, _)| 3u64.pow(*power)).collect();
            let other = normalised(members.iter().map(|(_, share)| share.powi(4)).collect());
            let ours = fractions_by_node(&nodes(&bandwidths));
            prop_assert!(slowest(&bandwidths, &ours) <= slowest(&bandwidths, &other) * (1.0 + 1e-9));
        }

        #[test]
        fn slices_tile_the_buffer_and_clients_get_none(
            bytes in 1..400_000usize,
            mut bandwidths in prop::collection::vec(prop_oneof![Just(0), any::<u64>(), 1..9u64], 1..257),
        ) {
            bandwidths[0] |= 1;
            let fractions = fractions_by_node(&nodes(&bandwidths));
            let slices = slices(bytes, &fractions);
            prop_assert!(cover_exactly(slices.iter(), bytes));
            for ((slice, fraction), rate) in slices.iter().zip(fractions).zip(bandwidths) {
                prop_assert!((slice.len() as f64 - bytes as f64 * fraction).abs() <= ALIGN as f64 + 1.0);
                prop_assert!(rate > 0 || slice.is_empty());
            }
        }
    }

    #[test]
    fn gaps_overlaps_and_odd_cuts_are_refused() {
        for bad in [
            [0..64, 128..200],
            [0..128, 64..200],
            [0..3, 3..200],
            [0..64, 64..999],
        ] {
            assert!(!cover_exactly(bad.iter(), 200), "{bad:?}");
        }
    }
}
