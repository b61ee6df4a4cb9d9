//! A few hundred seeds of each simulator, and proof that they can fail. `make sim` runs 10,000.

use zwerm_core::averaging::Quorum;
use zwerm_core::averaging::commit::{self, CommitState, Decision, Peer};
use zwerm_tests::sim::averaging::{self, Coverage, FAULT_PATTERNS, MixingRun};
use zwerm_tests::sim::sharing::{self, InjectedBug};
use zwerm_tests::sim::training;

const SEEDS: u64 = 500;

#[test]
fn the_invariants_hold_through_every_kind_of_fault() {
    let mut total = Coverage::default();
    for seed in 0..SEEDS {
        total += averaging::run(seed, commit::rule, false)
            .unwrap_or_else(|broken| panic!("seed {seed} {broken}"));
    }
    let Coverage {
        commits_after_loss,
        late_aborts,
        cancels,
        timeouts,
        failures,
        commits_across_cuts,
        assisted_commits,
        bans,
        ..
    } = total;
    let met = [
        commits_after_loss,
        late_aborts,
        cancels,
        timeouts,
        failures,
        commits_across_cuts,
        assisted_commits,
        bans,
    ];
    assert!(
        met.iter().all(|&times| times >= 20),
        "the seeds have grown too tame: {total:?}"
    );
    assert!(total.worked_through.iter().eq(&FAULT_PATTERNS), "{total:?}");
}

#[test]
fn a_member_that_leaves_a_stall_does_not_cost_the_others_another() {
    for seed in [2_215, 9_151] {
        averaging::run(seed, commit::rule, false)
            .unwrap_or_else(|broken| panic!("seed {seed} {broken}"));
    }
}

fn distance(nodes: usize, members_per_node: usize, group_size: usize, rounds: u64) -> f64 {
    averaging::mix(
        7,
        MixingRun {
            nodes,
            members_per_node,
            group_size,
            rounds,
        },
    )
    .unwrap()
}

/// Two roundings of an f32 below 128.
const ROUNDING: f64 = 1e-5;

#[test]
fn a_thousand_members_in_groups_of_32_reach_the_weighted_mean_in_two_rounds() {
    assert!(distance(128, 8, 32, 2) < ROUNDING);
}

#[test]
fn a_full_grid_takes_one_round_for_each_dimension_and_no_fewer() {
    for (members, size, dimensions) in [(27, 3, 3), (16, 2, 4), (16, 4, 2)] {
        assert!(distance(members, 1, size, dimensions) < 2.0 * ROUNDING);
        assert!(distance(members, 1, size, dimensions - 1) > 1.0);
    }
}

#[test]
fn members_that_fill_no_grid_converge() {
    for (members, size) in [(6, 2), (24, 4), (15, 3)] {
        assert!(
            distance(members, 1, size, 12) < 0.5,
            "{members} in groups of {size}"
        );
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| averaging::run(seed, commit::rule, false);
    assert!((0..20).all(|seed| run(seed) == run(seed) && run(seed) != run(seed + 1)));
}

#[track_caller]
fn check_caught(wrong: commit::Rule, words: &str) {
    let caught = (0..SEEDS).find_map(|seed| averaging::run(seed, wrong, false).err());
    assert!(
        caught.as_ref().is_some_and(|broken| broken.contains(words)),
        "{caught:?}"
    );
}

#[test]
fn committing_on_ones_own_result_is_caught() {
    check_caught(|_, _| Decision::Commit, "before all held the result");
}

#[test]
fn retrying_without_asking_the_survivors_is_caught() {
    let hasty = |own, peers: &[Peer]| match commit::rule(own, peers) {
        Decision::Fence => Decision::Retry,
        other => other,
    };
    check_caught(hasty, "disagree");
}

#[test]
fn waiting_for_the_dead_is_caught() {
    let patient = |_, peers: &[Peer]| match peers
        .iter()
        .all(|peer| peer.commit_state >= CommitState::Holding)
    {
        true => Decision::Commit,
        false => Decision::Stay,
    };
    check_caught(patient, "still waits");
}

#[test]
fn a_run_keeps_one_history_through_splits_joins_restarts_and_stray_checkpoints() {
    let mut total = training::Coverage::default();
    // In these, a voter whose agent was stopped comes back with a round that the other lacks.
    let rare = [16_433, 21_290, 22_237];
    for seed in (0..2 * SEEDS).chain(rare) {
        total += training::run(seed, Quorum::Majority, false)
            .unwrap_or_else(|broken| panic!("seed {seed} {broken}"));
    }
    let met = [
        total.rounds_in_splits,
        total.rounds_alone,
        total.doubts,
        total.loads_from_peers,
        total.loads_from_agents,
        total.rollbacks,
        total.strays_refused,
    ];
    assert!(
        met.iter().all(|&times| times >= 100),
        "the seeds have grown too tame: {total:?}"
    );
}

#[test]
fn of_two_newcomers_that_split_the_proxies_one_continues() {
    for seed in 0..200 {
        training::run_rivals(seed).unwrap_or_else(|broken| panic!("seed {seed} {broken}"));
    }
}

#[test]
fn a_fork_is_caught() {
    let caught = (0..SEEDS).find_map(|seed| training::run(seed, Quorum::Any, false).err());
    assert!(
        caught
            .as_ref()
            .is_some_and(|broken| broken.contains("two results")),
        "{caught:?}"
    );
}

#[test]
fn sharing_keeps_the_mean_through_new_graphs_and_every_kind_of_fault() {
    let mut total = sharing::Coverage::default();
    for seed in 0..SEEDS {
        total += sharing::run(seed, None, false)
            .unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
    let met = [
        total.exact,
        total.kept,
        total.graph_changes,
        total.compensations,
        total.broken_pulls,
    ];
    assert!(
        met.iter().all(|&times| times >= 100),
        "the seeds have grown too tame: {total:?}"
    );
}

#[test]
fn members_that_try_a_round_again_do_not_wait_for_one_another_in_a_circle() {
    sharing::run(3635, None, false).unwrap();
}

#[test]
fn a_shell_that_loses_the_mean_is_caught() {
    for bug in [InjectedBug::SkipsPayments, InjectedBug::KeepsBrokenFlows] {
        let caught = (0..100).find_map(|seed| sharing::run(seed, Some(bug), false).err());
        assert!(
            caught.is_some_and(|broken| broken.contains("the mean")),
            "{bug:?}"
        );
    }
}
