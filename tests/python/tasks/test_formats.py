"""What was stored of tasks and hosts still opens."""

import json
import shutil
import subprocess

from harness import LIMIT, Cluster, golden, program
from tasks.launching import Task, store_host_list

STORED = golden.FOLDER / "tasks-1"


def test_stored_tasks_are_taken_up(tmp_path):
    for name in ("ended", "waiting"):
        (tmp_path / "n0/tasks" / name / "work").mkdir(parents=True)
    shutil.copy(STORED / "tasks.json", tmp_path / "n0")
    shutil.copy(STORED / "keeper.json", tmp_path / "n0/tasks/ended")
    with Cluster(tmp_path, nodes=1) as cluster:
        ended, failed, waiting = (
            Task(cluster, name, None) for name in ("ended", "failed", "waiting")
        )
        ended.reach("done")
        waiting.reach("done")
        assert ended.field("restarts") == {"n0": 2}
        assert failed.field("error") == {"n0": "KeyError: 'text'"}
        assert waiting.lines("n0") == ["hello there"]


def test_a_stored_list_of_hosts_is_read(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.zwerm("cluster", "init", "lab", "--address", "127.0.0.1:2")
    store_host_list(cluster, tmp_path)
    assert cluster.zwerm("down", status=None)["error"]["message"].startswith("gpu1: ")


def test_a_hosts_stored_settings_outlast_its_tunnels(tmp_path):
    folder = tmp_path / "gpu1.2vKXdY7H"
    folder.mkdir()
    shutil.copy(STORED / "host.json", folder)
    stop = [program().with_name("zwermd"), "host", "stop", folder]
    at_home = {"HOME": str(tmp_path), "PATH": ""}
    subprocess.run(stop, env=at_home, check=True, timeout=LIMIT)
    stored = json.loads((STORED / "host.json").read_text())
    assert json.loads((folder / "host.json").read_text()) == {**stored, "tunnels": []}
