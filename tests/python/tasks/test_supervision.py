"""Restarts, stops, and tasks that outlive their console, agent or keeper."""

import json
import os
import select
import shutil
import sys
from itertools import pairwise
from signal import SIGKILL, SIGTERM

import pytest

from harness import LIMIT, Cluster, until
from harness.mounts import Mount
from harness.terminals import free_port
from tasks.launching import Task, processes_in

ON_N0 = ("--nodes", "n0")
STUBBORN = """
(setsid sh -c 'env -i sh -c "touch detached; exec sleep 600" &' &)
sh -c 'trap "" TERM; touch deaf; while :; do sleep 600; done' &
sh -c 'trap "echo saved; exit" TERM; touch polite; while :; do sleep 0.1; done' &
until test -e detached -a -e deaf -a -e polite; do sleep 0.05; done
echo ready
"""


def keeper_of(task, node):
    report = task.folder(node).parent / "keeper.json"
    return json.loads(report.read_text())["keeper_pid"]


def test_a_stop_leaves_no_descendant(task):
    task.launch(STUBBORN + "wait", *ON_N0)
    task.await_line("n0", "ready")
    folder = task.folder("n0")
    assert len(processes_in(folder)) >= 5
    task.do("stop")
    assert processes_in(folder) == []
    assert task.field("state") == {"n0": "stopped"}
    assert "saved" in task.lines("n0")


def test_a_command_that_exits_leaves_none_either(task):
    task.run(STUBBORN, *ON_N0)
    assert processes_in(task.folder("n0")) == []


def test_restarts_back_off_and_end_without_progress(task, cluster):
    script = "import time; print('at', time.monotonic()); {}['text']"
    printed = task.run([sys.executable, "-c", script], *ON_N0, status=1)
    assert f"error: task {task.name} failed on n0: KeyError: 'text'" in printed
    starts = [float(line[3:]) for line in printed.splitlines() if line[:3] == "at "]
    pauses = [later - earlier for earlier, later in pairwise(starts)]
    assert all(pause >= least for pause, least in zip(pauses, [1, 2, 4], strict=True))
    (finding,) = (f for f in cluster.findings("task_failed") if task.name in f["text"])
    assert "KeyError" in cluster.text(*finding["actions"][0]["command"])
    task.do("stop")
    assert task.name not in cluster.text("why")


def test_never_means_never_until_an_operator_asks(task):
    script = "test $ZWERM_RESTARTS = 1 || kill -SEGV $$"
    printed = task.run(script, *ON_N0, "--restart", "never", status=1)
    assert "it was killed by SIGSEGV" in printed
    task.do("restart")
    task.reach("done")


def test_a_member_restarts_alone(task):
    script = "test $ZWERM_NODE$ZWERM_RESTARTS != n10 && exec sleep 600"
    task.launch(script, "--nodes", "n0,n1")
    pid = task.field("pid")["n0"]
    until(lambda: task.field("restarts") == {"n0": 0, "n1": 1}, "the restart")
    task.reach("running")
    assert task.field("pid")["n0"] == pid


def test_a_gang_restarts_together_once_all_its_processes_have_ended(task, tmp_path):
    trace = tmp_path / "trace"
    script = f"""
echo start $ZWERM_RESTARTS >> {trace}
test $ZWERM_RESTARTS = 1 && exit
case $ZWERM_NODE in
n0) ;;
n1) trap 'sleep 3; echo end >> {trace}; exit' TERM; touch {tmp_path}/up; sleep 600;;
n2) until test -e {tmp_path}/up -a $(wc -l < {trace}) = 3; do sleep 0.1; done; exit 1;;
esac
"""
    task.run(script, "--nodes", "n0,n1,n2", "--restart", "gang")
    assert trace.read_text().splitlines() == [*["start 0"] * 3, "end", *["start 1"] * 3]


def test_a_gang_fails_restarts_and_stops_as_a_whole(task):
    options = ("--nodes", "n0,n1", "--restart", "gang")
    setup = ("--setup", "test $ZWERM_NODE = n0 -o -e mended")
    task.run("sleep 600", *options, *setup, status=1)
    assert task.field("state") == {"n0": "failed", "n1": "failed"}
    (task.folder("n1") / "mended").touch()
    task.do("restart", "--nodes", "n1")
    task.reach("running")
    task.do("stop", "--nodes", "n0")
    assert task.field("state") == {"n0": "stopped", "n1": "stopped"}


def test_a_gang_wraps_torchrun_across_nodes(task):
    (task.workdir / "sum.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "print('ranks:', int(total))\n"
        "dist.destroy_process_group()\n"
    )
    line = (
        f"{sys.executable} -m torch.distributed.run --nnodes $ZWERM_NUM_NODES"
        " --node-rank $ZWERM_NODE_RANK --master-addr $ZWERM_MASTER_ADDR"
        f" --master-port {free_port()} sum.py"
    )
    printed = task.run(line, "--nodes", "n0,n1", "--restart", "gang")
    assert printed.count("| ranks: 2\n") == 2


