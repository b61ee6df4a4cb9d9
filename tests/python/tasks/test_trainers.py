"""Seeing into trainers: their exceptions, their stacks and their hangs."""

import json
import os
import sys
from signal import SIGKILL

from harness import until
from tasks.launching import TRAINER

THREE = ("n0", "n1", "n2")


def train(task, nodes=THREE, command=TRAINER):
    task.launch(command, "--nodes", ",".join(nodes), "--env", "TOKEN=a secret")
    task.await_round_of(*nodes)


def of_run(cluster, kind):
    return [f for f in cluster.findings(kind) if cluster.run in f["text"]]


def order(task, node, fault):
    """Gives the trainer a fault, and returns when it has met it."""
    path = task.folder(node) / fault
    path.touch()
    until(lambda: not path.exists(), "the trainer to meet its fault")


def test_a_trainer_that_raises_is_named_and_rejoins(task, cluster):
    train(task)
    pids = task.field("pid")
    order(task, "n1", "raise")
    (finding,) = until(lambda: of_run(cluster, "task_restarted"), "the finding")
    assert finding["nodes"] == ["n1"]
    assert (
        "ValueError: bad batch for $TOKEN, in next_batch (trainer.py:"
        in finding["text"]
    )
    assert "Traceback" in cluster.text(*finding["actions"][0]["command"])

    alone = task.await_line("n0", " n0 n2", after=task.await_line("n0", "n0 n1 n2"))
    task.await_line("n0", "n0 n1 n2", after=alone)
    assert task.field("restarts") == {"n0": 0, "n1": 1, "n2": 0}
    assert task.field("pid")["n0"] == pids["n0"]
    assert not of_run(cluster, "trainer_gone")


def test_hangs_in_python_and_in_a_native_call_are_named_and_repaired(task, cluster):
    train(task)
    for node, fault, function in [
        ("n1", "hang", "wait_for_data"),
        ("n2", "native", "decode_image"),
    ]:
        order(task, node, fault)
        (finding,) = until(lambda: of_run(cluster, "trainer_hung"), "the finding")
        assert finding["nodes"] == [node]
        assert f"in next_batch > {function} (trainer.py:" in finding["text"]
        for subject in ("--run", "--task"):
            (stack,) = cluster.zwerm("stack", subject, task.name, node)["stacks"]
            assert stack["pid"] == task.field("pid")[node]
            assert f", in {function}\n" in stack["text"]

        action = finding["actions"][0]["command"]
        assert action == ["task", "restart", task.name, "--nodes", node]
        cluster.zwerm(*action)
        task.await_round_of(*THREE)
        assert not of_run(cluster, "trainer_hung")
    assert "the native call was interrupted" not in task.lines("n2")
    assert task.field("restarts") == {"n0": 0, "n1": 1, "n2": 1}


def test_a_long_evaluation_that_all_make_is_no_hang(task, cluster):
    """The slowest member takes three times as long as the quickest, who waits."""
    for node, seconds in zip(THREE, [6, 12, 18], strict=True):
        (task.workdir / f"evaluate.{node}").write_text(f"30 {seconds}")
    script = f"cp evaluate.$ZWERM_NODE evaluate; exec {sys.executable} trainer.py"
    task.launch(script, "--nodes", ",".join(THREE), "--env", "MEMBERS=3")
    task.await_line("n2", "evaluating")

    def has_ended():
        assert not of_run(cluster, "trainer_hung")
        return "evaluated" in task.lines("n2")

    until(has_ended, "the evaluation to end")
    task.await_round_of(*THREE)

    # That evaluation excuses no pause in another function.
    order(task, "n1", "hang")
    (finding,) = until(lambda: of_run(cluster, "trainer_hung"), "the finding")
    assert "wait_for_data" in finding["text"]


def test_a_rank_of_torchrun_that_hangs_or_raises_is_named(task, cluster):
    torchrun = (
        f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2"
    )
    script = f"""
if test $ZWERM_NODE = n1; then exec {torchrun} trainer.py; fi
exec {sys.executable} trainer.py
"""
    train(task, ("n0", "n1"), script)
    assert len(cluster.zwerm("stack", "--run", task.name, "n1")["stacks"]) == 2
    order(task, "n1", "hang")
    (finding,) = until(lambda: of_run(cluster, "trainer_hung"), "the finding")
    assert "wait_for_data" in finding["text"]
    cluster.zwerm(*finding["actions"][0]["command"])
    task.await_round_of("n0", "n1")

    order(task, "n1", "raise")
    (finding,) = until(lambda: of_run(cluster, "task_restarted"), "the finding")
    assert "ValueError: bad batch for $TOKEN, in next_batch" in finding["text"]


def test_a_stop_keeps_every_round_and_leaves_no_alarm(own_task, own_cluster):
    task = own_task
    train(task, ("n0", "n1"))
    reached = own_cluster.members()["n0"]["round"]
    assert "has a checkpoint of round" in own_cluster.text("task", "stop", task.name)
    assert own_cluster.zwerm("why")["findings"] == []

    seen = len(task.lines("n0"))
    train(task, ("n0", "n1"))
    (joined,) = (line for line in task.lines("n0")[seen:] if "joined" in line)
    assert int(joined.split()[-1]) >= max(reached, 1)


