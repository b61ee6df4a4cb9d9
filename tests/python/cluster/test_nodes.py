"""Draining a node, taking it back, and forgetting one."""

import shutil
import subprocess

import numpy as np
import pytest

import zwerm
from averaging.steps import assert_whole, average, members
from harness import LIMIT, golden, until
from serving.models import Tiny
from stores.clients import Store
from training.toy import Background, ToyTrainer, assert_alike, toy_trainers


def costs(cluster, node):
    dry = cluster.zwerm("node", "drain", node, "--dry-run")
    return dry["safe"], [f"{cost['impact']}: {cost['text']}" for cost in dry["costs"]]


@pytest.mark.quick
def test_a_dry_run_says_what_would_break(own_cluster):
    assert costs(own_cluster, "n0") == (True, [])
    own_cluster.attach([[np.ones(8, np.float32)]] * 3, min_group_size=3)
    own_cluster.run = "star"
    edges = own_cluster.folder / "star.edges"
    edges.write_text("0 1\n0 2\n0 3\n")
    own_cluster.graph("set", "--file", edges)
    for node in range(4):
        own_cluster.share([np.ones(8, np.float32)], node, rank=node)
    with Store(own_cluster, home="n3"):
        safe, (short, split) = costs(own_cluster, "n0")
        assert not safe
        assert split.startswith("breaks: the graph of run star falls into")
        assert short.startswith("breaks: run test can form no group: it needs 3")
        assert costs(own_cluster, "n3") == (
            False,
            [
                (
                    "breaks: store s has its home there, "
                    "and is unavailable once the agent is stopped"
                ),
                (
                    "harmless: run star goes on with 3 members, "
                    "whose graph stays connected"
                ),
            ],
        )
        refusal = own_cluster.zwerm("node", "drain", "n0", status=2)["error"]
        assert "can form no group" in refusal["message"]
        golden.check_documents("node-documents.jsonl", own_cluster.zwerm)
    assert not own_cluster.findings("node_drained")


def test_training_goes_on_without_a_drained_node_and_takes_it_back(own_cluster):
    team = toy_trainers(own_cluster, mode="diloco", sync_every=3, min_members=2)
    with Background(team) as training:
        training.round_of(team)
        assert own_cluster.zwerm("node", "drain", "n2")["drained"]
        assert sorted(own_cluster.members()) == ["n0", "n1", "n3"]
        training.round_of([team[0], team[1], team[3]])
        (note,) = own_cluster.zwerm("status")["findings"]
        assert (note["kind"], note["severity"]) == ("node_drained", "note")
        own_cluster.zwerm("node", "resume", "n2")
        training.round_of(team)
    assert_alike(team)
    assert not own_cluster.events("member_lost")


def test_gossip_goes_on_without_a_drained_node_and_takes_it_back(own_cluster):
    own_cluster.graph("set", "--kind", "full")
    team = [ToyTrainer(own_cluster, k, mode="gossip", sync_every=3) for k in range(3)]
    with Background(team) as training:
        training.round_of(team)
        own_cluster.zwerm("node", "drain", "n2")
        training.round_of(team[:2])
        own_cluster.zwerm("node", "resume", "n2")
        training.round_of(team)


@pytest.mark.quick
def test_a_drain_refuses_new_work_and_holds_through_restarts(own_cluster):
    arrays, averagers = members(own_cluster, 8)
    own_cluster.zwerm("node", "drain", "n3", via=3)
    own_cluster.zwerm("node", "drain", "n2", via=3, status=4)
    assert_whole(arrays[:3], average(averagers[:3]))
    with pytest.raises(zwerm.Error, match="n3 is drained"):
        averagers[3].step(timeout=0.5)
    shares = own_cluster.zwerm("allreduce", "--probe", "1MB")
    assert "n3" not in str(shares)
    named = ["allreduce", "--probe", "1MB", "--nodes", "n0,n3"]
    assert "n3 is drained" in own_cluster.text(*named, status=1)
    own_cluster.zwerm("local", "down", "--dir", own_cluster.folder)
    own_cluster.revive()
    with pytest.raises(zwerm.AgentUnavailable, match="node resume n3"):
        own_cluster.attach([[np.ones(8, np.float32)]], [3])
    own_cluster.kill(3)
    until(lambda: "drained, and down" in own_cluster.text("why"))
    assert own_cluster.zwerm("status")["healthy"]


def test_servers_and_built_in_trainers_are_set_aside_and_taken_up(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0,n1", "--span", "0:6")
    own_cluster.zwerm("train", "start", "--run", "sums", "--nodes", "n1")
    answer = tiny.long(via=3)
    own_cluster.zwerm("node", "drain", "n0")
    tiny.check(answer)
    assert len(answer.routes()) == 1
    safe, said = costs(own_cluster, "n1")
    assert not safe and "breaks: blocks 0:6 of tiny lose their last server" in said
    own_cluster.kill(0)
    own_cluster.revive()
    own_cluster.zwerm("node", "resume", "n0")
    tiny.await_spans((0, 6), (0, 6))
    own_cluster.zwerm("node", "drain", "n1", "--yes")
    assert own_cluster.zwerm("node", "show", "n1")["node"]["work"] == []
    own_cluster.zwerm("node", "resume", "n1")
    work = ["a server of tiny", "run sums"]
    until(lambda: own_cluster.zwerm("node", "show", "n1")["node"]["work"] == work)


def test_a_forgotten_node_is_gone_and_its_name_is_free(own_cluster):
    for _ in range(2):
        own_cluster.kill(3)
        own_cluster.revive()
    _, averagers = members(own_cluster, 8)
    average(averagers)
    own_cluster.leave()
    assert "not down" in own_cluster.text("node", "forget", "n3", "--yes", status=1)
    own_cluster.kill(3)
    until(lambda: own_cluster.findings("node_down"))
    own_cluster.zwerm("node", "forget", "n3", status=2)
    own_cluster.zwerm("node", "forget", "n3", "--yes")
    for via in range(3):
        until(lambda v=via: own_cluster.zwerm("status", via=v, status=None)["healthy"])
        assert len(own_cluster.zwerm("nodes", via=via)["nodes"]) == 3
    past = own_cluster.zwerm("events", "--nodes", "n3")["events"]
    assert {event["node"] for event in past} == {"n3"}
    commands = own_cluster.zwerm("events", "--commands")["events"]
    assert [event["text"].split(" asked to ")[1] for event in commands] == [
        "forget node n3"
    ]
    grave = own_cluster.zwerm("events", "--level", "error")["events"]
    assert {event["level"] for event in grave} == {"error"}

    shutil.rmtree(own_cluster.folder / "n3")
    token = own_cluster.zwerm("cluster", "invite", "--role", "node")["token"]
    place = ["--state-dir", own_cluster.folder / "n3", "--listen", "127.0.0.1:0"]
    agent = [own_cluster.program.with_name("zwermd"), "--name", "n3", "--join", token]
    with subprocess.Popen([*agent, *place, "--tether"], stdin=subprocess.PIPE) as new:
        own_cluster.zwerm("wait", "--for", "nodes=4", "--timeout", f"{LIMIT}s")
        arrays, averagers = members(own_cluster, 8, min_group_size=4)
        assert_whole(arrays, average(averagers))
        new.stdin.close()
