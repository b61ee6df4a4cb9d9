//! Splits the flat buffer into one slice for each reducer, according to the nodes' bandwidths.
//!
//! [`shares`] gives each node its fraction, and [`slices`] turns fractions into ranges of bytes.

use std::ops::Range;

/// One member reduces all of a buffer of up to this many bytes, whose cost is in messages and not
/// in bytes.
pub(super) const SMALL_BYTES: usize = 64 << 10;
/// The alignment of slices: a cache line, so that no slice starts inside an element.
const ALIGN: usize = 64;
/// Bandwidths within this factor count as equal: a measurement cannot tell them apart.
const SAME_SPEED: f64 = 1.3;

/// The members of a group that are on one node, and so share one link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Site {
    /// The number of members that have tensors.
    pub contributors: usize,
    /// The number of members that may reduce.
    pub reducers: usize,
    /// The link's speed in bytes a second, if it is known.
    pub bandwidth: Option<u64>,
}

/// The fraction that each site reduces. At least one site must have a reducer.
///
/// Of n contributors, a site that has c and reduces the fraction f moves size × (c + (n − 2c)·f)
/// each way. The fractions make the largest traffic ÷ bandwidth as small as it can be.
pub(super) fn shares(sites: &[Site]) -> Vec<f64> {
    let total: usize = sites.iter().map(|site| site.contributors).sum();
    let cost = |site: &Site| total as f64 - 2.0 * site.contributors as f64;
    // A site with half of the contributors or more moves no more for reducing everything.
    let free = sites
        .iter()
        .map(|site| f64::from(site.reducers > 0 && cost(site) <= 0.0));
    if free.clone().any(|share| share > 0.0) {
        return normalised(free.collect());
    }
    let speeds = speeds(sites);
    let within = |time: f64| {
        sites
            .iter()
            .zip(&speeds)
            .map(move |(site, speed)| match site.reducers {
                0 => 0.0,
                _ => ((time * speed - site.contributors as f64) / cost(site)).max(0.0),
            })
    };
    // Bisect for the shortest time in which the sites can reduce the whole buffer between them.
    let mut short = 0.0;
    let mut enough = total as f64 / speeds.iter().copied().fold(f64::MAX, f64::min);
    for _ in 0..128 {
        let time = f64::midpoint(short, enough);
        match within(time).sum::<f64>() < 1.0 {
            true => short = time,
            false => enough = time,
        }
    }
    normalised(within(enough).collect())
}

/// Each site's bandwidth, with similar bandwidths made equal. An unmeasured site gets the median.
fn speeds(sites: &[Site]) -> Vec<f64> {
    let speed = |site: &Site| site.bandwidth.map(|rate| rate.max(1) as f64);
    let mut known: Vec<_> = sites
        .iter()
        .filter(|site| site.reducers > 0)
        .filter_map(speed)
        .collect();
    known.sort_by(|a, b| b.total_cmp(a));
    let usual = known.get(known.len() / 2).copied().unwrap_or(1.0);
    known.dedup_by(|slower, faster| *slower * SAME_SPEED >= *faster);
    let level = |speed: f64| {
        known
            .iter()
            .copied()
            .rfind(|top| *top >= speed)
            .unwrap_or(speed)
    };
    sites
        .iter()
        .map(|site| level(speed(site).unwrap_or(usual)))
        .collect()
}

/// Scales `shares` to a sum of 1.
fn normalised(shares: Vec<f64>) -> Vec<f64> {
    let sum: f64 = shares.iter().sum();
    shares.into_iter().map(|share| share / sum).collect()
}

/// Cuts `bytes` into one aligned slice for each fraction. A fraction of 0 gets an empty slice.
pub(super) fn slices(bytes: usize, fractions: &[f64]) -> Vec<Range<usize>> {
    let last = fractions.iter().rposition(|&fraction| fraction > 0.0);
    let mut start = 0;
    let mut covered = 0.0;
    let slice = |(rank, fraction): (usize, &f64)| {
        covered += fraction;
        let end = match Some(rank) >= last {
            true => bytes,
            false => ((bytes as f64 * covered) as usize).min(bytes) / ALIGN * ALIGN,
        };
        std::mem::replace(&mut start, end)..end
    };
    fractions.iter().enumerate().map(slice).collect()
}

/// Whether slices that a peer sent cover the buffer exactly, in order and aligned.
pub(super) fn tile<'a>(slices: impl Iterator<Item = &'a Range<usize>>, bytes: usize) -> bool {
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
    fn sites(bandwidths: &[u64]) -> Vec<Site> {
        let site = |&rate: &u64| Site {
            contributors: 1,
            reducers: usize::from(rate > 0),
            bandwidth: (rate > 0).then_some(rate),
        };
        bandwidths.iter().map(site).collect()
    }

    fn per_mille(sites: &[Site]) -> Vec<f64> {
        shares(sites)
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
            per_mille(&sites(&[100, 100, 100, 10])),
            [333.0, 333.0, 333.0, 0.0]
        );
        assert_eq!(
            per_mille(&sites(&[100, 50, 25, 0])),
            [833.0, 167.0, 0.0, 0.0]
        );
        assert_eq!(
            per_mille(&sites(&[1000, 100, 100, 100])),
            [1000.0, 0.0, 0.0, 0.0]
        );
        assert_eq!(per_mille(&sites(&[100, 90, 110, 95])), [250.0; 4]);
    }

    #[test]
    fn members_of_one_node_share_its_link_and_an_auxiliary_lends_its_own() {
        let mut sites = sites(&[100; 4]);
        sites[0].contributors = 0;
        assert_eq!(per_mille(&sites), [400.0, 200.0, 200.0, 200.0]);
        sites[0].contributors = 4;
        assert_eq!(per_mille(&sites), [1000.0, 0.0, 0.0, 0.0]);
    }

    proptest! {
        #[test]
        fn no_other_split_is_quicker(
            members in prop::collection::vec((0..12u32, 0.001..1.0f64), 2..9),
        ) {
            let bandwidths: Vec<_> = members.iter().map(|(power, _)| 3u64.pow(*power)).collect();
            let other = normalised(members.iter().map(|(_, share)| share.powi(4)).collect());
            let ours = shares(&sites(&bandwidths));
            prop_assert!(slowest(&bandwidths, &ours) <= slowest(&bandwidths, &other) * (1.0 + 1e-9));
        }

        #[test]
        fn slices_tile_the_buffer_and_clients_get_none(
            bytes in 1..400_000usize,
            mut bandwidths in prop::collection::vec(prop_oneof![Just(0), any::<u64>(), 1..9u64], 1..257),
        ) {
            bandwidths[0] |= 1;
            let fractions = shares(&sites(&bandwidths));
            let slices = slices(bytes, &fractions);
            prop_assert!(tile(slices.iter(), bytes));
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
            assert!(!tile(bad.iter(), 200), "{bad:?}");
        }
    }
}
