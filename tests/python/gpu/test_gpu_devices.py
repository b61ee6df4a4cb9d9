"""What the worker and the agent find of the machine's GPUs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from gpu.device import IS_GPU, needs_gpu
from harness import Cluster, program, until

MIB = 1 << 20


def nvidia_smi(*fields):
    query = [f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    return [dict(zip(fields, line.split(", "), strict=True)) for line in lines]


def gpus(cluster):
    readings = cluster.zwerm("node", "show", "n0")["node"]["readings"] or {}
    return readings.get("gpus") or {"devices": []}


def test_the_worker_can_use_every_device_that_torch_sees():
    printed = subprocess.check_output([program().with_name("zwerm-torch"), "devices"])
    found = json.loads(printed)
    if not IS_GPU:
        assert found["usable"] == ["cpu"]
        return
    assert not found.get("trouble")
    count = torch.cuda.device_count()
    uuids = {f"GPU-{torch.cuda.get_device_properties(k).uuid}" for k in range(count)}
    assert {found["uuids"][name] for name in found["usable"]} == uuids


def test_the_built_in_trainer_learns_on_the_device(tmp_path):
    with Cluster(tmp_path, 2) as cluster:
        run = ["--run", cluster.run, "--sync-every", "300ms"]
        started = cluster.zwerm("train", "start", *run)["trainers"]
        assert all(each["device"].startswith("cuda") == IS_GPU for each in started)

        def loss():
            losses = [run.get("loss") for run in cluster.training()["runs"]]
            return losses and losses[0]

        first = until(loss, "a loss")
        until(lambda: loss() < 0.9 * first, "the loss to fall")
        assert not cluster.events("worker_failed")


@needs_gpu
def test_readings_are_those_of_nvidia_smi(tmp_path):
    fields = ["index", "uuid", "name", "driver_version", "memory.total", "memory.used"]
    ballast = torch.ones(1024 * MIB, dtype=torch.uint8, device="cuda")
    with Cluster(tmp_path, 1) as cluster:
        ours = until(lambda: (read := gpus(cluster))["devices"] and read, "a reading")
        theirs = nvidia_smi(*fields, "temperature.gpu", "enforced.power.limit")
        assert not cluster.findings("gpu_fault")
    assert max(gpu["memory_used"] for gpu in ours["devices"]) > ballast.nbytes
    for gpu, row in zip(ours["devices"], theirs, strict=True):
        named = [str(gpu["index"]), gpu["uuid"], gpu["name"], ours["driver"]]
        assert named == [row[field] for field in fields[:4]]
        for key, field, unit, tolerance in [
            ("memory_total", "memory.total", MIB, 1),
            ("memory_used", "memory.used", MIB, 256),
            ("celsius", "temperature.gpu", 1, 10),
            ("watts_limit", "enforced.power.limit", 1, 1),
        ]:
            if "N/A" not in row[field]:
                expected = pytest.approx(float(row[field]), abs=tolerance)
                assert gpu[key] / unit == expected, key


@needs_gpu
def test_a_drained_agent_lets_go_of_the_driver(tmp_path):
    with Cluster(tmp_path, 1) as cluster:

        def holds_driver():
            files = map(os.path.realpath, Path(f"/proc/{cluster.pid(0)}/fd").iterdir())
            return any(file.startswith("/dev/nvidia") for file in files)

        until(holds_driver, "the agent to open the driver")
        cluster.zwerm("node", "drain", "n0", "--yes")
        until(lambda: not holds_driver(), "the agent to close the driver")
        cluster.zwerm("node", "resume", "n0")
        until(holds_driver, "the agent to open the driver again")
