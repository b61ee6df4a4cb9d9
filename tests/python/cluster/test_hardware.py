"""Readings of the machine. The GPU is constructed: see ``nvml.c``."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import Cluster, until


def readings(cluster):
    return cluster.zwerm("node", "show", "n0")["node"]["readings"] or {}


def test_the_machine_is_read_and_no_driver_is_no_gpu(cluster):
    read = until(lambda: (now := readings(cluster)).get("gpus") and now)
    assert read["cores"] == os.cpu_count()
    assert read["disks"][0]["total"] == os.statvfs(cluster.folder).f_blocks * (
        os.statvfs(cluster.folder).f_frsize
    )
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("this machine has a driver, so its absence was not tested")
    assert read["gpus"] == {"devices": []}
    assert "no GPU" in cluster.text("nodes")


@pytest.fixture
def with_gpu(tmp_path):
    source, library = Path(__file__).with_name("nvml.c"), tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    cluster = Cluster(tmp_path / "lab", nodes=1)
    cluster.enter = ["env", f"LD_LIBRARY_PATH={tmp_path}", f"NVML_FAULTS={tmp_path}"]
    return cluster


def test_a_drained_node_lets_go_of_the_driver_and_keeps_its_reading(with_gpu):
    def holds_driver():
        files = Path(f"/proc/{cluster.pid(0)}/fd").iterdir()
        return "/dev/full" in map(os.path.realpath, files)

    with with_gpu as cluster:
        until(holds_driver, "the driver to be opened")
        cluster.zwerm("node", "drain", "n0", "--yes")
        until(lambda: not holds_driver(), "the driver to be closed")
        (gpu,) = until(lambda: readings(cluster).get("gpus"))["devices"]
        assert gpu["uuid"] == "GPU-1"
        cluster.zwerm("node", "resume", "n0")
        until(holds_driver, "the driver to be opened again")


def test_a_gpu_is_read_through_its_faults_and_a_hung_driver(with_gpu, tmp_path):
    cluster = with_gpu

    def shows(words):
        until(lambda: words in cluster.text("why"), words)

    with cluster:
        until(lambda: readings(cluster).get("gpus"))
        facts = "97%, 61 GB of 80 GB, 71 C, 640 of 700 W, ECC 5 corrected and 0 not"
        assert facts in cluster.text("node", "show", "n0")
        assert cluster.zwerm("why")["findings"] == []
        faults = [
            ("hot", "warning: GPU 0 of n0 is slowed by heat"),
            ("ecc", "grave: GPU 0 of n0 has had 1 uncorrected ECC error"),
            ("lost", "grave: GPU 0 of n0 has had Xid 79: it has fallen off the bus"),
            ("hung", "grave: the GPU driver of n0 has not answered for"),
        ]
        for fault, words in faults:
            (tmp_path / fault).touch()
            shows(words)
        assert readings(cluster)["cores"] == os.cpu_count()
        assert any("slowed by heat" in text for text in cluster.events("hardware"))


def test_an_agent_out_of_descriptors_says_so_and_goes_on(tmp_path):
    cluster = Cluster(tmp_path, nodes=2)
    with cluster:
        pid = cluster.pid(1)
        half = len(os.listdir(f"/proc/{pid}/fd")) // 2
        subprocess.run(["prlimit", f"--pid={pid}", f"--nofile={half}:"], check=True)
        (finding,) = until(lambda: cluster.findings("descriptors_low"))
        assert finding["nodes"] == ["n1"]
        subprocess.run(["prlimit", f"--pid={pid}", "--nofile=1024:"], check=True)
        cluster.zwerm("allreduce", "--probe", "1MB")