@pytest.mark.parametrize("ending", [SIGKILL, SIGTERM])
def test_a_task_outlives_its_console_and_its_agent(own_task, own_cluster, ending):
    task = own_task
    script = "i=0; until test -e end; do echo $i; i=$((i+1)); sleep 0.02; done"
    console = own_cluster.background(*task.arguments(script, *ON_N0))
    assert console.stdout.readline() == "0\n"
    console.kill()
    follower = own_cluster.background("task", "logs", task.name, "--follow")
    assert follower.stdout.readline() == "0\n"
    folder, pid = task.folder("n0"), task.field("pid")
    own_cluster.kill(0, ending)
    own_cluster.revive()
    until(lambda: task.field("pid") == pid, "the new agent to find the process")

    # This time it ends while it has no agent.
    own_cluster.kill(0, ending)
    (folder / "end").touch()
    until(lambda: not processes_in(folder), "the command to exit")
    own_cluster.revive()
    task.reach("done")
    assert task.field("restarts") == {"n0": 0}
    numbers = list(map(int, follower.stdout.read().split()))
    assert follower.wait(LIMIT) == 0
    assert numbers == list(range(1, len(task.lines("n0"))))


def test_a_killed_keeper_takes_its_processes_along(task):
    task.launch("(setsid sleep 600 &); env -i sleep 600 & echo ready; wait", *ON_N0)
    task.await_line("n0", "ready")
    before = processes_in(task.folder("n0"))
    os.kill(keeper_of(task, "n0"), SIGKILL)
    until(lambda: task.field("restarts") == {"n0": 1}, "the restart")
    assert not set(before) & set(processes_in(task.folder("n0")))
    assert "vanished" in task.field("error")["n0"]


def test_a_node_that_was_away_learns_of_the_stop(own_task, own_cluster):
    task = own_task
    task.launch("sleep 600", "--nodes", "n0,n1")
    folder = task.folder("n1")
    own_cluster.kill(1)
    until(lambda: task.field("node_down")["n1"], "n1 to be down")
    assert task.do("stop", status=6)["error"]["message"] == "n1 is down"
    for _ in range(2):
        task.run(["true"], *ON_N0)
    task.launch("sleep 600", *ON_N0)
    task.do("stop", *ON_N0)
    assert processes_in(folder)
    own_cluster.revive()
    task.reach("stopped", ["n0", "n1"])
    assert processes_in(folder) == []
    task.do("restart", "--nodes", "n1")
    assert task.field("state") == {"n0": "stopped", "n1": "running"}


def test_a_gang_says_which_node_it_lacks(own_task, own_cluster):
    own_task.launch("sleep 600", "--nodes", "n0,n1", "--restart", "gang")
    own_task.reach("running")
    own_cluster.kill(1)
    os.killpg(own_task.field("pid")["n0"], SIGKILL)
    (finding,) = until(lambda: own_cluster.findings("gang_incomplete"), "the finding")
    assert finding["nodes"] == ["n1"]
    own_cluster.revive()
    own_task.reach("running", ["n0", "n1"])
    until(lambda: own_task.field("restarts") == {"n0": 1, "n1": 1}, "both to restart")


def test_a_gang_says_which_part_was_stopped(task, cluster):
    task.launch("sleep 600", "--nodes", "n0,n1", "--restart", "gang")
    task.reach("running")
    cluster.zwerm("task", "stop", task.name, via=1)
    os.killpg(task.field("pid")["n0"], SIGKILL)
    (finding,) = until(lambda: cluster.findings("gang_incomplete"), "the finding")
    (restart,) = (a for a in finding["actions"] if "restart" in a["command"])
    cluster.zwerm(*restart["command"])
    task.reach("running")


def test_a_task_whose_folder_was_deleted_can_be_stopped(task):
    task.launch("sleep 600", *ON_N0)
    process = os.pidfd_open(task.field("pid")["n0"])
    shutil.rmtree(task.folder("n0").parent)
    task.do("stop")
    assert select.select([process], [], [], 0)[0]
    os.close(process)


def test_a_drain_stops_a_task_until_the_node_is_resumed(own_task, own_cluster):
    own_task.launch("sleep 600", *ON_N0)
    plan = own_cluster.text("node", "drain", "n0", "--dry-run")
    assert "task test is stopped there, and later starts from its beginning" in plan
    own_cluster.zwerm("node", "drain", "n0", "--yes")
    assert processes_in(own_task.folder("n0")) == []
    own_cluster.zwerm("node", "resume", "n0")
    own_task.reach("running")


def test_local_down_stops_tasks_for_good(own_task, own_cluster):
    own_task.launch("sleep 600")
    own_cluster.zwerm("local", "down", "--dir", own_cluster.folder)
    assert processes_in(own_cluster.folder) == []
    own_cluster.revive()
    own_task.reach("stopped", ["n0", "n1", "n2", "n3"])


def test_a_task_with_no_record_is_stopped(own_task, own_cluster):
    own_task.launch("sleep 600", *ON_N0)
    folder = own_task.folder("n0")
    own_cluster.kill(0)
    (own_cluster.folder / "n0/tasks.json").write_text("{")
    own_cluster.revive()
    until(lambda: not processes_in(folder), "the stray process to end")
    until(lambda: own_cluster.findings("state_damaged"), "the finding")


def test_a_full_disk_ends_no_task_and_hides_no_exit(tmp_path, workdir):
    with Mount("tmpfs", tmp_path / "disk", "size=8m") as disk:
        cluster = Cluster(tmp_path / "disk/lab", nodes=1)
        cluster.enter = disk.enter
        go = tmp_path / "go"
        with cluster:
            task = Task(cluster, "full", workdir)
            task.launch(f"until test -e {go}; do sleep 0.05; done; seq 200000")
            disk.fill()
            refused = Task(cluster, "late", workdir)
            assert "No space left" in refused.run(["true"], status=1)
            assert not refused.parts()
            go.touch()
            task.reach("done")
            assert task.field("restarts") == {"n0": 0}
            (disk.inside / "filler").unlink()
