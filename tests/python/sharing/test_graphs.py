"""The graph commands: kinds, files, dry runs, and what outlasts the agents."""

import subprocess

import pytest

from harness import LIMIT, until
from sharing.graphs import KITE, attach_sharers, gap, mix, ring, set_graph, values

KINDS = ["ring", "star", "full", "regular", "small-world", "torus", "exponential"]


def pairs(edges):
    return sorted([min(edge), max(edge)] for edge in edges)


def printed(cluster, *arguments):
    command = cluster.command("graph", *arguments, "--run", cluster.run)
    return subprocess.check_output(command, text=True, timeout=LIMIT)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_the_gap_that_numpy_gives(cluster, kind):
    cluster.graph("set", "--kind", kind, "--size", "20", "--seed", "5")
    shown = cluster.graph(via=2)
    assert shown["connected"] and shown["vertices"] == list(range(20))
    assert shown["spectral_gap"] == pytest.approx(gap(shown["edges"]), abs=1e-9)
    other = cluster.graph("set", "--kind", kind, "--size", "20", "--dry-run")
    assert (other["edges"] != shown["edges"]) == (kind in ("regular", "small-world"))


@pytest.mark.quick
def test_a_dry_run_gives_the_facts_and_changes_nothing(cluster):
    set_graph(cluster, ring(6))
    facts = set_graph(cluster, KITE, "--dry-run")
    assert facts["spectral_gap"] == pytest.approx(gap(KITE))
    assert (facts["diameter"], facts["cut_vertices"]) == (3, [2, 3])
    text = printed(
        cluster, "set", "--file", cluster.folder / "graph.edges", "--dry-run"
    )
    assert "diameter 3, cut vertices 2 and 3" in text
    assert cluster.graph()["edges"] == pairs(ring(6))


def test_what_is_printed_can_be_read_again(cluster, tmp_path):
    cluster.run = 'a "quoted" \\ run'
    set_graph(cluster, KITE)
    (tmp_path / "out.txt").write_text(printed(cluster, "show", "--format", "edges"))
    dot = printed(cluster, "show", "--format", "dot")
    assert (
        dot.startswith('graph "a \\"quoted\\" \\\\ run" {\n') and dot.count(" -- ") == 7
    )
    (tmp_path / "typed.adj").write_bytes(
        "# the kite\r\n6\r\n1, 2, 5\r\n0 2\r\n\r\n0\t1\t3\t5\r\n2 4\r\n3\r\n0 2".encode(
            "utf-16"
        )
    )
    for name in ("out.txt", "typed.adj"):
        assert cluster.graph("set", "--file", tmp_path / name)["edges"] == pairs(KITE)


def test_files_of_spreadsheets_and_networkx_are_read(cluster, tmp_path):
    edges = pairs(KITE)
    files = {
        "weights.csv": "Source,Target,Weight\n"
        + "".join(f"{a},{b},0.5\n" for a, b in edges),
        "kite.adjlist": "#-c\n# GMT\n# \n0 1 2 5\n1 2\n2 3 5\n5\n3 4\n4\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert cluster.graph("set", "--file", tmp_path / name)["edges"] == edges
    (tmp_path / "error.csv").write_text("0,1\n#DIV/0!,2\n1,2\n")
    refusal = cluster.graph("set", "--file", tmp_path / "error.csv", status=2)
    assert 'line 2: "#DIV/0!"' in refusal["error"]["message"]


def test_a_wrong_file_is_explained_and_the_running_graph_stays(cluster, tmp_path):
    set_graph(cluster, ring(4))
    members = attach_sharers(cluster, values(4))
    mix(members)
    files = {
        "4\n0 1\n\n1 4\n": "wrong.edges: line 4: vertex 4 is out of range",
        "4\n0 1\n2 3\n": "2 parts: {0 and 1} and {2 and 3}",
    }
    for text, words in files.items():
        (tmp_path / "wrong.edges").write_text(text)
        refusal = cluster.graph("set", "--file", tmp_path / "wrong.edges", status=2)
        assert words in refusal["error"]["message"]
    (tmp_path / "small.edges").write_text("0 1\n1 2\n")
    refusal = cluster.graph("set", "--file", tmp_path / "small.edges", status=2)
    assert "leave n3" in refusal["error"]["message"]
    assert (
        "whole cluster"
        in cluster.graph("set", "--kind", "star", via=0, status=4)["error"]["message"]
    )
    assert cluster.graph()["edges"] == pairs(ring(4))
    assert all(len(last.members) == 2 for last in mix(members))


def test_a_graph_in_pieces_is_a_finding(cluster):
    set_graph(cluster, KITE)
    members = attach_sharers(cluster, values(6))
    mix(members)
    members[3].close()
    (finding,) = until(lambda: cluster.findings("graph_split"))
    assert "vertex 3 has no member, which leaves 2 parts" in finding["text"]
    assert cluster.graph()["without_vacant"]["connected"] is False


def test_a_graph_survives_the_loss_of_any_agent_and_a_restart_of_all(own_cluster):
    cluster = own_cluster
    cluster.kill(3)
    set_graph(cluster, KITE)
    for node in range(3):
        cluster.kill(node)
    cluster.revive()
    for node in range(4):
        until(
            lambda k=node: cluster.graph(via=k, status=None).get("edges") == pairs(KITE)
        )
    assert sorted(mix(attach_sharers(cluster, values(6)))[2].members) == [0, 1, 3, 5]

    cluster.leave()
    cluster.kill(3)
    cluster.graph("clear", "--yes")
    cluster.revive()
    until(lambda: cluster.zwerm("graph", "list", via=3)["graphs"] == [])
    assert "has no graph" in cluster.graph(status=1)["error"]["message"]
