"""Mixing with neighbours that die, freeze, are cut off, give up, or hold NaN."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zwerm
from harness import LIMIT, until
from sharing.graphs import (
    Mixing,
    assert_close,
    attach_sharers,
    attempt,
    matrix,
    mix,
    ring,
    set_graph,
    values,
)
from training.toy import together

STEPPER = """
    member = zwerm.Sharing([np.full({size}, 50, np.float32)], RUN, rank={rank})
    print("attached")
    while True:
        member.step()
"""


def constant(members, size):
    """Rows of one value each, in which a flow that was only partly added shows."""
    return np.repeat(values(members, 1), size, axis=1)


def first_without(mixing, members, rank):
    """The first round from which none of them used that vertex."""
    rounds = (
        m.round for k in members for m, _, _ in mixing.history[k] if rank in m.members
    )
    return 1 + max(rounds)


@pytest.mark.parametrize("graph", ["file", "kind"])
@pytest.mark.parametrize("victim", ["trainer", "agent"])
def test_a_ring_of_six_outlives_one_and_keeps_its_mean(own_cluster, graph, victim):
    cluster = own_cluster
    if graph == "file":
        set_graph(cluster, ring(6))
    else:
        cluster.graph("set", "--kind", "ring", "--size", "6")
    rows = constant(5, 2_000_000)
    members = attach_sharers(cluster, rows, nodes=[0, 1, 2, 0, 1])
    script = cluster.script(3, STEPPER.format(size=2_000_000, rank=5))
    with Mixing(members, rows) as mixing:
        mixing.whole_round(members)
        script.kill() if victim == "trainer" else cluster.kill(3)
        mixing.round_where(members, lambda _, mixed: 5 not in mixed.members)
        until(lambda: np.ptp(rows[:, 0]) < 1e-3)
    totals = mixing.totals(members)
    settled = totals[first_without(mixing, members, 5) - 1]
    assert_close(
        [t for n, t in totals.items() if n >= first_without(mixing, members, 5)],
        settled,
        1e-3,
    )
    assert_close(rows, settled[0] / 5, 1e-3)
    assert (rows == rows[:, :1]).all()
    shown = cluster.graph()
    assert (len(shown["edges"]), shown["vacant"]) == (
        (6, [5]) if graph == "file" else (5, [])
    )


@pytest.mark.parametrize("codec", ["none", "choco:0.3"])
@pytest.mark.parametrize("fault", ["freeze", "restart"])
def test_an_agent_comes_back_and_the_mean_is_what_it_was(own_cluster, fault, codec):
    cluster = own_cluster
    set_graph(cluster, ring(5))
    rows = values(5, 300_000, np.float64)
    mean, members = (
        rows.mean(0),
        attach_sharers(cluster, rows, [0, 1, 3, 2, 0], codec=codec),
    )
    with Mixing(members, rows) as mixing:
        for _ in range(1 if fault == "freeze" else 3):
            mixing.whole_round(members)
            if fault == "freeze":
                cluster.signal(3, signal.SIGSTOP)
            else:
                cluster.kill(3)
            neighbours = [members[1], members[3]]
            mixing.round_where(neighbours, lambda _, m: m.left_out == {2: "lost"})
            cluster.signal(3, signal.SIGCONT) if fault == "freeze" else cluster.revive()
        mixing.whole_round(members)
    assert_close(rows.mean(0), mean, 1e-12)
    assert not cluster.findings("edge_one_sided")


def test_a_frozen_trainers_weight_returns_and_it_rejoins(cluster):
    set_graph(cluster, ring(4))
    rows = values(3)
    members = attach_sharers(cluster, rows)
    script = cluster.script(3, STEPPER.format(size=1000, rank=3))
    with Mixing(members, rows) as mixing:
        mixing.whole_round(members)
        script.send_signal(signal.SIGSTOP)
        mixing.round_where(members[::2], lambda _, m: m.left_out == {3: "frozen"})
        assert mixing.history[members[0]][-1][0].weights == {1: 1 / 3}
        assert cluster.findings("trainer_frozen")[0]["nodes"] == ["n3"]
        script.send_signal(signal.SIGCONT)
        mixing.whole_round(members)


def test_cuts_cost_edges_and_never_the_mean(make_hosts):
    hosts = make_hosts()
    hosts.graph("set", "--kind", "ring", "--size", "4")
    rows = values(4, 200_000, np.float64)
    mean, members = rows.mean(0), attach_sharers(hosts, rows)
    with Mixing(members, rows, pause=0.01) as mixing:
        mixing.whole_round(members)
        hosts.cut([0], [1])
        mixing.round_where(
            members[:2], lambda m, last: last.left_out.keys() == {1 - m.rank}
        )
        assert hosts.graph(via=2)["edges"] == [[0, 1], [0, 3], [1, 2], [2, 3]]
        finding = until(lambda: hosts.findings("link_cut", via=2))[0]
        assert sorted(finding["nodes"]) == ["n0", "n1"]
        hosts.cut([0, 3], [1, 2])
        mixing.round_where(members, lambda m, last: last.weights == {3 - m.rank: 0.5})
        hosts.heal()
        mixing.round_where(members, lambda _, last: len(last.members) == 2)
    assert_close(rows.mean(0), mean, 1e-12)


def test_a_neighbour_that_dies_in_mid_stream_leaves_no_trace(make_hosts):
    hosts = make_hosts(nodes=3)
    set_graph(hosts, [(0, 1), (0, 2)])
    hosts.shape(2, "8mbit", burst="32kb")
    rows = values(3, 2_000_000)
    members = attach_sharers(hosts, rows)
    with ThreadPoolExecutor(3) as pool:
        steps = [pool.submit(attempt, member, 20) for member in members]

        def received():
            hub = hosts.graph(via=0)["members"][0]["neighbours"]
            return [edge["received"] for edge in hub]

        steps[1].result()
        until(lambda: received()[1] > 500_000)
        hosts.kill(2)
        assert steps[0].result().left_out.keys() == {2}
        assert received()[0] == 2 * rows[0].nbytes
        members[2].close()
    assert_close(rows, matrix([(0, 1), (0, 2)], without=[2]) @ values(3, 2_000_000))


@pytest.mark.parametrize("restart", [False, True])
def test_an_edge_that_one_end_used_is_reported_and_then_evened_out(
    own_cluster, restart
):
    cluster, path = own_cluster, [(0, 1), (1, 2)]
    set_graph(cluster, path)
    rows = values(3, 100_000)
    members = attach_sharers(cluster, rows)
    # The middle one gives up waiting for the last, after the first has used it.
    used, gave_up = together(lambda m: attempt(m, 3), members[:2])
    assert used.members == {1: "n1"} and "n2 to step" in str(gave_up)
    assert (rows[1] == values(3, 100_000)[1]).all()
    (finding,) = until(lambda: cluster.findings("edge_one_sided"))
    assert "in round 1, only n0 used its edge with n1" in finding["text"]
    if restart:
        cluster.kill(0)
        cluster.kill(1)
        cluster.revive()
        until(lambda: len(cluster.members()) == 3)
    rows[1] += 1
    total = values(3, 100_000).sum(0, dtype=np.float64) + 1
    with Mixing(members, rows) as mixing:
        mixing.whole_round(members)
    paid = [m.compensated for m, _, _ in mixing.history[members[1]] if m.compensated]
    assert paid == [["n0"]] and len(cluster.events("edge_compensated")) == 1
    assert_close(rows.sum(0, dtype=np.float64), total)
    assert not cluster.findings("edge_one_sided")


@pytest.mark.quick
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_nan_does_not_spread_and_its_sender_is_named(cluster, poison):
    set_graph(cluster, ring(4))
    rows = values(4, 100_000)
    rows[2, 77_777] = poison
    members = attach_sharers(cluster, rows)
    results = together(attempt, members)
    assert isinstance(results[2], zwerm.NotFinite) and results[2].member == "n2"
    assert "tensor 0, at element 77777" in str(results[2])
    assert results[1].left_out == results[3].left_out == {2: "not_finite"}
    expected = matrix(ring(4), without=[2]) @ values(4, 100_000)
    assert_close(rows[[0, 1, 3]], expected[[0, 1, 3]])
    assert cluster.findings("not_finite")[0]["nodes"] == ["n2"]

    if np.isnan(poison):
        # It is not waited for once it has stopped stepping.
        assert mix([members[k] for k in (0, 1, 3)], 2)[1].left_out == {2: "not_finite"}
    rows[2, 77_777] = 0
    with Mixing(members, rows) as mixing:
        mixing.whole_round(members)
    assert np.isfinite(rows).all() and not cluster.findings("not_finite")


def test_ctrl_c_leaves_the_tensors_and_the_round_as_they_were(cluster):
    set_graph(cluster, [(0, 1)])
    script = cluster.script(
        1,
        """
        tensor = np.full(5, 3, np.float32)
        member = zwerm.Sharing([tensor], RUN, rank=1)
        try:
            member.step()
        except KeyboardInterrupt:
            print(tensor[0], member.communication_round)
        member.step()
        print(tensor[0], member.communication_round)
        """,
    )
    member = cluster.share([np.ones(5, np.float32)], 0, rank=0)
    until(lambda: [step["waiting_for"] for step in cluster.steps()] == [["n0"]])
    script.send_signal(signal.SIGINT)
    assert script.stdout.readline() == "3.0 0\n"
    member.step(LIMIT)
    assert script.stdout.readline() == "2.0 1\n"
