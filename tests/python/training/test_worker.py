"""The built-in trainer, as an operator runs it."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from safetensors import safe_open

from harness import LIMIT, Cluster, golden, until

DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { uuid[15] = 1 + device; return 0; }
int cuDeviceGetName(char *name, int room, int device) { *name = 'X'; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { return 0; }
int cuGetErrorString(int status, const char **text) { *text = "mismatch"; return 0; }
"""


def trainers(cluster):
    return {each["node"]: each for each in cluster.training()["trainers"]}


def latest_round(cluster):
    return max((run["round"] for run in cluster.training()["runs"]), default=0)


def saved_round(folder):
    with safe_open(folder / "model.safetensors", "pt") as weights:
        return json.loads(weights.metadata()["zwerm"])["round"]


def test_it_learns_to_add_through_a_crash_and_transformers_opens_its_work(own_cluster):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cluster, run = own_cluster, ["--run", own_cluster.run]
    cluster.zwerm("train", "start", *run, "--nodes", "n0,n1", "--sync-every", "300ms")
    until(lambda: latest_round(cluster) >= 3)
    os.kill(trainers(cluster)["n1"]["pid"], signal.SIGKILL)
    until(lambda: trainers(cluster)["n1"]["restarts"] == 1)
    assert "SIGKILL" in cluster.events("worker_failed")[0]

    def better_than(best):
        words = trainers(cluster)["n1"]["text"].split()
        percent = int(words[5].rstrip("%")) if "2" in words[3:4] else 0
        return percent > best and percent

    best = 0
    while best < 90:
        best = until(lambda best=best: better_than(best), f"over {best}% to be right")
    stopped = cluster.zwerm("train", "stop", *run)["trainers"]
    assert [each["state"] for each in stopped] == ["stopped"] * 2

    folder = cluster.folder / "data/n1" / cluster.run
    last = saved_round(folder)
    rounds = ["--rounds", str(last + 8), "--sync-every", "300ms"]
    cluster.zwerm("train", "start", *run, "--nodes", "n1,n2", *rounds)
    until(lambda: all(trainers(cluster)[n]["state"] == "done" for n in ("n1", "n2")))
    assert any(f"starts from round {last}" in text for text in cluster.events("worker"))
    files = [folder.parents[1] / n / cluster.run for n in ("n1", "n2")]
    assert [saved_round(each) for each in files] == [last + 8] * 2

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sums = [divmod(number, 100) for number in range(0, 10_000, 7)]
    asked = tokenizer([f"{a:02}+{b:02}=" for a, b in sums], return_tensors="pt")
    lines = tokenizer.batch_decode(model.generate(**asked, max_new_tokens=4))
    right = [f"{a:02}+{b:02}={a + b:03}\n" for a, b in sums]
    # Accuracy swings from round to round, so it is compared with that of the same one.
    words = trainers(cluster)["n1"]["text"].split()
    assert int(words[1]) == last + 8
    said = int(words[5].rstrip("%"))
    assert 100 * len(set(lines) & set(right)) / len(sums) == pytest.approx(said, abs=12)

    with (
        safe_open(files[0] / "model.safetensors", "pt") as one,
        safe_open(files[1] / "model.safetensors", "pt") as other,
    ):
        assert one.get_tensor("lm_head.weight").equal(
            other.get_tensor("lm_head.weight")
        )


@pytest.mark.quick
def test_a_stored_trainer_resumes_with_its_agent(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        cluster.kill(0)
        shutil.copy(golden.FOLDER / "stored-1/training.json", tmp_path / "n0")
        cluster.revive()
        until(lambda: latest_round(cluster) > 0, "a round")


def test_another_model_is_never_overwritten(cluster):
    folder = cluster.folder / "data/precious"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    start = ["train", "start", "--run", cluster.run, "--nodes", "n0", "--out"]
    error = cluster.zwerm(*start, "precious", status=1)["error"]["message"]
    assert "did not write" in error
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert "outside the data roots" in str(cluster.zwerm(*start, "../x", status=4))


def test_it_stays_out_of_a_scripts_run(cluster):
    cluster.attach([[np.zeros(3)]])
    refusal = cluster.zwerm("train", "start", "--run", cluster.run, status=1)
    assert "in use by a script on n0" in refusal["error"]["message"]


def test_a_worker_that_cannot_run_is_named(tmp_path):
    program = tmp_path / "worker"
    with Cluster(tmp_path, 1, [f"worker.program={program}"]) as cluster:
        start = ["train", "start", "--run", cluster.run]
        assert "n0 has no worker" in str(cluster.zwerm(*start, status=1))
        program.write_text("#!/bin/sh\necho libtorch_cpu.so: not found >&2; exit 127")
        program.chmod(0o755)
        assert "libtorch_cpu.so: not found" in str(cluster.zwerm(*start, status=1))
        assert len(cluster.findings("worker_failed")) == 1


@pytest.mark.parametrize(
    ("status", "version", "words"),
    [
        (0, 12020, "too old: it supports CUDA 12.2, and this libtorch needs 13.0"),
        (803, 13020, "does not start: mismatch (CUDA error 803)"),
        # The driver lists two GPUs, and each fails on its own.
        (0, 13000, "; cuda:1 (X, GPU-00000000-0000-0000-0000-000000000002): "),
    ],
)
def test_a_gpu_that_cannot_be_used_is_reported(
    tmp_path, monkeypatch, status, version, words
):
    compile_driver = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    defines = [f"-DSTATUS={status}", f"-DVERSION={version}"]
    subprocess.run(
        compile_driver + defines, input=DRIVER, text=True, check=True, timeout=LIMIT
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with Cluster(tmp_path, 1) as cluster:
        started = cluster.zwerm("train", "start", "--run", cluster.run)["trainers"]
        assert [each["device"] for each in started] == ["cpu"]
        (finding,) = cluster.findings("gpu_unusable")
        assert words in finding["text"]
