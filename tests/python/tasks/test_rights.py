"""Who may run tasks, what the audit trail says, and where secrets do not go."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import LIMIT, Cluster, golden, until
from tasks.launching import Task, processes_in

SECRET = "hf_it's-a-secret"


def guest(cluster, folder, *rights):
    """Returns the cluster as someone sees it who has joined with those rights."""
    token = cluster.zwerm("cluster", "invite", *rights)["token"]
    as_guest = Cluster(folder)
    as_guest.zwerm("cluster", "join", token, "--name", "guest")
    return as_guest


def denials(cluster, name):
    return [text for text in cluster.events("command_denied") if name in text]


@pytest.mark.parametrize("role", ["viewer", "operator"])
def test_a_role_alone_runs_nothing(task, cluster, tmp_path, role):
    as_guest = Task(guest(cluster, tmp_path, "--role", role), task.name, task.workdir)
    ran = tmp_path / "ran"
    as_guest.launch(["touch", ran], status=4)
    assert not task.parts()

    task.run(f"echo ran >> {ran}", "--nodes", "n0")
    as_guest.do("restart", status=4)
    assert ran.read_text() == "ran\n"
    assert task.field("restarts") == {"n0": 0}
    is_viewer = role == "viewer"
    as_guest.do("logs", status=4 if is_viewer else 0)
    as_guest.do("stop", status=4 if is_viewer else 0)
    if not is_viewer:
        until(lambda: denials(cluster, f"may not launch task {task.name}"), "the event")


def test_a_socket_is_no_credential(task, cluster):
    arguments = task.arguments(["true"], "--detach")
    assert (
        "no credential"
        in cluster.zwerm(*arguments, via=0, status=4)["error"]["message"]
    )
    task.launch("sleep 600", "--nodes", "n0,n1")
    cluster.zwerm("task", "stop", task.name, via=0)
    assert task.field("state") == {"n0": "stopped", "n1": "running"}


def test_the_right_can_be_given_and_each_launch_is_audited(task, cluster, tmp_path):
    cluster.zwerm("cluster", "invite", "--role", "viewer", "--can-launch", status=2)
    launcher = guest(cluster, tmp_path, "--role", "operator", "--can-launch")
    options = ("--nodes", "n1", "--setup", "true", "--env", "A=1")
    Task(launcher, task.name, task.workdir).run(["echo", "a b"], *options)
    expected = (
        f"guest asked to launch task {task.name}: echo 'a b', "
        "after the setup true, with A set"
    )
    until(lambda: expected in cluster.events("command"), "the event")
    members = cluster.zwerm("cluster", "list")["members"]
    assert any(m["name"] == "guest" and m["can_launch"] for m in members)
    assert task.field("by") == {"n1": "guest"}


def test_a_node_must_allow_tasks_too(own_task, own_cluster, tmp_path):
    task, cluster = own_task, own_cluster
    task.launch("sleep 600", "--nodes", "n1")
    folder = task.folder("n1")
    # It is started again by hand, with the default settings.
    address = cluster.zwerm("nodes")["nodes"][1]["addresses"][0]
    cluster.kill(1)
    agent = [cluster.program.with_name("zwermd"), "--config", "/dev/null"]
    agent += ["--state-dir", cluster.folder / "n1", "--listen", address]
    with subprocess.Popen(agent, stderr=subprocess.DEVNULL) as by_hand:
        try:
            until(lambda: not processes_in(folder), "its task to be stopped")
            cluster.zwerm("wait", "--for", "nodes=4")
            task.reach("stopped")
            error = task.launch(["true"], "--nodes", "n0,n1", status=4)["error"]
            assert "n1 runs no tasks" in error["message"]
            task.do("restart", status=4)
            assert task.field("state") == {"n1": "stopped"}
            printed = task.run("echo ran")
            assert "a node is left out: denied: n1 runs no tasks" in printed
            assert printed.count("| ran\n") == 3
        finally:
            by_hand.terminate()


def test_the_last_releases_context_has_no_right(tmp_path, workdir):
    shutil.copy(golden.FOLDER / "stored-1/context.toml", tmp_path)
    (tmp_path / "local.json").write_text('{"version": 1, "ports": [], "set": []}')
    with Cluster(tmp_path, nodes=1) as cluster:
        address = cluster.zwerm("nodes", via=0)["nodes"][0]["addresses"][0]
        arguments = Task(cluster, "old", workdir).arguments(["true"])
        printed = cluster.text("--connect", address, *arguments, status=4)
        assert "lacks the right to launch" in printed


def test_values_of_the_environment_appear_nowhere(own_task, own_cluster, tmp_path):
    task, cluster = own_task, own_cluster
    (task.workdir / "leaky.py").write_text(
        "import os, sys, time, numpy, zwerm\n"
        "open('seen', 'w').write(str(len(os.environ['TOKEN'])))\n"
        "if os.environ['ZWERM_RESTARTS'] == '0':\n"
        "    sys.exit('no access with ' + os.environ['TOKEN'])\n"
        "averager = zwerm.Averager([numpy.zeros(1)])\n"
        "if os.environ['ZWERM_RESTARTS'] == '1':\n"
        "    raise PermissionError(os.environ['TOKEN'])\n"
        "time.sleep(600)\n"
    )
    recording = tmp_path / "recording.jsonl"
    recorder = cluster.background("record", recording)
    until(recording.exists, "the recording to start")
    line = f'{sys.executable} leaky.py --token "$TOKEN" "{SECRET}"'
    printed = cluster.text(
        *task.arguments(line, "--nodes", "n0", "--detach", "--env", "TOKEN"),
        env={**os.environ, "TOKEN": SECRET},
    )
    until(lambda: task.field("restarts") == {"n0": 2} and cluster.members(), "a member")
    assert (task.folder("n0") / "seen").read_text() == str(len(SECRET))
    assert "--token '$TOKEN'" in cluster.members()["n0"]["command"]
    assert "PermissionError: $TOKEN" in cluster.text("why")

    commands = ["why", "events", "task list", "members", "logs n0 --level debug"]
    commands += ["stack --run test", "stack --task test", "snapshot overview"]
    for command in commands:
        printed += cluster.text("--json", *command.split())
    viewer = guest(cluster, tmp_path / "viewer", "--role", "viewer")
    printed += viewer.text("snapshot", "tasks")
    assert "Its output cannot be read" in printed
    assert "after printing: no access with $TOKEN" in printed
    recorder.terminate()
    recorder.wait(LIMIT)
    assert "a-secret" not in printed
    assert "leaky.py" in recording.read_text()

    # Only the node that runs it has the value, in files that only its user can read.
    files = (path for path in cluster.folder.rglob("*") if path.is_file())
    holders = {path for path in files if b"a-secret" in path.read_bytes()}
    record = cluster.folder / "n0/tasks.json"
    own_folder = cluster.folder / "n0/tasks"
    assert {path for path in holders if own_folder not in path.parents} == {record}
    assert record.stat().st_mode & 0o077 == own_folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("flag", ["hf_secret value", "hf_secret", "=hf_secret"])
def test_a_mistyped_variable_is_not_quoted(task, flag):
    printed = task.run(["true"], "--env", flag, status=2)
    assert "--env number 1" in printed
    assert "secret" not in printed
