"""Links that are cut, that stall, or that come and go, between real hosts."""

import random
import signal

import numpy as np
import pytest

from averaging.campaign import FAULTS, Campaign
from averaging.steps import assert_whole, average, members, outcomes, start
from harness import until

ALL = ["n0", "n1", "n2", "n3"]


def test_each_single_fault_at_a_random_moment(make_hosts):
    campaign = Campaign(make_hosts(), 2_000_000, random.Random(1))
    for fault in FAULTS:
        campaign.inject(fault)
    campaign.finish()


def test_a_split_of_two_and_two_goes_on_as_two_and_shows_when_it_heals(make_hosts):
    hosts = make_hosts()
    arrays, averagers = members(hosts, 100_000)
    hosts.cut([0, 1], [2, 3])
    hosts.cut([2, 3], [0, 1])
    results = average(averagers)
    assert [result.members for result in results[::2]] == [ALL[:2], ALL[2:]]
    assert_whole(arrays[:2], results[:2])
    assert_whole(arrays[2:], results[2:])
    hosts.heal()
    hosts.revive()
    healed = average(averagers)
    assert_whole(arrays, healed)
    assert healed[0].parents == {n: r.id for n, r in zip(ALL, results, strict=True)}


# One of the two pairs has the run's matchmaker in it.
@pytest.mark.parametrize("pair", [(0, 1), (2, 3)])
def test_two_members_cut_from_each_other_average_through_a_third(make_hosts, pair):
    hosts = make_hosts()
    arrays, averagers = members(hosts, 100_000, min_group_size=4)
    hosts.cut(pair[:1], pair[1:])
    hosts.cut(pair[1:], pair[:1])
    for _ in range(3):
        results = average(averagers)
        assert results[0].members == ALL
        assert_whole(arrays, results)
    third = (pair[1] + 1) % 4
    [finding] = until(lambda: hosts.findings("link_cut", via=third))
    assert sorted(finding["nodes"]) == [ALL[node] for node in pair]
    until(lambda: "can still reach it" in str(hosts.findings("node_down", via=pair[0])))


def test_two_members_cut_from_each_other_are_not_drawn_as_a_pair(make_hosts):
    hosts = make_hosts()
    _, averagers = members(hosts, 10, target_group_size=2)
    hosts.cut([0], [1])
    until(
        lambda: [bool(m["cuts"]) for m in hosts.members(via=2).values()] == [1, 1, 0, 0]
    )
    pairs = {tuple(result.members) for _ in range(6) for result in average(averagers)}
    assert len(pairs) > 2
    assert ("n0", "n1") not in pairs


def test_lanes_that_stall_between_two_nodes_are_gone_round(make_hosts):
    hosts = make_hosts()
    for_heartbeats = hosts.connections(0)
    arrays, averagers = members(hosts, 100_000)
    average(averagers)
    hosts.cut_all_but(for_heartbeats, 0, [1])
    for node, array in enumerate(arrays):
        array[:] = 2.0**node
    results = average(averagers)
    assert results[0].members == ALL
    assert_whole(arrays, results)
    assert not hosts.events("node_down")
    shares = {name: member["share"] for name, member in hosts.members().items()}
    assert (shares["n0"], shares["n1"]) == (0, 0)
    [finding] = hosts.findings("link_cut")
    assert "though heartbeats do" in finding["text"]


def test_a_node_whose_lanes_all_stall_is_left_out_and_told_why(make_hosts):
    hosts = make_hosts()
    for_heartbeats = hosts.connections(3)
    arrays, averagers = members(hosts, 100_000)
    hosts.cut_all_but(for_heartbeats, 3, [0, 1, 2])
    controls = start(averagers)
    results = outcomes(controls[:3])
    assert results[0].members == ALL[:3]
    assert_whole(arrays[:3], results)
    assert not hosts.events("node_down")
    until(lambda: any("its lanes fail" in s["wait"]["text"] for s in hosts.steps()))
    assert controls[3].cancel()
    assert (arrays[3] == 8).all()


def test_a_node_that_keeps_coming_and_going_is_left_out_until_it_stays(own_cluster):
    _, averagers = members(own_cluster, 10)
    for loss in range(1, 4):
        own_cluster.signal(3, signal.SIGSTOP)
        until(lambda n=3 * loss: len(own_cluster.events("member_lost")) >= n)
        own_cluster.signal(3, signal.SIGCONT)
        until(
            lambda: (
                all(not m["cuts"] for m in own_cluster.members().values())
                or len(own_cluster.events("node_avoided")) == 3
            )
        )
    waiting = averagers[3].step(wait=False)
    assert average(averagers[:3])[0].members == ALL[:3]
    assert [f["nodes"] for f in own_cluster.findings("node_flapping")] == [["n3"]]
    until(lambda: average(averagers[:3])[0].members == ALL)
    assert waiting.result().members == ALL


def test_a_link_that_is_very_slow_is_not_taken_for_dead(make_hosts):
    """One chunk takes longer than a stall, and three members only wait for it."""
    hosts = make_hosts()
    hosts.shape(3, "300kbit", burst="4kb", queue="500ms")
    arrays = [np.full(25_000, 2.0**k, np.float32) for k in range(4)]
    averagers = hosts.attach([[array] for array in arrays[:1]], bandwidth="1Gbit")
    averagers += hosts.attach(
        [[a] for a in arrays[1:]], nodes=[1, 2, 3], bandwidth="1Mbit"
    )
    results = average(averagers, allow_retries=False)
    assert results[0].members == ALL
    assert results[0].seconds > 5
    assert_whole(arrays, results)


def test_a_stopping_agent_finishes_the_round_that_it_is_in(make_hosts):
    hosts = make_hosts()
    hosts.shape(3, "20mbit")
    arrays, averagers = members(hosts, 800_000)
    controls = start(averagers)
    until(lambda: controls[3].began_allreduce)
    hosts.signal(3, signal.SIGTERM)
    results = [control.result() for control in reversed(controls)]
    assert results[0].members == ALL
    assert_whole(arrays, results)
    hosts.await_exit(3)
    assert average(averagers[:3])[0].members == ALL[:3]


def test_agents_restart_one_at_a_time_under_a_run(make_hosts):
    campaign = Campaign(make_hosts(), 100_000, random.Random(1))
    for node in range(4):
        campaign.inject("agent stopped", node)
    campaign.finish()
