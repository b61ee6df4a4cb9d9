//! An exact port of Petals' placement rule.
//!
//! [`best_window`] chooses the blocks that a new server takes, and [`should_move`] decides whether
//! a server should move. A block's *capacity* is the summed throughput of the servers that hold it.

use std::cmp::Ordering;

use super::Blocks;

/// Petals' default balance quality: servers move if the bottleneck is below this share of what it
/// could be.
pub const DEFAULT_QUALITY: f64 = 0.75;
/// A server's present place is favoured by this share of its throughput.
const EPSILON: f64 = 1e-3;
/// A bound on the simulated rebalancing, which ends by itself long before.
const MAX_PASSES: usize = 1_000;

/// A server that is not offline. Its throughput is finite and not negative, and its span is in the
/// model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placed {
    pub span: Blocks,
    pub throughput: f64,
}

/// Each block's capacity. The servers are summed in the order given, which should be that of their
/// ids.
pub fn capacities(blocks: usize, servers: &[Placed]) -> Vec<f64> {
    let mut capacities = vec![0.0; blocks];
    for server in servers {
        add(&mut capacities, server.span, server.throughput);
    }
    capacities
}

/// The start of the weakest window of `length` blocks. Windows are compared by their sorted
/// capacities.
pub fn best_window(capacities: &[f64], length: usize) -> usize {
    let sorted = |window: &[f64]| {
        let mut window = window.to_vec();
        window.sort_by(f64::total_cmp);
        window
    };
    let weakest = min_capacity(capacities);
    let windows = capacities.windows(length).enumerate();
    let candidates = windows.filter(|(_, window)| window.contains(&weakest));
    let best = (candidates.map(|(start, window)| (start, sorted(window))))
        .min_by(|a, b| a.1.partial_cmp(&b.1).unwrap_or(Ordering::Equal));
    best.map_or(0, |(start, _)| start)
}

/// The block at which `servers[own]` should start instead, or `None` if it should stay.
///
/// Simulates that server's move to the weakest window, and then the other servers' moves until none
/// wants to move. The move is worth it if the old bottleneck is below `quality` times the new.
pub fn should_move(blocks: usize, servers: &[Placed], own: usize, quality: f64) -> Option<usize> {
    let mut capacities = capacities(blocks, servers);
    let mut servers = servers.to_vec();
    let before = min_capacity(&capacities);
    let Placed { span, throughput } = servers[own];
    let mut without = capacities.clone();
    add(&mut without, span, -throughput * (1.0 + EPSILON));
    if quality > 1.0 {
        return Some(best_window(&without, span.len()));
    }
    let would_break_the_chain = before > EPSILON && min_capacity(&without) <= 0.0;
    if would_break_the_chain || !relocate(&mut capacities, &mut servers[own]) {
        return None;
    }
    let start = servers[own].span.start;
    for _ in 0..MAX_PASSES {
        let moves = servers.iter_mut().map(|s| relocate(&mut capacities, s));
        if moves.filter(|&has_moved| has_moved).count() == 0 {
            break;
        }
    }
    let after = min_capacity(&capacities);
    (after >= before && after >= EPSILON && before / after < quality - EPSILON).then_some(start)
}

/// Moves a server to the weakest window, and returns whether that is another place.
fn relocate(capacities: &mut [f64], server: &mut Placed) -> bool {
    let Placed { span, throughput } = *server;
    add(capacities, span, -throughput * (1.0 + EPSILON));
    server.span = Blocks::at(best_window(capacities, span.len()), span.len());
    add(capacities, span, throughput * EPSILON);
    add(capacities, server.span, throughput);
    server.span != span
}

fn add(capacities: &mut [f64], span: Blocks, amount: f64) {
    (capacities[span.range()].iter_mut()).for_each(|capacity| *capacity += amount);
}

/// The bottleneck: the lowest of the capacities.
pub fn min_capacity(capacities: &[f64]) -> f64 {
    capacities.iter().copied().fold(f64::INFINITY, f64::min)
}
