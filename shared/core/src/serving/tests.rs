//! The planner against brute force, placement on a model of servers that obey, and routing.

use proptest::prelude::*;

use super::petals::min_capacity;
use super::planner::{Piece, Problem};
use super::*;
use crate::cluster::{Duration, Moment, NodeName, StableRng};

const BLOCKS: usize = 30;

fn server(node: usize, length: usize, compute: f64) -> Server {
    let id = format!("n{node}:1:1").parse();
    let model = "m".parse();
    Server {
        state: ServerState::Joining,
        shape: Some(Shape {
            family: "llama".to_owned(),
            blocks: BLOCKS,
            hidden: 8,
            context: 64,
        }),
        speed: Speed {
            compute,
            network: None,
        },
        length,
        room: length,
        token_bytes: 1,
        cache_total: 1_000,
        ..Server::new(id.unwrap(), model.unwrap(), Precision::F32)
    }
}

fn online(node: usize, span: &str, compute: f64) -> Server {
    let span: Blocks = span.parse().unwrap();
    Server {
        state: ServerState::Online,
        span: Some(span),
        target: Some(span),
        was_complete: true,
        ..server(node, span.len(), compute)
    }
}

/// Five minutes in which each assignment is taken two seconds late. Returns them all.
fn obey(servers: &mut [Server]) -> Vec<Assignment> {
    let mut placement = Placement::default();
    let mut taken = Vec::new();
    for second in 0..300 {
        let assignments = placement.review(Moment::START + Duration::from_secs(second), servers);
        for assignment in assignments.into_iter().filter(|_| second % 3 == 2) {
            let server = servers
                .iter_mut()
                .find(|s| s.id == assignment.server)
                .unwrap();
            assert!(server.assignments == assignment.after && assignment.span.len() <= server.room);
            server.span = Some(assignment.span);
            server.target = Some(assignment.span);
            server.state = ServerState::Online;
            server.assignments += 1;
            taken.push(assignment);
        }
    }
    taken
}

fn spans(servers: &[Server]) -> Vec<String> {
    servers
        .iter()
        .map(|s| s.span.unwrap().to_string())
        .collect()
}

fn brute_force(capacities: &[f64], pieces: &[Piece]) -> f64 {
    let Some((piece, rest)) = pieces.split_first() else {
        return min_capacity(capacities);
    };
    let tries = (0..=capacities.len() - piece.length).map(|start| {
        let mut raised = capacities.to_vec();
        piece.add(&mut raised, start, 1.0);
        brute_force(&raised, rest)
    });
    tries.fold(0.0, f64::max)
}

proptest! {
    #[test]
    fn the_planner_is_as_good_as_brute_force(
        base in prop::collection::vec(prop_oneof![Just(0.0), 0.0..9.0], 1..10),
        sizes in prop::collection::vec((1..10usize, 0.0..20.0), 0..6),
    ) {
        let piece = |&(length, throughput): &(usize, f64)| {
            Piece { length: length.min(base.len()), throughput }
        };
        let pieces: Vec<_> = sizes.iter().map(piece).collect();
        let problem = Problem { base: &base, pieces: &pieces };
        let found = problem.bottleneck(&problem.solve());
        prop_assert!((found - brute_force(&base, &pieces)).abs() < 1e-6);
    }

    #[test]
    fn any_layout_comes_to_rest_near_the_best_and_no_server_moves_twice(
        specs in prop::collection::vec((0..BLOCKS, 1..=BLOCKS, 10.0..900.0), 1..8),
    ) {
        let place = |(node, &(start, length, compute)): (usize, &(usize, usize, f64))| {
            online(node, &Blocks::at(start.min(BLOCKS - length), length).to_string(), compute)
        };
        let mut servers: Vec<_> = specs.iter().enumerate().map(place).collect();
        obey(&mut servers);
        prop_assert!(servers.iter().all(|server| server.assignments <= 1));
        let piece = |s: &Server| Piece { length: s.length, throughput: s.throughput() };
        let pieces: Vec<_> = servers.iter().map(piece).collect();
        let problem = Problem { base: &[0.0; BLOCKS], pieces: &pieces };
        let starts: Vec<_> = servers.iter().map(|s| s.span.unwrap().start).collect();
        prop_assert!(problem.bottleneck(&starts) >= 0.75 * problem.bottleneck(&problem.solve()));
    }
}

#[test]
fn two_hundred_servers_come_within_three_percent_of_the_bound() {
    for (seed, longest) in [(1, 8), (2, 24), (3, 60)] {
        let mut rng = StableRng::new(seed, 0);
        let mut piece = |_| Piece {
            length: 1 + rng.below(longest),
            throughput: 1.0 + rng.below(1_000) as f64,
        };
        let pieces: Vec<_> = (0..200).map(&mut piece).collect();
        let problem = Problem {
            base: &[0.0; 126],
            pieces: &pieces,
        };
        assert!(problem.bottleneck(&problem.solve()) >= 0.97 * problem.bound());
    }
}

#[test]
fn servers_that_join_together_do_not_pile_up_under_either_policy() {
    for policy in [Policy::Planner, Policy::Petals] {
        let joiner = |node| Server {
            policy,
            ..server(node, 10, 100.0 + node as f64)
        };
        let mut servers = [0, 1, 2].map(joiner);
        assert_eq!(obey(&mut servers).len(), 3);
        assert_eq!(spans(&servers), ["0:10", "10:20", "20:30"]);
    }
}

