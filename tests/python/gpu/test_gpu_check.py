"""The runner of the GPU check. Its parts are the tests in ``gpu``."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import LIMIT, ROOT, program

PACK = ROOT / "tests/gpu-check/pack.sh"
STUCK = """
import os, threading
from pathlib import Path
from harness import Cluster

def test_stuck(tmp_path, figure):
    figure("so far", "s", 1, "its peer", 2)
    cluster = Cluster(tmp_path, 1)
    cluster.revive()
    Path(os.environ["PID_FILE"]).write_text(str(cluster.pid(0)))
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    subprocess.run([PACK, program().parent, folder], check=True)
    return folder


def run(folder, *arguments, **variables):
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": ""} | variables
    return subprocess.run(
        ["./run", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=5 * LIMIT,
        check=False,
    )


def test_it_says_why_it_cannot_start(unpacked):
    for arguments, words in [([], "there is no GPU"), (["fast"], "no part 'fast'")]:
        done = run(unpacked, *arguments, CUDA_VISIBLE_DEVICES="")
        assert done.returncode == 2 and words in done.stderr


def test_it_goes_on_after_a_part_that_fails(unpacked):
    broken = unpacked / "gpu-check/tests/python/gpu/test_gpu_memory.py"
    broken.write_text("def test_sum():\n    assert 1 + 1 == 3\n")
    done = run(unpacked, "--cpu", "memory", "copies", "--out", "found")
    assert done.returncode == 1, done.stderr
    assert "failed: test_sum: assert (1 + 1) == 3" in done.stdout
    assert "x torch, pinned" in done.stdout
    first, second = json.loads((unpacked / "found/results.json").read_text())["parts"]
    assert (first["verdict"], second["verdict"]) == ("FAILED", "passed")
    assert len(second["figures"]) == 4
    assert "1 + 1 == 3" in (unpacked / "found/memory.log").read_text()


def test_a_part_that_hangs_is_stopped_with_its_agents(unpacked):
    (unpacked / "gpu-check/tests/python/gpu/test_gpu_arrays.py").write_text(STUCK)
    pid = unpacked / "pid"
    done = run(unpacked, "--cpu", "arrays", "--limit", "10", PID_FILE=str(pid))
    assert done.returncode == 1 and "stopped after 10 s" in done.stdout
    assert "0.50 x its peer" in done.stdout
    command = Path(f"/proc/{pid.read_text()}/cmdline")
    assert not (command.exists() and command.read_text())
