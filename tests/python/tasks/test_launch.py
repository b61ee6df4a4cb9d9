"""What a launch sends, what its command is given, and what becomes of its output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Cluster, peak_memory, until
from harness.golden import check_documents
from harness.terminals import Terminal
from tasks.launching import Task

ON_N0 = ("--nodes", "n0")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.quick
def test_a_script_needs_neither_the_package_nor_a_runs_name(task):
    script = """
import os, numpy, zwerm
rank = int(os.environ["ZWERM_NODE_RANK"])
values = numpy.full(1, rank, dtype="float32")
with zwerm.Averager([values], min_group_size=2) as averager:
    averager.step()
print(averager.run, rank, values[0], "/tasks/.python/" in zwerm.__file__)
"""
    printed = task.run([sys.executable, "-c", script], "--nodes", "n2,n1")
    assert f"n2 | {task.name} 0 0.5 True\n" in printed
    assert f"n1 | {task.name} 1 0.5 True\n" in printed
    assert task.field("state") == {"n1": "done", "n2": "done"}


def test_the_folder_goes_as_git_would_take_it(task, cluster):
    ignored = {"data/big": "", "a.log": "", "src/tmp": "", ".git/config": ""}
    withheld = {"venv/pyvenv.cfg": "", "secrets.env": "A=1"}
    withheld["lab.toml"] = (cluster.folder / "context.toml").read_text()
    sent = {".gitignore": "data/\n*.log\n", ".zwermignore": "!kept.log", "kept.log": ""}
    sent |= {"src/.gitignore": "tmp", "src/run.sh": "#!/bin/sh\necho ran"}
    write(task.workdir, ignored | withheld | sent)
    (task.workdir / "src/run.sh").chmod(0o755)
    (task.workdir / "empty").mkdir()
    (task.workdir / "link").symlink_to("/mnt/datasets")
    os.mkfifo(task.workdir / "pipe")

    secrets = ("--env-file", task.workdir / "secrets.env")
    printed = task.run(["./src/run.sh"], *ON_N0, *secrets)
    assert printed.endswith("ran\n")
    assert "lab.toml is not sent: it is a context" in printed
    folder = task.folder("n0")
    assert files_in(folder) == {*sent, "src", "empty", "link", "trainer.py"}
    assert os.readlink(folder / "link") == "/mnt/datasets"


def test_only_changes_are_sent_and_what_the_task_wrote_is_kept(task):
    large = os.urandom(3_000_000)
    (task.workdir / "large").write_bytes(large)
    write(task.workdir, {"old/a": "gone", "edited": "first", "config": "as sent"})
    first = task.launch("echo result > old/out; echo mine > config", "--nodes", "n0,n1")
    assert first["sent_bytes"] > 2 * len(large)
    task.reach("done")

    (task.workdir / "old/a").unlink()
    (task.workdir / "old").rmdir()
    (task.workdir / "large").rename(task.workdir / "renamed")
    write(task.workdir, {"edited": "second"})
    assert task.launch(["true"], "--nodes", "n0,n1")["sent_bytes"] == 2 * len("second")
    folder = task.folder("n1")
    expected = {"trainer.py", "renamed", "edited", "config", "old", "old/out"}
    assert files_in(folder) == expected
    assert (folder / "renamed").read_bytes() == large
    assert (folder / "edited").read_text() == "second"
    assert (folder / "config").read_text() == "as sent"
    (replaced,) = folder.parent.glob("replaced/*/config")
    assert replaced.read_text() == "mine\n"
    assert any("config had changed on this node" in line for line in task.lines("n1"))


@pytest.mark.parametrize("name", ["../../escape", "..", "a 'b' \"c\" $(d)", ".files"])
def test_odd_names_and_arguments_stay_text(cluster, workdir, name):
    words = ["a b", "it's", '"; touch pwned; "', "$(touch pwned)", "..", "", "--json"]
    odd_file = "a 'b' \"c\"/.. d"
    write(workdir, {odd_file: "text"})
    task = Task(cluster, name, workdir)
    script = (
        "import json, os, sys; print(json.dumps([os.getenv('ZWERM_RUN'), *sys.argv]))"
    )
    printed = task.run([sys.executable, "-c", script, *words], *ON_N0)
    assert json.loads(printed.splitlines()[-1]) == [name, "-c", *words]
    folder = task.folder("n0")
    assert folder.resolve().parent.parent == cluster.folder.resolve() / "n0/tasks"
    assert files_in(folder) == {"trainer.py", odd_file, os.path.dirname(odd_file)}
    task.do("remove", "--yes")
    assert not folder.parent.exists()
    assert not task.parts()


def test_nothing_is_written_or_deleted_through_a_link(task, tmp_path):
    write(tmp_path, {"same": "text"})
    write(task.workdir, {"out/same": "text"})
    task.run(f"rm -r out; ln -s {tmp_path} out", *ON_N0)
    (task.workdir / "out/same").rename(task.workdir / "out/new")
    task.run(["true"], *ON_N0)
    assert files_in(tmp_path) == {"same"}
    assert files_in(task.folder("n0") / "out") == {"new"}


def test_a_folder_that_is_too_large_or_a_whole_home_is_refused(task, cluster):
    with (task.workdir / "model.bin").open("wb") as sparse:
        sparse.truncate(1_000_000_001)
    error = task.launch(["true"], status=2)["error"]
    assert "has over 1.0 GB" in error["message"]
    assert "the largest are model.bin" in error["hint"]
    (task.workdir / "model.bin").unlink()
    at_home = {**os.environ, "HOME": str(task.workdir)}
    assert "your whole home" in task.run(["true"], status=2, env=at_home)
    error = task.launch(["echo", "x" * 99_997], status=2)["error"]
    assert "over 100000 bytes" in error["message"]
    assert not task.parts()
    assert task.run(["echo", "x" * 99_996], *ON_N0).count("x") >= 99_996


def test_the_setup_runs_once_and_its_failure_is_final(task):
    setup = ("--setup", "echo once >> count")
    printed = task.run("cat count; test $ZWERM_RESTARTS = 1", *ON_N0, *setup)
    assert printed.count("once\n") == 2

    setup = ("--setup", "echo no such package; exit 3")
    printed = task.run("touch started", *ON_N0, *setup, status=1)
    assert "its setup exited with status 3, after printing: no such package" in printed
    assert task.field("restarts") == {"n0": 0}
    assert not (task.folder("n0") / "started").exists()


def test_a_launch_that_one_node_cannot_start_runs_nowhere(task):
    script = "printf '#!/bin/sh\\nsleep 600' > run; chmod +x run"
    task.run(script, *ON_N0)
    error = task.launch(["./run"], "--nodes", "n0,n1", status=1)["error"]
    assert "on n1: it could not be started: ./run: No such file" in error["message"]
    assert task.field("state")["n0"] == "stopped"
    task.reach("stopped")
    assert "could not be started" in task.field("error")["n1"]

    task.launch(["./run"], *ON_N0)
    error = task.launch(["true"], "--nodes", "n0,n2", status=1)["error"]
    assert "is running on n0" in error["message"]
    assert "n2" not in task.parts()


def test_gpus_are_leased(tmp_path, workdir):
    source = Path(__file__).parents[1] / "cluster/nvml.c"
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    cluster = Cluster(tmp_path / "lab", nodes=1)
    cluster.enter = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"NVML_FAULTS={tmp_path}"]
    cluster.enter.append(f"LD_LIBRARY_PATH={tmp_path}")
    show = "echo sees=$CUDA_VISIBLE_DEVICES."
    with cluster:
        first, second = (Task(cluster, name, workdir) for name in ("first", "second"))
        first.launch(f"{show}; sleep 600")
        first.await_line("n0", "sees=GPU-1.")
        assert first.field("gpus") == {"n0": [0]}
        assert "n0 has 0 free of 1 GPU" in second.run(show, status=1)
        assert "sees=.\n" in second.run(show, "--gpus", "0")
        first.do("stop")
        assert "and the task needs 2" in second.run(show, "--gpus", "2", status=1)
        second.launch("sleep 600", "--gpus", "1")
        assert "0 free" in first.do("restart", status=1)["error"]["message"]


def test_a_node_keeps_64_tasks(tmp_path, workdir):
    with Cluster(tmp_path, nodes=1) as cluster:
        tasks = [Task(cluster, f"t{number}", workdir) for number in range(65)]
        for task in tasks[:64]:
            task.run(["true"])
        assert "keeps 64 tasks already" in tasks[64].run(["true"], status=1)
        tasks[0].run(["true"])
        tasks[0].do("remove", "--yes")
        tasks[64].run(["true"])


@pytest.mark.parametrize(
    "flood",
    ["yes $(seq -s, 99)", "tr '\\0' x < /dev/zero"],
    ids=["lines", "one line"],
)
def test_endless_output_fills_neither_disk_nor_memory(own_task, own_cluster, flood):
    task = own_task
    task.launch(flood, *ON_N0)
    stalled = own_cluster.background("task", "logs", task.name, "--follow")
    assert stalled.stdout.readline()
    log = task.folder("n0").parent / "log"

    def written():
        return max(int(path.stem) for path in log.iterdir())

    until(lambda: written() > 500e6, "half a gigabyte of output")
    keeper = json.loads((log.parent / "keeper.json").read_text())["keeper_pid"]
    for pid in (keeper, own_cluster.pid(0), stalled.pid):
        assert peak_memory(pid) < 100e6
    task.do("stop")
    assert sum(path.stat().st_size for path in log.iterdir()) <= 16e6
    printed = own_cluster.text("task", "logs", task.name)
    assert "n0 no longer keeps" in printed
    assert printed.endswith("zwerm: it was stopped\n")


def test_progress_bars_colours_and_unfinished_lines(task):
    bar = "for i in $(seq 5000); do printf '\\r%s%%' $i; done; echo"
    script = f"{bar}; printf '\\033[32mgreen\\033[0m \\377\\nloading'; sleep 600"
    task.launch(script, *ON_N0)
    task.await_line("n0", "loading")
    lines = task.lines("n0")
    assert len(lines) < 10
    assert lines[-3:] == ["5000%", "green \ufffd", "loading"]
    assert task.do("logs", "--tail", "1")["lines"] == [
        {"node": "n0", "text": "loading"}
    ]


def test_the_documents_keep_their_fields(own_task, own_cluster):
    own_task.launch("echo hello; sleep 600", *ON_N0)
    own_task.await_line("n0", "hello")
    check_documents("task-documents.jsonl", own_cluster.zwerm)


def test_the_view_follows_output_and_its_keys_steer(own_task, own_cluster, tmp_path):
    task = own_task
    ticks = "while echo tick of $ZWERM_NODE in life $ZWERM_RESTARTS; do sleep 0.2; done"
    task.launch(ticks, "--nodes", "n0,n1")
    task.await_line("n0", "life 0")
    assert "tick of n0" in own_cluster.text("snapshot", "tasks")
    command = own_cluster.command()
    with Terminal(command, size=(100, 30), XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.shows("task test runs on 2 of 2 nodes")
        terminal.press("Tj")
        terminal.shows("tick of n1 in life 0")
        terminal.press("r")
        terminal.shows("Restart task test on n1?")
        terminal.press("y")
        terminal.shows("task test is running on n1", "Done.")
        terminal.press("\r")
        terminal.shows("tick of n1 in life 1")
        terminal.press("b")
        terminal.shows("n1, pid", "It is", "Done.")
        terminal.press("\re")
        terminal.shows("has no member in a run")
        terminal.press("s")
        terminal.shows("Stop task test on n0 and n1?")
        terminal.press("y")
        terminal.shows("task test is stopped on n0", "Done.")
        terminal.press("\r:launch --name b --env A=secret\r")
        terminal.shows("error:")
    assert task.field("restarts") == {"n0": 0, "n1": 1}
    assert "secret" not in (tmp_path / "zwerm/console.history").read_text()
