"""Answers under way, while servers, workers, links and clients fail."""

import os
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import openai
import pytest
import torch

import zwerm
from harness import Cluster, until
from serving.models import Tiny, spell


def with_spare(cluster):
    """n1 and n2 both have the middle, and the requests enter by n3."""
    tiny = Tiny(cluster)
    tiny.start("n0", "--span", "0:2", "--detach")
    tiny.start("n1,n2", "--span", "2:4", "--detach")
    tiny.start("n3", "--span", "4:6", "--detach")
    tiny.await_spans((0, 2), (2, 4), (2, 4), (4, 6))
    return tiny


def head_of(cluster, node):
    tasks = Path(f"/proc/{cluster.pid(node)}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in children}
    (pid,) = (pid for pid, command in commands.items() if "\0head\0" in command)
    return pid


@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP])
@pytest.mark.parametrize("part", ["agent", "worker"])
def test_answers_go_on_by_a_spare(own_cluster, part, number):
    tiny = with_spare(own_cluster)
    pids = {node: server["pid"] for node, server in tiny.servers().items()}
    answer = tiny.long(via=3)
    victim = answer.lines[-1]["route"][1]
    pid = own_cluster.pid(int(victim[1])) if part == "agent" else pids[victim]
    os.kill(pid, number)
    try:
        tiny.check(answer)
    finally:
        if number == SIGSTOP:
            os.kill(pid, SIGCONT)
    spare = ({"n1", "n2"} - {victim}).pop()
    assert answer.routes() == [f"n0 {victim} n3", f"n0 {spare} n3"]
    assert f"{victim} was lost with blocks 2:4" in own_cluster.events("failover")[0]

    own_cluster.revive()
    tiny.await_spans((0, 2), (2, 4), (2, 4), (4, 6))


@pytest.mark.parametrize("memory", ["1GiB", "0"])
def test_a_lost_span_can_be_split_among_others(tmp_path, memory):
    """With no memory for the hops' inputs, all blocks are computed again."""
    with Cluster(tmp_path, 4, [f"serving.replay_memory={memory}"]) as cluster:
        tiny = Tiny(cluster)
        tiny.start("n1", "--span", "0:6")
        answer = tiny.long(4000)
        head = head_of(cluster, 0)
        tiny.start("n2", "--span", "0:2", "--detach")
        tiny.start("n3", "--span", "2:6", "--detach")
        cluster.kill(1)
        tiny.check(answer, 4000)
        assert answer.routes() == ["n1", "n2 n3"]
        assert head_of(cluster, 0) == head
        was_whole = "all blocks are computed again" in cluster.events("failover")[0]
        assert was_whole == (memory == "0")


@pytest.mark.quick
def test_a_lone_worker_and_the_head_are_restarted_under_a_sampled_answer(cluster):
    with Tiny(cluster) as tiny:
        tiny.start("n1")
        ask = ["w1", 1000, "--temperature", 0.3, "--seed", 4]
        calm = tiny.raw(*ask).ids()

        def kill_head():
            """Checks the tokens. Returns false if the answer ended before the kill."""
            rough = tiny.raw(*ask)
            rough.take(5)
            os.kill(head_of(cluster, 0), SIGKILL)
            assert rough.ids() == calm
            return "its head was lost" in str(cluster.events("failover"))

        until(kill_head, "a kill under an answer")

        pid, answer = tiny.servers()["n1"]["pid"], tiny.long()
        os.kill(pid, SIGKILL)
        tiny.check(answer)
        assert tiny.servers()["n1"]["restarts"] == 1


def test_survivors_take_over_the_blocks_and_give_them_back(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0,n1,n2", "--blocks", 2)
    answer = tiny.long(via=3)
    own_cluster.kill(0)
    tiny.check(answer)
    assert set(answer.lines[-1]["route"]) == {"n1", "n2"}
    assert any("had no server" in text for text in own_cluster.events("server_moved"))

    own_cluster.revive()
    tiny.await_spans((0, 2), (2, 4), (4, 6))
    tiny.check(tiny.long(50), 50)


def test_with_no_room_the_error_names_the_missing_blocks(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0,n1,n2", "--blocks", 2, "--memory", "1300KB")
    lost = tiny.servers()["n1"]
    blocks = f"{lost['start']}:{lost['end']}"
    answer = tiny.long()
    own_cluster.kill(1)
    assert f"no server has blocks {blocks} of tiny" in answer.error()
    assert f"no server has blocks {blocks} of tiny" in tiny.raw("w1", 1).error()
    assert blocks in str(until(lambda: own_cluster.findings("blocks_missing")))
    assert not tiny.status()["complete"]


def test_gradients_survive_the_loss_of_a_server_between_the_passes(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n1")
    remote = zwerm.RemoteBlocks("tiny", agent=own_cluster.socket(0))
    x = torch.randn(3, 20, 48, requires_grad=True)
    y = remote(x)
    (expected,) = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
    tiny.start("n2", "--span", "0:4")
    tiny.start("n3", "--span", "4:6")
    own_cluster.kill(1)
    (found,) = torch.autograd.grad(y.square().sum(), x)
    assert expected.abs().min() > 0
    assert torch.allclose(found, expected)


def test_a_cut_between_two_hops_is_bridged_by_the_entry_node(make_hosts):
    hosts = make_hosts(nodes=3)
    tiny = Tiny(hosts)
    tiny.start("n1", "--span", "0:3")
    tiny.start("n2", "--span", "3:6")
    answer = tiny.long(3000)
    hosts.cut([1], [2])
    tiny.check(answer, 3000)
    assert answer.routes() == ["n1 n2"]


@pytest.mark.parametrize("leaver", ["client", "entry node"])
def test_a_request_that_nobody_waits_for_frees_its_cache(own_cluster, leaver):
    tiny = Tiny(own_cluster)
    tiny.start("n0,n1", "--blocks", 3)
    answer = tiny.long(4000, via=3)
    until(lambda: all(s["cache_used"] for s in tiny.servers().values()))
    if leaver == "client":
        answer.process.terminate()
        until(lambda: "its client left" in str(tiny.status()["requests"]))
    else:
        own_cluster.kill(3)
        assert answer.end(None)[-1]["error"]
    until(lambda: not any(s["cache_used"] for s in tiny.servers().values()))
    assert len(answer.end(None)) < 4000


def test_overload_queues_up_to_a_bound_and_then_refuses(tmp_path):
    with Cluster(tmp_path, 1, ["serving.queue=2"]) as cluster:
        tiny = Tiny(cluster)
        tiny.start("n0", "--cache", "3500KB")
        url = tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        # A client's first request is slow, and `first` must outlast the second.
        client.completions.create(model="tiny", prompt="w1", max_tokens=1)
        first = tiny.long(4000)
        queued = [tiny.raw(spell(tiny.PROMPT), 600) for _ in range(2)]

        def waits():
            return [str(request["wait"]) for request in tiny.status()["requests"]]

        until(
            lambda: {"its turn in the queue", "room in the cache of n0"} <= {*waits()}
        )
        assert "overloaded" in tiny.raw("w1", 600).error()
        with pytest.raises(openai.RateLimitError, match="2 requests wait already"):
            client.completions.create(model="tiny", prompt="w1", max_tokens=600)
        tiny.check(first, 4000)
        for answer in queued:
            tiny.check(answer, 600)
