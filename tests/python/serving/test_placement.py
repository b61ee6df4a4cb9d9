"""Where servers go, how they move, and how they leave."""

import os
from concurrent.futures import ThreadPoolExecutor
from signal import SIGTERM

import openai
import pytest

from harness import Cluster, until
from serving.models import Tiny


@pytest.mark.parametrize("policy", ["planner", "petals"])
def test_servers_that_join_together_do_not_pile_up(cluster, policy):
    with Tiny(cluster) as tiny:
        started = tiny.start("n0,n1,n2", "--blocks", 2, "--policy", policy)
        assert started["models"][0]["complete"]
        assert tiny.spans() == [(0, 2), (2, 4), (4, 6)]
        for server in tiny.servers().values():
            assert server["speed"]["compute"] > 0
            assert server["throughput"] > 0
        until(lambda: all(s["speed"]["network"] for s in tiny.servers().values()))


def test_a_span_follows_the_memory(cluster):
    with Tiny(cluster) as tiny:
        dry = tiny.start("n0", "--memory", "2400KB", "--dry-run")
        assert (dry["fits"], dry["servers"][0]["blocks"]) == (False, 3)
        assert tiny.status()["servers"] == []
        tiny.start("n0", "--memory", "2400KB")
        tiny.start("n1")
        assert tiny.spans() == [(0, 3), (0, 6)]


def test_several_workers_of_one_node_are_servers_of_their_own(cluster):
    with Tiny(cluster) as tiny:
        tiny.start("n2", "--devices", "cpu,cpu,cpu", "--blocks", 2)
        servers = tiny.status()["servers"]
        assert sorted(s["device"] for s in servers) == ["cpu", "cpu:1", "cpu:2"]
        assert len({s["pid"] for s in servers}) == 3
        answer = tiny.long(50, via=2)
        tiny.check(answer, 50)
        assert answer.routes() == ["n2 n2 n2"]


def test_hops_inside_a_node_never_touch_its_link(make_hosts):
    hosts = make_hosts(nodes=2)
    tiny = Tiny(hosts)
    tiny.start("n0", "--devices", "cpu,cpu", "--blocks", 3)
    tiny.check(tiny.long(10), 10)
    before = hosts.sent(0)
    tiny.raw("w1 " * 4000, 1).end()
    assert hosts.sent(0) - before < 4000 * 48 * 4 / 4


@pytest.mark.parametrize("memory", ["1GB", "1900KB"])
def test_a_rebalance_under_load_fails_no_request(own_cluster, memory):
    """With little memory, a server cannot hold its old span beside the new."""
    tiny = Tiny(own_cluster)
    free = ["--blocks", 3, "--balance-quality", 0, "--memory", memory]
    tiny.start("n3", "--span", "3:6")
    tiny.start("n0", *free)
    tiny.start("n2", "--span", "0:3", "--devices", "cpu,cpu,cpu")
    assert tiny.servers()["n0"]["start"] == 0
    is_over = False

    def load():
        count = 0
        while not is_over:
            tiny.check(tiny.long(200, via=0), 200)
            count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            until(lambda: tiny.servers()["n0"]["requests"], "a request on n0")
            tiny.do("rebalance")
            assert tiny.servers()["n0"]["start"] == 3
            tiny.do("rebalance")
        finally:
            is_over = True
        assert all(each.result() for each in loads)
    (move,) = own_cluster.events("server_moved")
    assert "n0 goes from 0:3 to blocks 3:6 of tiny: the bottleneck rises" in move
    assert "the bottleneck rises" in tiny.servers()["n0"]["reason"]
    assert own_cluster.events("failover") == []


def test_a_drain_lets_requests_finish_and_a_stop_sends_them_on(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n1,n2,n3")
    answer = tiny.long()
    (first,) = answer.lines[-1]["route"]
    tiny.do("drain", "--nodes", first)
    assert first not in tiny.servers()
    tiny.check(answer)
    assert answer.routes() == [first]

    answer = tiny.long(4000)
    (second,) = answer.lines[-1]["route"]
    pid = tiny.servers()[second]["pid"]
    tiny.do("stop", "--nodes", second, "--yes")
    tiny.check(answer, 4000)
    assert len(answer.routes()) == 2
    until(lambda: not os.path.exists(f"/proc/{pid}"), "its worker to end")


def test_servers_and_endpoints_resume_after_a_restart(tmp_path):
    with Cluster(tmp_path, 2) as cluster:
        tiny = Tiny(cluster)
        wait = ["wait", "--for", "serving=tiny", "--timeout"]
        assert "tiny" in str(cluster.zwerm(*wait, "200ms", status=5))
        tiny.start("n0,n1", "--blocks", 3, "--detach")
        cluster.zwerm(*wait, "60s")
        spans = {node: server["start"] for node, server in tiny.servers().items()}

        key = tmp_path / "key"
        key.write_text("\ufeffsesame\r\n")
        http = ["http", "--node", "n1", "--listen"]
        assert "--api-key-file" in str(tiny.do(*http, "0.0.0.0:0", status=2))
        url = tiny.do(*http, "127.0.0.1:0", "--api-key-file", key)["url"]
        assert "sesame" not in str(tiny.status())

        cluster.kill(0)
        cluster.kill(1, SIGTERM)
        cluster.revive()
        cluster.zwerm(*wait, "60s")
        assert {node: s["start"] for node, s in tiny.servers().items()} == spans
        tiny.check(tiny.long(20), 20)
        client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)
        assert client.completions.create(model="tiny", prompt="w1").choices[0].text
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesamo").models.list()

        tiny.do("stop", "--yes")
        cluster.kill(0, SIGTERM)
        cluster.revive()
        assert tiny.status(via=0)["servers"] == []
