"""What was acknowledged is on disk, and a damaged file is kept and reported."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import LIMIT, Cluster, golden, program, until
from harness.mounts import Mount
from serving.models import Tiny
from stores.clients import Store
from tasks.launching import store_host_list

# Commands that keep nothing in a state folder or beside a context. Those that write
# where their user says are tested on a full disk with their own kind.
KEEPS_NOTHING = {
    *("status", "why", "doctor", "nodes", "heat", "members", "events", "logs"),
    *("wait", "watch", "snapshot", "record", "replay", "completions", "man"),
    *("script", "demo", "generate", "evict", "local up", "local down", "node show"),
    *("step list", "step trigger", "step cancel", "step set", "graph show"),
    *("train list", "train save", "serve status", "serve rebalance", "serve plan"),
    *("job list", "job show", "job cancel", "store list", "store show", "store get"),
    *("data info", "data cat", "data list", "job wait", "graph list", "cluster list"),
    *("stack", "task list", "task logs"),
}


def commands(*path):
    """Every command under that one, by the program's own help."""
    text = subprocess.check_output([program(), *path, "--help"], text=True)
    listing = re.search(r"^Commands:\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL)
    if not listing:
        return [" ".join(path)]
    names = set(re.findall(r"^  (\S+)", listing[1], re.MULTILINE)) - {"help"}
    return [leaf for name in sorted(names) for leaf in commands(*path, name)]


@dataclass
class Change:
    words: str
    holds: Any
    """Whether the cluster shows the change."""
    before: str = ""
    """A command that it needs, given while there is room."""


def has_job(kind):
    return lambda c: any(
        job["id"].startswith(kind) for job in c.zwerm("job", "list")["jobs"]
    )


def node(cluster, name):
    nodes = cluster.zwerm("nodes")["nodes"]
    return next((found for found in nodes if found["name"] == name), None)


def stores(cluster):
    return [store["name"] for store in cluster.zwerm("store", "list")["stores"]]


def has_key(cluster):
    return "error" not in cluster.zwerm("store", "get", "kept", "k", status=None)


def model(cluster):
    models = cluster.zwerm("serve", "status")["models"]
    return models[0] if models else {"servers": [], "endpoints": []}


def is_training(cluster):
    return any(t["state"] != "stopped" for t in cluster.training()["trainers"])


def past_runs(cluster):
    return cluster.zwerm("train", "list", "--all")["runs"]


def has_star(cluster):
    return "star" in json.dumps(cluster.zwerm("graph", "list"))


def is_ada_revoked(cluster):
    ada = ["--context", cluster.folder / "ada.toml"]
    done = subprocess.run(
        [*cluster.enter, program(), *ada, "nodes"], capture_output=True, check=False
    )
    return done.returncode == 4


def task_states(cluster):
    return [task["state"] for task in cluster.zwerm("task", "list")["tasks"]]


DATA = "--node n0 --detach"
# In an order in which each leaves what the next needs.
CHANGES = {
    "cluster revoke": Change("ada", is_ada_revoked),
    "node drain": Change("n0", lambda c: node(c, "n0")["drained"]),
    "node resume": Change("n0", lambda c: not node(c, "n0")["drained"]),
    "node forget": Change("n1", lambda c: node(c, "n1") is None),
    "graph set": Change("--run test --kind star", has_star),
    "graph clear": Change("--run test", lambda c: not has_star(c)),
    "store open": Change("kept --home n0", lambda c: stores(c) == ["kept"]),
    "store set": Change(f"kept k {'x' * 8192}", has_key),
    "store reset": Change("kept", lambda c: not has_key(c)),
    "store close": Change("kept", lambda c: not stores(c)),
    "allreduce": Change("--file in --out mean --detach", has_job("file")),
    "data convert": Change(f"in.jsonl a {DATA}", has_job("convert")),
    "data shuffle": Change(f"set b {DATA}", has_job("shuffle")),
    "data merge": Change(f"set c {DATA}", has_job("merge")),
    "data scatter": Change("set d --from n0 --to n0 --detach", has_job("scatter")),
    "data verify": Change(f"set {DATA}", has_job("verify")),
    "data mask": Change(f"set data {DATA}", has_job("mask")),
    "data unmask": Change(f"set data {DATA}", has_job("unmask")),
    "data compact": Change(f"set {DATA}", has_job("compact")),
    "data checksum": Change(f"set {DATA}", has_job("checksum")),
    "train forget": Change("test", lambda c: not past_runs(c)),
    "train start": Change("--run test", is_training),
    "train stop": Change("--run test", lambda c: not is_training(c)),
    "serve start": Change("tiny --detach", lambda c: model(c)["servers"]),
    "serve http": Change(
        "tiny --node n0 --listen 127.0.0.1:0", lambda c: model(c)["endpoints"]
    ),
    "serve drain": Change("tiny", lambda c: not model(c)["servers"]),
    "serve stop": Change(
        "tiny", lambda c: not model(c)["servers"], "serve start tiny --detach"
    ),
    "launch": Change("--name idle --workdir {project} --detach sleep 600", task_states),
    "task stop": Change("idle", lambda c: task_states(c) == ["stopped"]),
    "task restart": Change("idle", lambda c: task_states(c) == ["running"]),
    "task remove": Change("idle", lambda c: not task_states(c), "task stop idle"),
}
OF_CONTEXTS = {"cluster init", "cluster invite", "cluster join", "up", "down"}


@pytest.mark.quick
def test_every_command_is_either_tried_on_a_full_disk_or_keeps_nothing():
    assert set(commands()) == {*CHANGES, *OF_CONTEXTS, *KEEPS_NOTHING}


@pytest.fixture
def small_disk(tmp_path):
    """The state folder of n0 is on a disk of its own."""
    with Mount("tmpfs", tmp_path / "n0", "size=2m,mode=700") as disk:
        yield disk


def kill(cluster, disk):
    pid = (disk.inside / "agent.pid").read_text()
    (cluster.folder / "n0/agent.pid").write_text(pid)
    cluster.kill(0)


def launch_alone(cluster):
    """`local up` would start the node that was forgotten too."""
    port = json.loads((cluster.folder / "local.json").read_text())["ports"][0]
    agent = subprocess.Popen(
        [
            *(*cluster.enter, program().with_name("zwermd")),
            *("--state-dir", cluster.folder / "n0", "--listen", f"127.0.0.1:{port}"),
            *("--set", f"data.roots={cluster.folder / 'data'}"),
            *("--set", "tasks.enabled=true"),
        ],
        stderr=subprocess.DEVNULL,
    )
    cluster._scripts.append(agent)
    return agent


def start_alone(cluster):
    agent = launch_alone(cluster)
    cluster.zwerm("wait", "--for", "nodes=1", "--timeout", f"{LIMIT}s")
    return agent


def test_on_a_full_disk_a_command_fails_clearly_or_its_change_holds(
    tmp_path, small_disk
):
    cluster = Cluster(tmp_path, 2)
    cluster.enter = small_disk.enter
    with cluster:
        data = cluster.folder / "data"
        Tiny(cluster)
        save_file({"w": np.ones(4, np.float32)}, data / "in")
        (data / "in.jsonl").write_text('{"a": 1}\n')
        cluster.zwerm("data", "convert", data / "in.jsonl", data / "set")
        token = cluster.zwerm("cluster", "invite", "--role", "operator")["token"]
        ada = ["--context", tmp_path / "ada.toml", "cluster", "join", token]
        subprocess.run([program(), *ada, "--name", "ada"], check=True)
        cluster.kill(1)
        kill(cluster, small_disk)
        shutil.copytree(golden.FOLDER / "kept-1", small_disk.inside, dirs_exist_ok=True)
        agent = start_alone(cluster)
        (tmp_path / "project").mkdir()
        (tmp_path / "project/train.py").write_text("pass\n")

        def crash():
            nonlocal agent
            agent.kill()
            agent.wait()
            agent = start_alone(cluster)

        for command, change in CHANGES.items():
            arguments = change.words.format(project=tmp_path / "project")
            words = [*command.split(), "--yes", *arguments.split()]
            if change.before:
                cluster.zwerm(*change.before.split())
            if command == "node forget":
                until(lambda: node(cluster, "n1")["state"] == "down")
            assert not change.holds(cluster), command
            filler = small_disk.fill()
            error = cluster.zwerm(*words, status=None).get("error")
            assert not error or "No space left" in error["message"], (command, error)
            if error:
                agent.kill()
                agent.wait()
            filler.unlink()
            if error:
                agent = start_alone(cluster)
                assert not change.holds(cluster), command
                cluster.zwerm(*words)
            crash()
            until(lambda change=change: change.holds(cluster), f"{command} to hold")


def test_a_context_on_a_full_disk_gives_out_nothing_that_it_has_not_kept(tmp_path):
    with Mount("tmpfs", tmp_path / "home", "size=64k") as disk:

        def run(context, *words):
            where = ["--context", tmp_path / "home" / context]
            command = [*disk.enter, program(), *where, "cluster", *words]
            return subprocess.run(command, capture_output=True, text=True, check=False)

        init = ("init", "lab", "--address", "127.0.0.1:1")
        run("own.toml", *init).check_returncode()
        shutil.copy(disk.inside / "own.toml", disk.inside / "copy.toml")
        token = run("copy.toml", "invite", "--role", "viewer").stdout.strip()
        disk.fill()
        for done in [
            run("new.toml", *init),
            run("own.toml", "invite", "--role", "viewer"),
            run("new.toml", "join", token),
        ]:
            assert (done.returncode, done.stdout) == (1, "")
            assert "No space left" in done.stderr
        assert not (disk.inside / "new.toml").exists()


def test_up_and_down_on_a_full_disk_fail_clearly_and_keep_the_list_of_hosts(tmp_path):
    with Mount("tmpfs", tmp_path / "home", "size=64k") as disk:
        console = Cluster(tmp_path / "home")
        console.enter = disk.enter
        console.zwerm("cluster", "init", "lab", "--address", "127.0.0.1:2")
        listed = store_host_list(console, disk.inside)
        before = listed.read_text()
        disk.fill()
        for words in (["up", "gpu1"], ["down", "gpu1", "--force"]):
            error = console.zwerm(*words, status=1)["error"]
            assert "No space left" in error["message"]
        assert listed.read_text() == before


def test_an_agent_starts_on_a_full_disk_and_stores_what_it_has_heard_once_there_is_room(
    tmp_path, small_disk
):
    cluster = Cluster(tmp_path, 2)
    cluster.enter = small_disk.enter
    with cluster:
        for incarnation in (2, 3):
            kill(cluster, small_disk)
            filler = small_disk.fill()
            cluster.revive()
            assert node(cluster, "n0")["incarnation"] == incarnation
            cluster.zwerm("node", "drain", "n1", "--detach", via=1)
            until(lambda: "records.json" in str(cluster.findings("state_unsaved", 1)))
            assert not cluster.zwerm("status", status=3)["healthy"]
            filler.unlink()
            until(lambda: not cluster.findings("state_unsaved", 1))
            cluster.zwerm("node", "resume", "n1", via=1)
        cluster.zwerm("node", "drain", "n1", "--detach", via=1)
        records = (small_disk.inside / "records.json").read_bytes
        until(lambda: records() == (tmp_path / "n1/records.json").read_bytes())


@pytest.mark.parametrize("contents", [b"", b'{"version": 1, "jobs": 7, "peers"'])
def test_an_agent_starts_without_damaged_files_keeps_them_and_says_so(
    tmp_path, contents
):
    names = ["jobs", "peers", "serving", "stores", "training"]
    with Cluster(tmp_path, 2) as cluster:
        cluster.kill(1)
        for name in names:
            (tmp_path / f"n1/{name}.json").write_bytes(contents)
        for _ in range(2):
            cluster.revive()
            until(lambda: len(cluster.findings("state_damaged")) == len(names))
            cluster.kill(1)
        cluster.revive()
        cluster.zwerm("allreduce", "--probe", "1kB")
        for name in names:
            (kept,) = tmp_path.glob(f"n1/{name}.json.damaged-*")
            assert kept.read_bytes() == contents
            assert str(kept) in str(cluster.findings("state_damaged"))
            kept.unlink()
        until(lambda: not cluster.findings("state_damaged"))


def test_a_flipped_bit_does_not_open_an_endpoint_without_its_key(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        tiny = Tiny(cluster)
        tiny.start("n0")
        (tmp_path / "key").write_text("secret")
        key = ["--api-key-file", tmp_path / "key"]
        tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0", *key)
        cluster.kill(0)
        path = tmp_path / "n0/serving.json"
        path.write_text(path.read_text().replace('"key"', '"kex"'))
        cluster.revive()
        assert (
            "serving.json"
            in until(lambda: cluster.findings("state_damaged"))[0]["text"]
        )
        assert not model(cluster)["endpoints"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_lost_records_admit_nobody_until_a_peer_has_supplied_them(tmp_path, is_deleted):
    with Cluster(tmp_path, 2) as cluster:
        cluster.graph("set", "--kind", "star")
        path = tmp_path / "n0/records.json"
        until(lambda: path.read_bytes() == (tmp_path / "n1/records.json").read_bytes())
        cluster.kill(1)
        cluster.kill(0)
        path.unlink() if is_deleted else path.write_bytes(b"")
        launch_alone(cluster)
        until(lambda: "damaged" in str(cluster.zwerm("nodes", status=None)))
        assert cluster.findings("state_damaged")[0]["severity"] == "grave"
        cluster.revive()
        assert has_star(cluster)
        until(lambda: path.read_bytes() == (tmp_path / "n1/records.json").read_bytes())
        until(lambda: cluster.zwerm("status", status=None)["healthy"])


def test_a_damaged_key_is_not_replaced_and_the_error_gives_the_remedy(tmp_path):
    (tmp_path / "identity.json").write_text("{")
    command = [program().with_name("zwermd"), "--state-dir", tmp_path]
    done = subprocess.run(
        [*command, "--listen", "127.0.0.1:0"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and "identity.json is damaged" in done.stderr
    assert "node forget" in done.stderr
    assert (tmp_path / "identity.json").read_text() == "{"


def flip_a_bit(journal):
    data = bytearray(journal.read_bytes())
    data[20] ^= 1
    journal.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda journal: journal.write_bytes(b""),
        lambda journal: journal.unlink(),
        lambda journal: shutil.rmtree(journal.parents[1]),
        flip_a_bit,
        lambda journal: [
            f.write_bytes(b"") for f in (journal, journal.parent / "synced")
        ],
    ],
    ids=["emptied", "deleted", "all deleted", "a flipped bit", "with its count"],
)
def test_a_store_that_has_lost_keys_is_a_grave_finding_until_it_is_reset(
    tmp_path, damage
):
    with Cluster(tmp_path, 1) as cluster:
        store = Store(cluster)
        client = store.torch(0)
        client.set("k", "v")
        assert client.get("k") == b"v"
        cluster.kill(0)
        (journal,) = store.folder().glob("journal-*")
        damage(journal)
        left = journal.read_bytes() if journal.exists() else None
        cluster.revive()
        (finding,) = until(lambda: cluster.findings("store_unavailable"))
        assert finding["severity"] == "grave" and "journal" in finding["text"]
        assert "journal" in store("get", "k", status=1)["error"]["message"]
        store("reset", "--yes")
        until(lambda: not cluster.findings("store_unavailable"))
        store("set", "k", "new")
        if left is not None:
            (kept,) = store.folder().glob(f"damaged-*/{journal.name}")
            assert kept.read_bytes() == left


def test_a_file_that_exists_is_replaced_only_after_a_yes(cluster, tmp_path):
    data = cluster.folder / "data"
    save_file({"w": np.ones(4, np.float32)}, data / "ones")
    (data / "thesis").write_text("precious")
    words = ["allreduce", "--file", "ones", "--out", "thesis"]
    error = cluster.zwerm(*words, status=2)["error"]
    assert "thesis exists" in error["message"] and "--yes" in error["hint"]
    assert "--yes" in str(cluster.zwerm("record", data / "thesis", status=2))
    assert (data / "thesis").read_text() == "precious"
    cluster.zwerm(*words, "--yes")
    assert (load_file(data / "thesis")["w"] == 1).all()
