"""Mixing with neighbours when nothing fails: the rule, hooks, codecs and errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import zwerm
from harness import LIMIT, Cluster, peak_memory, until
from harness.waiting import stagger
from sharing.graphs import (
    KITE,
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

STAR = [(0, leaf) for leaf in range(1, 6)]
BARBELL = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (4, 5), (4, 6), (5, 6), (6, 7)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("edges", "size"), [(KITE, 1000), (STAR, 1), (BARBELL, 300_000)], ids=str
)
def test_ten_rounds_are_the_tenth_power_of_the_matrix(cluster, edges, size):
    set_graph(cluster, edges)
    weights = matrix(edges)
    rows = values(len(weights), size)
    expected = np.linalg.matrix_power(weights, 10) @ rows
    members = attach_sharers(cluster, rows)
    for member, last in zip(members, mix(members, 10), strict=True):
        own = weights[member.rank]
        around = [k for k in np.flatnonzero(own) if k != member.rank]
        assert (last.round, member.communication_round) == (10, 10)
        assert last.weights == pytest.approx({k: own[k] for k in around})
        assert member.sent == dict.fromkeys(around, 10 * 4 * size)
        assert member.total_data == 10 * 4 * size * len(around)
    assert_close(rows, expected)


def test_plain_lanes_carry_it_too(tmp_path):
    with Cluster(tmp_path, nodes=3, settings=["net.lanes=plain"]) as cluster:
        set_graph(cluster, KITE)
        rows = values(6, 500_000)
        expected = np.linalg.matrix_power(matrix(KITE), 3) @ rows
        mix(attach_sharers(cluster, rows), 3)
        assert_close(rows, expected)


@pytest.mark.quick
def test_every_type_is_mixed_and_what_is_filtered_or_whole_stays(cluster):
    def tensors(k):
        tied = torch.full((5, 3), float(k))
        return {
            "f64": np.full(70_001, k, np.float64),
            "f16": np.full((3, 50_000), k, np.float16).T,
            "bf16": torch.full((7,), k, dtype=torch.bfloat16, requires_grad=True),
            "scalar": torch.tensor(float(k)),
            "empty": np.zeros((0, 3), np.float32),
            "shared": zwerm.empty(9, np.float32),
            "tied": tied,
            "tied again": tied.detach(),
            "tied in part": tied[1:],
            "count": torch.tensor(k),
            "private.head": np.full(4, k, np.complex64),
        }

    set_graph(cluster, [(0, 1)])
    both = [tensors(1), tensors(4)]
    for own, k in zip(both, (1, 4), strict=True):
        own["shared"][:] = k
    only = lambda name: not name.startswith("private.")
    mix([cluster.share(own, k, only=only) for k, own in enumerate(both)])
    for own, k in zip(both, (1, 4), strict=True):
        for name, tensor in own.items():
            stays = name in ("count", "private.head")
            assert (tensor == (k if stays else 2.5)).all(), name


def test_a_member_with_no_neighbours_keeps_its_tensors(cluster):
    cluster.graph("set", "--kind", "ring", "--size", "1")
    rows = values(1)
    (alone,) = attach_sharers(cluster, rows)
    assert [alone.step(LIMIT).members for _ in range(3)] == [{}] * 3
    assert (alone.communication_round, alone.total_data) == (3, 0)
    assert (rows == values(1)).all()


def test_vertices_are_assigned_to_members_that_attach_at_once(cluster):
    set_graph(cluster, KITE)
    rows = values(6)
    before = rows.copy()
    ranks = [None, None, 0, None, None, 4]
    members = together(
        lambda k: cluster.share([rows[k]], k % 4, rank=ranks[k]), range(6)
    )
    mix(members, 3)
    order = np.argsort([member.rank for member in members])
    assert [members[k].rank for k in order] == list(range(6))
    assert (members[2].rank, members[5].rank) == (0, 4)
    assert_close(rows[order], np.linalg.matrix_power(matrix(KITE), 3) @ before[order])

    spare = cluster.share([values(1)[0]], 0)
    with pytest.raises(zwerm.Timeout, match="a free vertex: all 6 are taken"):
        spare.step(timeout=0.3)
    members[order[3]].close()
    rest = [member for member in members if member.rank != 3]
    with Mixing([*rest, spare], rows) as mixing:
        mixing.whole_round([*rest, spare])
    assert spare.rank == 3


def test_without_a_graph_the_members_form_a_ring(cluster):
    rows = values(5)
    expected = matrix(ring(5)) @ rows
    mix(attach_sharers(cluster, rows, min_members=5))
    assert_close(rows, expected)
    assert cluster.graph()["kind"] == "ring"


def test_a_hook_that_each_member_answers_differently_cannot_deadlock(cluster):
    def choose(rank):
        def hook(number, neighbours):
            rng = np.random.default_rng([rank, number])
            chosen[number, rank] = [k for k in neighbours if rng.random() < 0.7]
            return chosen[number, rank]

        return hook

    set_graph(cluster, KITE)
    rows, chosen = values(6), {}
    expected = rows.astype(np.float64)
    mix(
        [cluster.share([rows[k]], k % 4, rank=k, choose=choose(k)) for k in range(6)],
        30,
    )
    for number in range(1, 31):
        weights = np.zeros((6, 6))
        for a, b in KITE:
            if b in chosen[number, a] and a in chosen[number, b]:
                degree = max(len(chosen[number, a]), len(chosen[number, b]))
                weights[a, b] = weights[b, a] = 1 / (1 + degree)
        expected = (weights + np.diag(1 - weights.sum(1))) @ expected
    assert_close(rows, expected)


def test_a_wrong_answer_of_the_hook_costs_nothing(cluster):
    set_graph(cluster, [(0, 1)])
    rows = values(2)
    members = attach_sharers(cluster, rows)
    for answer, words in [([5], "vertex 5"), (None, "a list of vertices")]:
        members[0].choose = lambda *_, answer=answer: answer
        with pytest.raises(zwerm.InvalidArgument, match=words):
            members[0].step(LIMIT)
    members[0].choose = None
    assert [last.round for last in mix(members)] == [1, 1]
    assert_close(rows, values(2).mean(0))


def test_a_straggler_holds_only_its_neighbours_and_is_named(cluster):
    path = [(0, 1), (1, 2), (2, 3)]
    set_graph(cluster, path)
    rows = values(4)
    expected = np.linalg.matrix_power(matrix(path), 4) @ rows
    members = attach_sharers(cluster, rows)
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(mix, members[1:], 4)
        until(lambda: [m.communication_round for m in members] == [0, 0, 1, 2])
        (finding,) = until(lambda: cluster.findings("long_wait"))
        assert finding["nodes"] == ["n0"] and "has not stepped" in finding["text"]
        waits = {step["node"]: step["waiting_for"] for step in cluster.steps()}
        assert waits == {"n1": ["n0"], "n2": ["n1"], "n3": ["n2"]}
        shown = cluster.graph()["members"]
        assert [(m["lag"], m["waiting_for"]) for m in shown[:2]] == [
            (2, []),
            (2, ["n0"]),
        ]
        mix(members[:1], 4)
        others.result()
    assert_close(rows, expected)


def test_a_step_that_times_out_or_is_cancelled_can_be_tried_again(cluster):
    set_graph(cluster, [(0, 1), (1, 2)])
    rows = values(3)
    first = cluster.share([rows[0]], 0, rank=0)
    with pytest.raises(zwerm.Timeout, match="ranks 1 and 2 to attach"):
        first.step(timeout=0.2)
    members = [first, *(cluster.share([rows[k]], k, rank=k) for k in (1, 2))]
    with pytest.raises(zwerm.Timeout, match="n1 to step into round 1"):
        first.step(timeout="3s")
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(attempt, first)
        until(cluster.steps)
        cluster.zwerm("step", "cancel", "--run", cluster.run, "--yes")
        assert isinstance(step.result(), zwerm.Cancelled)
    assert first.communication_round == 0 and (rows == values(3)).all()
    mix(members)
    assert_close(rows, matrix([(0, 1), (1, 2)]) @ values(3))


def test_a_member_that_does_not_fit_is_told_how_and_holds_nobody(cluster):
    set_graph(cluster, ring(4))
    rows = values(2)
    members = [
        *attach_sharers(cluster, rows),
        cluster.share([np.zeros(999, np.float32)], 2, rank=2),
        cluster.share([np.zeros(1000, np.float32)], 3, rank=3, codec="topk"),
    ]
    results = together(attempt, members)
    assert [results[k].left_out for k in (0, 1)] == [{3: "vacant"}, {2: "vacant"}]
    assert all(isinstance(error, zwerm.Mismatch) for error in results[2:])
    assert "its tensor 0 is f32[999], and the run has f32[1000]" in str(results[2])
    assert "its codec is topk:0.15, and the run's is none" in str(results[3])


def test_wrong_arguments_are_refused_at_once(cluster):
    set_graph(cluster, ring(3))
    tensors = [np.zeros(3, np.float32)]
    cluster.share(tensors, 1, rank=1)
    cases = [
        ({"rank": 1}, "rank 1 is taken, by n1"),
        ({"rank": 3}, "vertices 0 to 2"),
        ({"rank": -1}, "from 0 to 1023"),
        ({"rank": "0"}, "whole number"),
        ({"codec": "zip"}, "choco:FRACTION"),
        ({"codec": "topk:10"}, "at most 1"),
        ({"only": lambda _: False}, "no floating-point values"),
        ({"choose": [0]}, "must be a function"),
    ]
    for options, words in cases:
        with pytest.raises(zwerm.InvalidArgument, match=words):
            cluster.share(tensors, 0, **options)
    closed = cluster.share(tensors, 0)
    closed.close()
    with pytest.raises(zwerm.Error, match="closed"):
        closed.step()


def top_k(changes, fraction):
    """For each row, a mask of its largest."""
    cut = np.sort(np.abs(changes))[:, -round(fraction * changes.shape[1])]
    return np.abs(changes) >= cut[:, None]


def test_top_k_follows_its_rule(cluster):
    set_graph(cluster, KITE)
    rows = values(6, 40_000, np.float64)
    x, sent, weights = rows.copy(), np.zeros_like(rows), matrix(KITE)
    for _ in range(4):
        mask = top_k((x - sent).astype(np.float32), 0.05)
        sent = np.where(mask, x, sent)
        x = np.stack([weights[k] @ np.where(mask, x, x[k]) for k in range(6)])
    members = attach_sharers(cluster, rows, codec="topk:0.05")
    mix(members, 4)
    assert_close(rows, x, 1e-12)
    assert members[4].total_data == pytest.approx(4 * 2000 * (8 + 1), abs=100)


@pytest.mark.quick
def test_choco_follows_its_rule(cluster):
    set_graph(cluster, KITE)
    rows = values(6, 40_000, np.float64)
    x, public = rows.copy(), np.zeros_like(rows)
    for _ in range(12):
        public = np.where(top_k((x - public).astype(np.float32), 0.1), x, public)
        x = x + 0.3 * (matrix(KITE) @ public - public)
    members = attach_sharers(cluster, rows, codec="choco:0.1:0.3")
    mix(members, 12)
    assert_close(rows, x, 1e-12)
    assert members[4].total_data == pytest.approx(12 * 4000 * (8 + 1), abs=200)


@pytest.mark.parametrize(
    ("codec", "share"), [("random:0.25", 0.25), ("choco", 0.19), ("bf16", 0.51)]
)
def test_sending_less_keeps_the_mean_and_comes_to_it(cluster, codec, share):
    cluster.graph("set", "--kind", "regular", "--degree", "3", "--size", "6")
    rows = values(6)
    mean = rows.mean(0, dtype=np.float64)
    members = attach_sharers(cluster, rows, codec=codec)
    mix(members, 150)
    assert_close(rows.mean(0, dtype=np.float64), mean, 1e-4)
    assert_close(rows, mean, 0.02)
    length_prefix = 4
    assert members[0].total_data <= 150 * 3 * (share * 4000 + length_prefix)


def test_a_changing_graph_is_new_each_round_and_the_same_for_all(cluster):
    cluster.graph("set", "--kind", "changing", "--degree", "2", "--size", "8")
    rows = values(8)
    members, graphs, expected = attach_sharers(cluster, rows), set(), values(8)
    for _ in range(6):
        pairs = zip(range(8), mix(members), strict=True)
        edges = [(a, b) for a, last in pairs for b in last.members if a < b]
        until(lambda now=edges: sorted(map(tuple, cluster.graph()["edges"])) == now)
        graphs.add(tuple(edges))
        expected = matrix(edges) @ expected
    assert len(graphs) == 6 and {len(edges) for edges in graphs} == {8}
    assert_close(rows, expected)


@pytest.mark.quick
@pytest.mark.parametrize("codec", ["none", "choco:0.3"])
def test_rewiring_takes_effect_at_one_round_for_all(cluster, codec):
    graphs = {1: ring(6)}
    set_graph(cluster, ring(6))
    rows = values(6)
    members = attach_sharers(cluster, rows, codec=codec)
    with Mixing(members, rows, pause=0) as mixing:
        for edges in (KITE, STAR, ring(6), KITE):
            mixing.whole_round(members)
            graphs[set_graph(cluster, edges)["from_round"]] = edges
    assert len(graphs) == 5
    for member, history in mixing.history.items():
        assert [m.round for m, _, _ in history] == list(range(1, len(history) + 1))
        for mixed, _, _ in history:
            edges = graphs[max(start for start in graphs if start <= mixed.round)]
            around = {a + b - member.rank for a, b in edges if member.rank in (a, b)}
            assert mixed.members.keys() == around
    assert_close(list(mixing.totals(members).values()), values(6)[:, :8].sum(0), 1e-3)


def test_a_generated_graph_closes_round_a_leaver_and_opens_for_a_joiner(cluster):
    cluster.graph("set", "--kind", "ring", "--size", "5")
    rows = values(7)
    members = attach_sharers(cluster, rows[:5])
    mix(members, 2)
    members.pop(2).close()
    until(lambda: cluster.graph()["edges"] == [[0, 1], [0, 4], [1, 3], [3, 4]])
    assert all(len(last.members) == 2 for last in mix(members, 2))
    members.append(cluster.share([rows[6]], 1, rank=6))
    mean = rows[[0, 1, 3, 4, 6]].mean(0)
    last = mix(members, 60)
    assert (last[4].round, sorted(last[4].members)) == (64, [0, 4])
    assert_close(rows[[0, 1, 3, 4, 6]], mean)


def test_the_spread_is_estimated_and_falls(cluster):
    set_graph(cluster, ring(6))
    rows = values(6, 50_000)
    members = attach_sharers(cluster, rows)
    for number in (1, 2):
        true = rows.std(0, dtype=np.float64)
        mix(members)
        until(lambda n=number: len(cluster.graph()["spread_history"]) == n)
        assert cluster.graph()["spread"] == pytest.approx(
            np.sqrt(np.mean(true**2)), rel=0.25
        )


def test_memory_does_not_grow_with_the_degree(own_cluster):
    set_graph(own_cluster, [(0, leaf) for leaf in range(1, 8)])
    rows = np.ones((8, 10_000_000), np.float32)
    members = attach_sharers(own_cluster, rows, nodes=[0, 1, 2, 2, 2, 3, 3, 3])
    for _ in range(3):
        together(lambda m: stagger(m.rank, gap=0.02) or m.step(LIMIT), members)
    hub, leaf = (peak_memory(own_cluster.pid(node)) for node in (0, 1))
    assert 2 * rows[0].nbytes < leaf and hub < leaf + rows[0].nbytes / 4
