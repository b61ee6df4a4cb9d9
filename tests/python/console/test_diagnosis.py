"""For each fault, ``zwerm why`` must name the right node and cause first, and soon."""

import os
import subprocess
import sys
import time
from signal import SIGCONT, SIGSTOP

import numpy as np
import pytest

from averaging.steps import average, members, outcomes, start
from harness import Cluster, until
from harness.mounts import Mount
from harness.waiting import polls_throughout
from serving.models import Tiny
from stores.clients import Store, request

SOON = 10
POLL_INTERVAL = 0.1
LOOP = """
    from harness.waiting import simulate_compute
    averager = zwerm.Averager([np.ones({size}, np.float32)], RUN, min_group_size=4)
    while True:
        simulate_compute({compute})
        averager.step()
        print(flush=True)
"""


def first(cluster, kind, nodes, *words, via=0, since=None):
    """Waits until the first finding is that one, and returns them all.

    It takes that finding's first action too, unless the time counts from ``since``.
    """
    deadline = (since or time.monotonic()) + SOON
    while True:
        is_late = time.monotonic() > deadline
        findings = cluster.zwerm("why", via=via)["findings"]
        assert not is_late, findings
        if findings and findings[0]["kind"] == kind:
            top = findings[0]
            is_named = top["nodes"][: len(nodes)] == nodes
            if is_named and all(word in top["text"] for word in words):
                assert top["evidence"] and top["remedy"]
                if since is None:
                    check_first_action(cluster, top, via)
                return findings
        time.sleep(POLL_INTERVAL)


def check_first_action(cluster, finding, via):
    """It asks nothing, and leaves the members that are not to blame as they were."""

    def others():
        known = cluster.members(via).values()
        spared = (m for m in known if m["node"] not in finding["nodes"])
        return {member["name"] for member in spared if not member["evicted"]}

    def cancelled():
        steps = cluster.zwerm("step", "list", "--all", via=via)["steps"]
        return [s for s in steps if (s["outcome"] or {}).get("kind") == "cancelled"]

    before = others()
    command = cluster.command(*finding["actions"][0]["command"])
    done = subprocess.run(command, input=b"", capture_output=True, check=False)
    assert done.returncode in (0, 3), done.stderr
    assert others() >= before and not cancelled()


def loop(cluster, computes=(0.05,) * 4, size=8):
    """Four trainers, which have had a round."""
    scripts = [
        cluster.script(node, LOOP.format(size=size, compute=compute))
        for node, compute in enumerate(computes)
    ]
    assert all(script.stdout.readline() for script in scripts)
    return scripts


@pytest.mark.quick
def test_a_killed_agent_is_one_finding_for_all_that_it_breaks(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0", "--span", "0:3", "--detach")
    tiny.start("n2", "--span", "3:6", "--detach")
    tiny.await_spans((0, 3), (3, 6))
    with Store(own_cluster, home="n2"):
        own_cluster.kill(2)
        words = "n2 is down", "not running", "no server has blocks 3:6"
        (finding,) = first(own_cluster, "node_down", ["n2"], *words)
        effects = [effect["kind"] for effect in finding["effects"]]
        assert effects == ["blocks_missing", "store_unavailable"]
        assert not own_cluster.zwerm("status", status=3)["healthy"]
        assert "try: start zwermd there" in own_cluster.text("why")


def test_a_frozen_agent(own_cluster):
    loop(own_cluster)
    own_cluster.signal(2, SIGSTOP)
    try:
        first(own_cluster, "node_down", ["n2"], "its agent is frozen")
    finally:
        own_cluster.signal(2, SIGCONT)


def test_a_hung_trainer_under_a_live_agent(own_cluster):
    _, averagers = members(own_cluster, 8)
    average(averagers)
    start([averagers[node] for node in (0, 1, 3)])
    words = "the agent is up", "the trainer has not stepped"
    (finding,) = first(own_cluster, "long_wait", ["n2"], *words)
    assert "its agent answers; it had round 1" in finding["evidence"][0]


def test_a_run_whose_trainers_all_vanished(own_cluster):
    for script in loop(own_cluster):
        script.kill()
    nodes = ["n0", "n1", "n2", "n3"]
    first(own_cluster, "run_vanished", nodes, "run test", "without closing")
    members(own_cluster, 8)
    until(lambda: not own_cluster.zwerm("why")["findings"])


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [
        ("pass", []),
        ("with member: sys.exit(0)", []),
        ("1 / 0", ["run_vanished"]),
        ("with member: 1 / 0", ["run_vanished"]),
        ("sys.exit('no data')", ["run_vanished"]),
    ],
)
@pytest.mark.parametrize("kind", ["Averager", "Sharing"])
def test_a_script_has_vanished_only_if_it_fails(own_cluster, kind, ending, kinds):
    source = f"member = zwerm.{kind}([np.ones(8, np.float32)], RUN)\n{ending}"
    own_cluster.script(1, source).wait()
    until(lambda: own_cluster.events("member_detached"))
    assert [found["kind"] for found in own_cluster.zwerm("why")["findings"]] == kinds


