"""Dataset jobs on agents."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from signal import SIGKILL

import numpy as np
import pytest

import zwerm
from averaging.steps import average
from data.blocks import CASES, case, contents, output, payloads, save, texts, write
from harness import Cluster, golden, until
from harness.mounts import Mount


def start(cluster, *words):
    return cluster.zwerm("data", *words, "--detach")["job"]


def share(cluster, job):
    """Of a job on one node."""
    shares = cluster.zwerm("job", "list")["jobs"]
    return next((share for share in shares if share["id"] == job), {})


def reach(cluster, job, state):
    return until(lambda: (s := share(cluster, job)).get("state") == state and s, state)


def error(cluster, *words, status=1, **options):
    return cluster.zwerm(*words, status=status, **options)["error"]["message"]


class Held:
    """A job on n0 that reads a pipe, and so lasts as long as the test likes."""

    def __init__(self, cluster, name):
        self.pipe, self.target = (
            cluster.folder / "data" / n for n in (f"{name}.in", name)
        )
        os.mkfifo(self.pipe)
        self._end = os.open(self.pipe, os.O_RDWR)
        self.words = ["convert", self.pipe.name, name, "--node", "n0"]

    def feed(self, lines):
        os.write(self._end, b"1\n" * lines)

    def close(self):
        os.close(self._end)


@pytest.mark.quick
def test_each_node_does_its_share_under_its_own_name(cluster):
    root, lines = cluster.folder / "data", texts(500)
    save(root / "all.jsonl", [*lines, b"?"])
    words = [
        "data",
        "convert",
        "all.jsonl",
        "{node}/all",
        "--serializer",
        "json",
        "--node",
        "all",
    ]
    assert "line 501" in error(cluster, *words)
    assert len(cluster.zwerm(*words, "--dry-run")["results"]) == 4
    assert not list(root.glob("n*/all"))
    done = cluster.zwerm(*words, "--skip-bad")
    assert [(r["node"], r["records"], r["skipped"]) for r in done["results"]] == [
        (f"n{node}", 500, 1) for node in range(4)
    ]
    assert all(
        sorted(payloads(root / f"n{node}/all")) == sorted(lines) for node in range(4)
    )
    assert cluster.zwerm("wait", "--for", f"job={done['job']}") == done
    assert cluster.zwerm("job", "show", done["job"])["state"] == "done"

    job = start(cluster, "mask", "{node}/all", "data", "--node", "n1,n2")
    cluster.zwerm("job", "wait", job)
    infos = cluster.zwerm("data", "info", "{node}/all", "--node", "all")["results"]
    assert [info["records"] for info in infos] == [500, 0, 0, 500]
    listed = cluster.zwerm("data", "list", "--node", "n0")["datasets"]
    assert {"n0/all", "n3/all"} <= {dataset["path"] for dataset in listed}
    assert "ended already" in error(cluster, "job", "cancel", job, "--yes")
    assert "knows of" in error(cluster, "job", "wait", "shuffle-0")


def test_cat_of_a_node_prints_what_cat_here_does(cluster):
    folder = write(
        cluster.folder / "data/long", ["é数" * 100_000, *texts(9000)], 4 << 20
    )
    place = ["--context", cluster.folder / "context.toml", "--node", "n2"]
    assert output("cat", "long", *place) == output("cat", folder)


def test_no_path_leads_out_of_the_roots(cluster, tmp_path):
    root, outside = cluster.folder / "data", case("json", tmp_path)
    inside = shutil.copytree(outside, root / "inside")
    (root / "link").symlink_to(tmp_path)
    (root / "dangling").symlink_to(tmp_path / "new")
    for name, file in [("by-file", "data"), ("by-index", "meta.bin")]:
        (shutil.copytree(outside, root / name) / file).unlink()
        (root / name / file).symlink_to(outside / file)
    (root / "texts").mkdir()
    (root / "texts/a.jsonl").symlink_to(outside / "records.jsonl")
    before = contents(tmp_path)
    for words in [
        ["shuffle", outside, "out"],
        ["shuffle", "link/json", "out"],
        ["shuffle", "by-file", "out"],
        ["shuffle", "inside", "../out"],
        ["shuffle", "inside", "link/out"],
        ["shuffle", "inside", "out", "--scratch", "link"],
        ["convert", "texts", "out"],
        ["merge", "inside", "by-file"],
        ["mask", "by-index", "data"],
        ["info", "new/../../n0"],
        ["cat", "by-file"],
    ]:
        assert "outside the data roots" in error(
            cluster, "data", *words, "--node", "n0", status=4
        ), words
    for target in ("dangling", "dangling/out"):
        assert "error" in cluster.zwerm(
            "data", "shuffle", "inside", target, "--node", "n0", status=None
        )
    assert contents(tmp_path) == before and contents(inside) == contents(outside)
    assert not (root / "out").exists()
    assert "alone" in error(
        cluster, "data", "verify", "inside", "--node", "n1", via=0, status=4
    )


def test_the_queue_is_bounded_and_jobs_can_be_cancelled(tmp_path):
    with Cluster(tmp_path, 2, ["data.jobs=1", "data.queue=2"]) as cluster:
        case("json", tmp_path / "data")
        shuffle = ["shuffle", "json", "--node", "n0"]
        with closing(Held(cluster, "slow")) as held:
            first = start(cluster, *held.words)
            reach(cluster, first, "running")
            second, third = (start(cluster, *shuffle, name) for name in "bc")
            assert "the most it takes" in error(cluster, "data", *shuffle, "d")
            reach(cluster, second, "queued")
            assert "not ended" in error(
                cluster, "job", "wait", second, "--timeout", "1s", status=5
            )
            assert (
                "--yes"
                in cluster.zwerm("job", "cancel", second, status=2)["error"]["hint"]
            )
            assert (
                cluster.zwerm("job", "cancel", second, "--yes")["state"] == "cancelled"
            )
            (finding,) = until(lambda: cluster.findings("job_stalled", via=1))
            assert str(held.pipe) in finding["text"]
            assert (
                cluster.zwerm("job", "cancel", first, "--yes")["state"] == "cancelled"
            )
            assert cluster.zwerm("job", "wait", third)["records"] == len(
                payloads(CASES / "json")
            )
            assert "cancelled" in error(cluster, "wait", "--for", f"job={first}")
            held.feed(10)
        until(lambda: sorted(os.listdir(tmp_path / "data")) == ["c", "json", "slow.in"])


def test_a_job_outlasts_its_console_and_shows_its_progress(cluster):
    with closing(Held(cluster, "lasting")) as held:
        command = cluster.command("data", *held.words)
        with subprocess.Popen(command, stderr=subprocess.PIPE) as console:
            job = console.stderr.readline().split()[1].decode()
            console.send_signal(SIGKILL)
        reach(cluster, job, "running")
        held.feed(1_000_000)
        progress = until(
            lambda: (p := share(cluster, job)["progress"]) and p["rate"] and p
        )
        assert progress["phase"] == "reading" and 0 < progress["done"] <= 2_000_000
    assert cluster.zwerm("job", "wait", job)["records"] == 1_000_000


def test_the_history_outlasts_the_agent(tmp_path):
    with Cluster(tmp_path, 2) as cluster:
        case("json", tmp_path / "data")
        done = cluster.zwerm("data", "shuffle", "json", "mixed", "--node", "n0")
        with closing(Held(cluster, "slow")) as held:
            job = start(cluster, *held.words)
            until(lambda: list((tmp_path / "data").glob(".*.part")))
            cluster.kill(0)
            until(lambda: share(cluster, job).get("node_down"))
            assert "is down" in error(cluster, "job", "wait", job)
        cluster.revive()
        reach(cluster, job, "interrupted")
        assert until(lambda: cluster.findings("job_interrupted"))
        assert cluster.zwerm("job", "wait", done["job"]) == done
        assert "stopped before" in error(cluster, "job", "wait", job)
        held.pipe.unlink()
        save(held.pipe, [b"1"])
        cluster.zwerm("data", *held.words)
        assert sorted(os.listdir(tmp_path / "data")) == [
            "json",
            "mixed",
            "slow",
            "slow.in",
        ]


def test_a_hung_mount_stops_only_the_work_that_touches_it(tmp_path):
    cluster = Cluster(tmp_path, 2)
    with Mount("fuse", tmp_path / "data/hung") as mount:
        cluster.enter = mount.enter
        with cluster:
            case("json", tmp_path / "data")
            (tmp_path / "data/texts").mkdir()
            (tmp_path / "data/texts/a.jsonl").symlink_to(tmp_path / "data/hung/a.jsonl")
            stuck = start(cluster, "convert", "texts", "out", "--node", "n0")
            for words in (
                ["data", "verify", "hung/x", "--node", "n0"],
                ["allreduce", "--file", "hung/x", "--out", "y"],
            ):
                assert "has done nothing" in error(cluster, *words, status=5)
            arrays = [np.full(9, value, np.float32) for value in (1, 3)]
            average(cluster.attach([[array] for array in arrays]))
            assert (arrays[0] == 2).all()
            cluster.zwerm("data", "verify", "json", "--node", "n0")
            until(lambda: cluster.findings("job_stalled"))
            assert (
                cluster.zwerm("job", "cancel", stuck, "--yes")["state"] == "cancelled"
            )
            assert cluster.events("node_suspect") + cluster.events("node_down") == []


@pytest.mark.quick
def test_scatter_divides_the_records_by_weight(cluster):
    root, lines = cluster.folder / "data", texts(900)
    write(root / "whole", lines[:450])
    write(root / "whole", lines[450:], 1024, "more")
    words = ["data", "scatter", "whole", "{node}/part", "--from", "n0", "--to"]
    assert (
        "800 records"
        in cluster.zwerm(*words, "n1,n2", "--weights", "8,1", "--dry-run")["results"][
            0
        ]["text"]
    )
    for _ in range(2):
        cluster.zwerm(*words, "n1,n2", "--weights", "8,1")
        assert [payloads(root / f"n{node}/part") for node in (1, 2)] == [
            lines[:800],
            lines[800:],
        ]
    assert "exists" in error(cluster, *words, "n1,n2")
    cluster.zwerm(*words, "all", "--replace")
    assert [p for node in range(4) for p in payloads(root / f"n{node}/part")] == lines
    assert "one weight" in error(cluster, *words, "n1", "--weights", "1,2", status=2)
    (root / "whole/more").write_bytes(
        (root / "whole/more").read_bytes().replace(b"\x1f", b"\x07")
    )
    assert "offset" in error(cluster, *words, "n1", "--replace")
    assert payloads(root / "n1/part") == lines[225:450]


@pytest.mark.parametrize("fault", ["sender", "receiver", "spoilt"])
def test_a_scatter_goes_on_from_where_it_stopped(make_hosts, fault):
    cluster = make_hosts(nodes=2)
    root, lines = cluster.folder / "data", texts(20_000, 1000)
    write(root / "whole", lines, 1 << 20)
    cluster.shape(1, "16mbit")
    words = ["scatter", "whole", "part", "--from", "n0", "--to", "n1"]
    job = start(cluster, *words)

    def receiving():
        shares = cluster.zwerm("job", "list", "--node", "n1")["jobs"]
        return any(
            (p := s["progress"])
            and p["phase"] == "receiving"
            and p["left"]
            and p["done"] > 1e6
            for s in shares
        )

    until(receiving)
    cluster.kill(int(fault != "sender"))
    assert "went down" in error(cluster, "job", "wait", job)
    assert not (root / "part").exists()
    if fault == "spoilt":
        (kept,) = root.glob(".*.resume/new/*")
        kept.write_bytes(kept.read_bytes().replace(b"text", b"tixt", 1))
    cluster.shape(1, "10gbit")
    cluster.revive()
    notes = cluster.zwerm("data", *words)["results"][1]["notes"]
    assert payloads(root / "part") == lines
    assert any("went on after" in note for note in notes) == (fault != "spoilt")
    assert sorted(os.listdir(root)) == ["part", "whole"]


def test_the_built_in_trainers_read_the_shares_that_python_gives(own_cluster):
    folder = write(own_cluster.folder / "data/sums", [f"no sum {k}" for k in range(9)])
    words = ["train", "start", "--nodes", "n0,n1", "--data", "sums", "--run", "r"]
    assert "which is no sum" in error(own_cluster, *words)

    def failed():
        trainers = own_cluster.zwerm("train", "list")["trainers"]
        return [t["state"] for t in trainers] == ["failed"] * 2 and trainers

    for rank, trainer in enumerate(until(failed)):
        assert next(iter(zwerm.data.Dataset(folder, rank, 2))) in str(trainer)


def test_a_trainer_of_a_damaged_dataset_names_the_file(own_cluster):
    folder = write(own_cluster.folder / "data/sums", ["1+7=8", "2+7=9"])
    output("checksum", folder)
    (folder / "data").write_bytes((folder / "data").read_bytes().replace(b"=8", b"=7"))
    words = ["train", "start", "--nodes", "n0,n1", "--data", "sums", "--run", "r"]
    assert "sums/data is damaged at offset 0" in error(own_cluster, *words)


def test_stored_jobs_open_and_documents_keep_their_fields(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        cluster.kill(0)
        stored = golden.FOLDER / "stored-1/jobs.json"
        shutil.copy(stored, tmp_path / "n0")
        cluster.revive()
        for job in json.loads(stored.read_text())["jobs"]:
            status = job["status"]
            (shown,) = cluster.zwerm("job", "show", status["id"])["results"]
            assert (
                shown["report"] == job["report"] and shown["title"] == status["title"]
            )
            assert shown["state"] == status["state"].replace("running", "interrupted")
        case("masked", tmp_path / "data")
        golden.check_documents("data-documents.jsonl", cluster.zwerm)
        assert len(list(zwerm.data.Dataset(tmp_path / "data/mixed"))) == 57


def test_nodes_that_share_a_disk_replace_neither_the_source_nor_one_another(cluster):
    root, lines = cluster.folder / "data", texts(100)
    write(root / "kept", lines)
    words = ["--from", "n0", "--to", "n1,n2", "--replace"]
    assert "both" in error(cluster, "data", "scatter", "kept", "kept", *words)
    assert payloads(root / "kept") == lines
    for _ in range(5):
        assert "share" in error(cluster, "data", "scatter", "kept", "common", *words)