def test_a_launch_on_fewer_nodes_says_whom_it_waits_for(own_task, own_cluster):
    train(own_task, ("n0", "n1"))
    own_task.do("stop")
    own_task.launch(TRAINER, "--nodes", "n0")
    (finding,) = until(lambda: of_run(own_cluster, "long_wait"), "the finding")
    assert "for n1 to start again" in finding["text"]


def test_a_stop_asks_before_it_loses_rounds(own_task, own_cluster):
    task = own_task
    train(task, ("n0", "n1"))
    order(task, "n1", "hang")
    until(lambda: of_run(own_cluster, "trainer_hung"), "the finding")
    error = task.do("stop", status=2)["error"]
    assert "lose rounds 1 to" in error["message"]
    assert task.field("state") == {"n0": "running", "n1": "running"}
    task.do("stop", "--yes")


def test_a_stop_asks_before_it_ends_a_gossip_run(task):
    task.launch(TRAINER, "--nodes", "n0,n1", "--env", "MODE=gossip")
    until(
        lambda: any(line.startswith("round 3") for line in task.lines("n0")), "rounds"
    )
    until(lambda: all(m["round"] for m in task.cluster.members().values()), "the news")
    assert "in gossip mode" in task.do("stop", status=2)["error"]["message"]


def test_a_drain_of_one_node_of_a_gang_keeps_the_runs_rounds(own_task, own_cluster):
    own_task.launch(TRAINER, "--nodes", "n0,n1", "--restart", "gang")
    own_task.await_round_of("n0", "n1")
    assert "has a checkpoint of round" in own_cluster.text(
        "node", "drain", "n1", "--yes"
    )


def test_a_task_that_trains_survives_any_number_of_power_cuts(own_task, own_cluster):
    task = own_task
    script = "import numpy, time, zwerm\n"
    script += "averager = zwerm.Averager([numpy.zeros(1)], min_group_size=1)\n"
    script += "while True: averager.step(); time.sleep(0.02)"
    task.launch([sys.executable, "-c", script], "--nodes", "n0")
    record = own_cluster.folder / "n0/tasks.json"
    folder = task.folder("n0").parent
    for restarts in range(5):
        until(lambda n=restarts: task.field("restarts") == {"n0": n}, "the restart")
        until(lambda: '"failures":0' in record.read_text(), "its progress to be stored")
        task.reach("running")
        report = json.loads((folder / "keeper.json").read_text())
        own_cluster.kill(0)
        for pid in ("keeper_pid", "command_pid"):
            os.kill(report[pid], SIGKILL)
        own_cluster.revive()


def test_a_task_of_one_node_trains_alone(task):
    train(task, ("n3",))


BY_HAND = """
import time
def read_shard(): time.sleep(600)
ballast = bytearray(b"x" * 200_000_000) if HAS_FAULT else None
averager = zwerm.Averager([np.zeros(4)], RUN)
while True:
    averager.step()
    print(averager.round)
    if HAS_FAULT and os.path.exists(FAULT):
        read_shard() if FAULT.endswith("hang") else {}["label"]
    time.sleep(0.05)
"""


def start_by_hand(cluster, fault):
    """Starts three trainers, of which that of n1 fails once the file exists."""
    scripts = [
        cluster.script(node, f"FAULT, HAS_FAULT = {str(fault)!r}, {node == 1}{BY_HAND}")
        for node in range(3)
    ]

    def have_all_stepped():
        members = cluster.members().values()
        return len(members) == 3 and all(member["step_seconds"] for member in members)

    until(have_all_stepped, "all to step")
    return scripts


def test_a_trainer_that_was_started_by_hand_is_seen_too(cluster, tmp_path):
    scripts = start_by_hand(cluster, tmp_path / "raise")
    members = cluster.members()
    assert [members[node]["pid"] for node in THREE] == [each.pid for each in scripts]
    assert members["n1"]["command"].startswith(sys.executable)
    assert members["n0"]["memory"] < 200e6 < members["n1"]["memory"]
    assert members["n1"]["task"] is None

    (tmp_path / "raise").touch()
    (finding,) = until(lambda: of_run(cluster, "trainer_gone"), "the finding")
    assert "n1 raised KeyError: 'label', in <module>" in finding["text"]


def test_one_that_hangs_is_evicted_even_after_its_agent_restarted(
    own_cluster, tmp_path
):
    cluster = own_cluster
    start_by_hand(cluster, tmp_path / "hang")
    cluster.kill(1)
    cluster.revive()
    until(lambda: cluster.members().get("n1", {}).get("step_seconds"), "n1 to be back")
    (tmp_path / "hang").touch()
    (finding,) = until(lambda: of_run(cluster, "trainer_hung"), "the finding")
    assert "n1 has hung for" in finding["text"]
    assert " in read_shard (<string>:" in finding["text"]
    stuck_at = cluster.members()["n0"]["round"]
    assert finding["actions"][0]["command"] == ["evict", "--run", cluster.run, "n1"]
    cluster.zwerm(*finding["actions"][0]["command"])
    until(lambda: cluster.members()["n0"]["round"] > stuck_at + 3, "the run to go on")


def test_a_process_that_has_not_imported_zwerm_has_a_stack(task, cluster):
    script = "import time\ndef download(): print('ready'); time.sleep(600)\ndownload()"
    task.launch([sys.executable, "-c", script], "--nodes", "n3")
    task.await_line("n3", "ready")
    (stack,) = cluster.zwerm("stack", "--task", task.name)["stacks"]
    assert stack["node"] == "n3"
    assert "line 2, in download" in stack["text"]
