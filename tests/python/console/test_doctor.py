"""`zwerm doctor` names the address that fails, and the remedy."""

from pathlib import Path

import pytest

from harness import LIMIT, Cluster, until
from harness.hosts import PORT, address


@pytest.mark.quick
def test_a_sound_cluster_has_no_problem(cluster):
    report = cluster.zwerm("doctor")
    assert (report["ok"], report["nodes"], report["ways"]) == (True, 4, 12)
    assert [p for p in report["problems"] if p["check"] != "limits"] == []
    assert cluster.zwerm("doctor", via=1)["ways"] == 3


def test_a_port_that_is_shut_is_a_warning_while_the_node_can_dial_out(make_hosts):
    hosts = make_hosts(nodes=3, firewalled=[2])
    [problem] = [p for p in hosts.zwerm("doctor")["problems"] if p["check"] == "lanes"]
    assert (problem["nodes"], problem["failed"]) == (["n2", "n0", "n1"], False)
    assert f"{address(2)}:{PORT}" in problem["text"]
    assert "--advertise" in problem["remedy"]


def test_no_lane_either_way_is_a_failure(make_hosts):
    hosts = make_hosts(nodes=3)
    hosts.cut_all_but(hosts.connections(2), 2, [1])
    failed = [p for p in hosts.zwerm("doctor", status=3)["problems"] if p["failed"]]
    assert [problem["nodes"] for problem in failed] == [["n1", "n2"], ["n2", "n1"]]
    assert f"{address(2)}:{PORT} (no answer)" in failed[1]["text"]


def test_a_missing_worker_is_a_warning_and_a_dead_agent_a_failure(tmp_path):
    with Cluster(tmp_path, 3, [f"worker.program={tmp_path}/none"]) as cluster:
        printed = cluster.text("doctor")
        assert "warning: n0, n1 and n2 cannot serve a model" in printed
        assert "zwermd fetch-libtorch" in printed
        cluster.kill(2)
        until(lambda: cluster.findings("node_down"))
        assert "failed: n2 is down" in cluster.text("doctor", status=3)


def test_a_worker_that_outlasts_its_doctor_leaves_no_zombie(tmp_path):
    worker, started, gate = (tmp_path / name for name in ("worker", "pid", "gate"))
    worker.write_text(
        f"#!/bin/sh\necho $$ > '{started}'\nuntil [ -e '{gate}' ]; do sleep 0.1; done\n"
    )
    worker.chmod(0o755)
    with Cluster(tmp_path, 1, [f"worker.program={worker}"]) as cluster:
        doctor = cluster.background("doctor")
        try:
            pid = until(lambda: started.exists() and started.read_text().strip())
            doctor.kill()
            doctor.wait(LIMIT)
            # By its answer to this, the agent has seen the doctor leave.
            cluster.zwerm("nodes")
        finally:
            gate.touch()
        until(lambda: not Path("/proc", pid).exists(), "the worker to be reaped")