def test_a_forgotten_trigger(own_cluster):
    _, averagers = members(own_cluster, 8)
    start(averagers, require_trigger=[False, False, True, False])
    first(own_cluster, "awaiting_trigger", ["n2"], "a trigger on n2")


def test_a_slow_link(make_hosts):
    hosts = make_hosts()
    hosts.shape(2, "40mbit")
    loop(hosts, size=1_100_000)
    first(hosts, "slow_link", ["n2"], "n2 has a slow link", "run test")


def test_a_probe_shows_a_slow_link_that_no_run_uses(make_hosts):
    hosts = make_hosts(nodes=3)
    hosts.shape(1, "40mbit")
    (links,) = hosts.zwerm("heat", "links", "--probe")["maps"]
    assert len(links["cells"]) == 6
    for cell in links["cells"]:
        is_shaped = "n1" in (cell["row"], cell["column"])
        assert (3e6 < cell["value"] < 7e6) == is_shaped, links
    first(hosts, "slow_link", ["n1"])


def test_a_probe_that_fails_is_not_drawn_as_a_slow_link(make_hosts):
    hosts = make_hosts(nodes=2)
    hosts.cut_all_but(hosts.connections(1), 1, [0])
    (links,) = hosts.zwerm("heat", "links", "--probe")["maps"]
    assert [(c["value"], c["failed"]) for c in links["cells"]] == [(None, True)] * 2
    assert "!: failed" in hosts.text("heat", "links")
    assert hosts.findings("link_cut") and not hosts.findings("slow_link")


def test_slow_compute(own_cluster):
    loop(own_cluster, computes=[0.1, 0.1, 0.7, 0.1])
    first(own_cluster, "slow_compute", ["n2"], "n2 was late", "slow compute")
    (rounds,) = own_cluster.zwerm("heat", "rounds")["maps"]
    late = [cell for cell in rounds["cells"] if cell["row"] == "n2"]
    kept = [cell for cell in rounds["cells"] if cell["row"] == "n0"]
    assert min(cell["compute"] for cell in late) >= 0.7
    assert np.median([cell["value"] for cell in late]) > 0.4
    assert np.median([cell["wait"] for cell in kept]) > 0.4


def test_a_one_way_partition(make_hosts):
    hosts = make_hosts()
    hosts.cut([2], [0, 1])
    began = time.monotonic()
    first(hosts, "link_cut", ["n2"], "n0 and n1 cannot reach it", via=3, since=began)
    first(hosts, "node_down", ["n2"], "n3 can still reach it", via=0, since=began)


def test_an_agent_that_is_cut_off_blames_itself(make_hosts):
    hosts = make_hosts()
    hosts.cut([0, 1, 3], [2])
    began = time.monotonic()
    for via, words in [(2, "n2 is cut off"), (0, "cut off or powered down")]:
        assert len(first(hosts, "node_down", ["n2"], words, via=via, since=began)) == 1


