"""The parts of the check, and running one: a process of pytest, within a time limit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from host import ROOT

PARTS = {
    "devices": "test_gpu_devices.py",
    "serving": "test_gpu_serving.py",
    "memory": "test_gpu_memory.py",
    "training": "test_gpu_training.py",
    "machines": "test_gpu_machines.py",
    "arrays": "test_gpu_arrays.py",
    "serve-1b": "test_gpu_serving_speed.py::test_speed[1b]",
    "serve-8b": "test_gpu_serving_speed.py::test_speed[8b]",
    "copies": "test_gpu_training_speed.py::test_copies",
    "rounds": "test_gpu_training_speed.py::test_rounds",
}
GRACE = 20
"""Seconds in which a part that is interrupted stops its own processes."""


@dataclass
class Result:
    part: str
    seconds: float = 0.0
    passed: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    skips: dict[str, str] = field(default_factory=dict)
    figures: list[dict[str, Any]] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "FAILED" if self.failures else "passed" if self.passed else "skipped"


def run(part: str, environment: dict[str, str], out: Path, limit: float) -> Result:
    result, began = Result(part), time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="zwerm-") as scratch,
        (out / f"{part}.log").open("w") as log,
    ):
        report = Path(scratch, "report.jsonl")
        options = ["-v", "--tb=short", "--durations=5", f"--basetemp={scratch}/t"]
        tests = subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, f"gpu/{PARTS[part]}"],
            cwd=ROOT / "tests/python",
            env=environment | {"ZWERM_TEST_REPORT": str(report)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            tests.wait(limit)
        except subprocess.TimeoutExpired:
            result.failures[part] = f"it was stopped after {limit:g} s"
        finally:
            _stop(tests, Path(scratch), environment)
        if report.exists():
            _read(report, result)
    if tests.returncode and not result.failures:
        result.failures[part] = f"see its log: pytest ended with {tests.returncode}"
    result.seconds = round(time.monotonic() - began, 1)
    return result


def _stop(
    tests: subprocess.Popen[bytes], scratch: Path, environment: dict[str, str]
) -> None:
    """Leaves no process of the part, so that the next finds the GPU free."""
    tests.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        tests.wait(GRACE)
    with suppress(ProcessLookupError):
        os.killpg(tests.pid, signal.SIGKILL)
    tests.wait()
    for context in scratch.glob("t/*/context.toml"):
        down = [str(ROOT / "bin/zwerm"), "local", "down", "--dir", str(context.parent)]
        subprocess.run(down, env=environment, capture_output=True, check=False)


def _read(report: Path, result: Result) -> None:
    """Adds the lines that ``gpu/conftest.py`` has written to ``result``."""
    for entry in map(json.loads, report.read_text().splitlines()):
        result.passed += "passed" in entry
        result.failures |= entry.get("failures", {})
        result.skips |= entry.get("skips", {})
        if "figure" in entry:
            result.figures.append(entry["figure"])