#[test]
fn a_spare_moves_into_a_hole_and_nobody_else_does() {
    let mut servers = [(0, "0:10"), (1, "0:10"), (2, "20:30")].map(|(n, s)| online(n, s, 100.0));
    let assignments = obey(&mut servers);
    assert_eq!(assignments.len(), 1);
    assert_eq!(assignments[0].reason, "blocks 10:20 had no server");
}

#[test]
fn survivors_grow_only_into_their_room_and_shrink_when_a_server_returns() {
    let mut servers = vec![online(0, "0:10", 100.0), online(2, "20:30", 100.0)];
    (servers[0].room, servers[1].room) = (12, 17);
    assert_eq!(obey(&mut servers), []);
    servers[1].room = 30;
    obey(&mut servers);
    assert_eq!(spans(&servers), ["0:12", "12:30"]);
    servers.insert(1, online(1, "10:20", 100.0));
    obey(&mut servers);
    assert_eq!(spans(&servers), ["0:10", "10:20", "20:30"]);
}

#[test]
fn a_pinned_server_stays_and_a_small_gain_needs_asking_for() {
    let layout = [
        (0, "0:15", 100.0),
        (1, "0:15", 15.0),
        (2, "15:30", 50.0),
        (3, "15:30", 30.0),
    ];
    let mut servers = layout.map(|(node, span, compute)| online(node, span, compute));
    assert_eq!(obey(&mut servers), []);
    (
        servers[0].rebalance_requests,
        servers[0].pinned,
        servers[1].pinned,
    ) = (1, true, true);
    assert_eq!(obey(&mut servers), []);
    servers[1].pinned = false;
    assert_eq!(obey(&mut servers).len(), 1);
    assert_eq!(spans(&servers), ["0:15", "15:30", "15:30", "15:30"]);
}

#[test]
fn a_former_span_is_kept_until_one_that_stays_serves_it() {
    let mut own = online(0, "10:20", 1.0);
    own.former = "5:15".parse().ok();
    let mut other = online(1, "0:10", 1.0);
    assert!(may_release(&own, &[other.clone()]));
    other.target = "20:30".parse().ok();
    assert!(!may_release(&own, &[other]));
}

/// The route from and to `n0`, where the node `far` is a second away from all others.
fn chain(servers: &[Server], tokens: usize, far: &str) -> Result<String, Obstacle> {
    let delay = |a: &NodeName, b: &NodeName| f64::from((a.as_str() == far) != (b.as_str() == far));
    chain_with_delays(servers, tokens, delay)
}

fn chain_with_delays(
    servers: &[Server],
    tokens: usize,
    delay: impl Fn(&NodeName, &NodeName) -> f64,
) -> Result<String, Obstacle> {
    let entry = &"n0".parse().unwrap();
    let need = Need {
        blocks: Blocks::at(0, BLOCKS),
        tokens,
        from: entry,
        to: entry,
    };
    let hops = route(servers, &need, delay)?.into_iter();
    Ok(hops
        .map(|hop| format!("{} {}", hop.label, hop.blocks))
        .collect::<Vec<_>>()
        .join(", "))
}

#[test]
fn a_route_follows_compute_latency_and_free_cache() {
    let layout = [(0, "0:30", 100.0), (1, "10:25", 900.0), (2, "20:30", 300.0)];
    let mut servers = layout.map(|(node, span, compute)| online(node, span, compute));
    assert_eq!(
        chain(&servers, 10, "").unwrap(),
        "n0 0:10, n1 10:25, n2 25:30"
    );
    assert_eq!(chain(&servers, 10, "n1").unwrap(), "n0 0:20, n2 20:30");
    servers[1].cache_used = 900;
    assert_eq!(
        chain(&servers, 10, "").unwrap(),
        "n0 0:10, n1 10:20, n2 20:30"
    );
}

#[test]
fn late_pings_do_not_split_a_span_between_two_servers_that_both_hold_it() {
    let layout = [(0, "0:10"), (1, "10:20"), (2, "10:20"), (3, "20:30")];
    let mut servers = layout.map(|(node, span)| online(node, span, 1e4));
    servers[1].speed.compute *= 1.01;
    let delay = |from: &NodeName, to: &NodeName| match (from.as_str(), to.as_str()) {
        ("n0", "n1") | ("n2", "n3") => 0.02,
        _ => 1e-4,
    };
    assert_eq!(
        chain_with_delays(&servers, 10, delay).unwrap(),
        "n0 0:10, n1 10:20, n3 20:30"
    );

    // Both are needed when neither has room for the whole span.
    (servers[1].cache_used, servers[2].cache_used) = (950, 950);
    assert_eq!(
        chain_with_delays(&servers, 10, delay).unwrap(),
        "n0 0:10, n2 10:15, n1 15:20, n3 20:30"
    );
}

#[test]
fn with_no_route_the_cause_is_named() {
    let mut servers = [online(0, "0:10", 1.0), online(1, "10:30", 1.0)];
    let n1 = vec!["n1".to_owned()];
    let hole = vec![Blocks::at(10, 20)];
    assert_eq!(chain(&servers, 60, ""), Err(Obstacle::TooLong(n1.clone())));
    servers[1].cache_used = 900;
    assert_eq!(chain(&servers, 10, ""), Err(Obstacle::Full(n1.clone())));
    servers[1].state = ServerState::Restarting;
    assert_eq!(
        chain(&servers, 10, ""),
        Err(Obstacle::Loading(hole.clone(), n1))
    );
    servers[1].state = ServerState::Frozen;
    assert_eq!(chain(&servers, 10, ""), Err(Obstacle::Missing(hole)));
}