def test_nan_is_shown_after_its_member_has_gone_on(own_cluster):
    arrays, averagers = members(own_cluster, 8)
    arrays[2][3] = np.nan
    outcomes(start(averagers))
    first(own_cluster, "step_failed", ["n2"], "NaN")
    arrays[2][3] = 1
    for _ in range(10):
        average(averagers)
    first(own_cluster, "step_failed", ["n2"], "NaN")


def test_unlike_shapes_are_shown_after_their_script_has_died(own_cluster):
    averagers = own_cluster.attach([[np.ones(8, np.float32)]] * 3, [0, 1, 3])
    odd = own_cluster.script(2, "zwerm.Averager([np.ones(9, np.float32)], RUN).step()")
    until(lambda: len(own_cluster.members()) == 4 or odd.poll())
    controls = start(averagers)
    assert odd.wait() == 1
    (finding,) = first(own_cluster, "step_failed", ["n2"], "f32[9]", "f32[8]")
    assert "same model" in finding["remedy"]
    outcomes(controls)


def test_an_uncovered_block(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0", "--span", "0:3", "--detach")
    tiny.start("n2", "--span", "3:6", "--detach")
    tiny.await_spans((0, 3), (3, 6))
    tiny.do("stop", "--nodes", "n2")
    first(own_cluster, "blocks_missing", [], "no server has blocks 3:6 of tiny")


def test_a_rank_missing_from_a_barrier(own_cluster):
    with Store(own_cluster, "--on", "n0,n1,n2") as store:
        clients = [store.socket(node) for node in range(3)]
        for client in (clients[0], clients[1]):
            client.sendall(request(0x12, b"/start", 3))
        first(own_cluster, "store_wait", ["n2"], '2 of 3 arrived at barrier "start"')


def test_a_disk_nearly_full_and_then_full(tmp_path):
    with Mount("tmpfs", tmp_path / "n2", "size=64m,mode=700") as disk:
        cluster = Cluster(tmp_path)
        cluster.enter = disk.enter
        with cluster:
            (disk.inside / "most").write_bytes(bytes(60 << 20))
            first(cluster, "disk_full", ["n2"], str(tmp_path / "n2"), "nearly full")
            disk.fill()
            first(cluster, "disk_full", ["n2"], "is full")
            cluster.zwerm("status", status=3)
            cluster.graph("set", "--kind", "ring", status=None)
            cluster.zwerm("allreduce", "--probe", "1MB")
            (disk.inside / "most").unlink()
            until(lambda: not cluster.findings("disk_full"))
            events = cluster.zwerm("events")["events"]
            assert any("nearly full" in event["text"] for event in events)


def test_a_healthy_cluster_under_full_load_has_only_notes(own_cluster):
    spin = [sys.executable, "-c", "while True: pass"]
    burners = [subprocess.Popen(spin) for _ in range(os.cpu_count())]
    try:
        loop(own_cluster, size=1_100_000)
        for _ in polls_throughout(SOON, interval=0.2):
            findings = own_cluster.zwerm("why")["findings"]
            assert {found["severity"] for found in findings} <= {"note"}, findings
        until(lambda: min(m["round"] for m in own_cluster.members().values()) > 5)
        assert own_cluster.zwerm("nodes")["nodes"][0]["readings"]["cpu_percent"] > 90
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def test_a_node_that_the_viewing_agent_does_not_watch(tmp_path):
    with Cluster(tmp_path, nodes=24) as cluster:
        names = [node["name"] for node in cluster.zwerm("nodes", via=0)["nodes"]]
        far = names[len(names) // 2]
        cluster.signal(int(far[1:]), SIGSTOP)
        try:
            assert len(first(cluster, "node_down", [far], "its agent is frozen")) == 1
        finally:
            cluster.signal(int(far[1:]), SIGCONT)
        until(lambda: not cluster.zwerm("why", via=0)["findings"])
