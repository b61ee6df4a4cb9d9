"""More members than a group takes, and more agents than all watch at first."""

import itertools

import numpy as np

from averaging.steps import average, start
from harness import Cluster


def test_a_full_grid_reaches_the_weighted_mean_in_as_many_rounds_as_it_has_sides(
    cluster,
):
    arrays = list(np.random.default_rng(0).normal(size=(8, 20_000)))
    weights = list(range(1, 9))
    mean = np.average(arrays, axis=0, weights=weights)
    averagers = cluster.attach(
        [[a] for a in arrays], [0, 1, 2, 3] * 2, target_group_size=2
    )
    for _ in range(3):
        assert abs(arrays[0] - mean).max() > 0.1
        weights = [result.weight for result in average(averagers, weight=weights)]
    assert weights == [36] * 8
    assert abs(arrays - mean).max() < 1e-12


def test_groupmates_part_when_the_members_fill_no_grid(cluster):
    arrays = [np.full(3, float(k)) for k in range(6)]
    averagers = cluster.attach(
        [[a] for a in arrays], [0, 1, 2] * 2, target_group_size=2
    )
    rounds = [{tuple(r.members) for r in average(averagers)} for _ in range(4)]
    assert all(len(groups) == 3 for groups in rounds)
    assert all(not (a & b) for a, b in itertools.pairwise(rounds)), rounds
    assert np.mean(arrays) == 2.5


def test_clients_are_spread_over_the_groups(cluster):
    arrays = [np.full(3, 2.0**k) for k in range(4)]
    averagers = cluster.attach([[a] for a in arrays[2:]], [2, 3], target_group_size=2)
    averagers += cluster.attach(
        [[a] for a in arrays[:2]], target_group_size=2, client=True
    )
    for _ in range(2):
        average(averagers)
    assert (np.array(arrays) == 3.75).all()


def test_members_that_never_step_do_not_stop_a_full_group_for_long(cluster):
    averagers = cluster.attach([[np.ones(2)]] * 4, target_group_size=2)
    for _ in range(20):
        controls = start(averagers[:2], timeout=None)
        assert [control.result().members for control in controls] == [["n0", "n1"]] * 2


def test_32_agents_finish_a_round(tmp_path):
    with Cluster(tmp_path, nodes=32) as cluster:
        arrays = [np.full(250_000, k, np.float32) for k in range(32)]
        results = average(
            cluster.attach([[array] for array in arrays], min_group_size=32)
        )
        assert {len(result.members) for result in results} == {32}
        assert all((array == 15.5).all() for array in arrays)
