"""What the check needs of the machine, and the environment that its parts run in."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ["torch", "numpy", "transformers", "pytest"]
# In a process of its own, so that this one takes none of a GPU's memory.
_DESCRIBE = """
import json, os, platform, torch
gpus = [torch.cuda.get_device_properties(k) for k in range(torch.cuda.device_count())]
print(json.dumps({
    "python": platform.python_version(),
    "torch": torch.__version__,
    "cuda": torch.version.cuda,
    "libtorch": os.path.join(torch.__path__[0], "lib"),
    "cores": len(os.sched_getaffinity(0)),
    "gpus": [f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus],
}))
"""


class Unfit(Exception):
    """The machine lacks something that the check needs."""


def prepare(on_cpu: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a description of the machine, and the environment."""
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise Unfit(
            f"{sys.executable} lacks {', '.join(missing)}: install what it lacks, "
            "or name another Python in PYTHON"
        )
    # The user's own agent and cluster are no part of this.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ZWERM_")}
    folders = ["agent/python", "tests/python"]
    _prepend(environment, "PYTHONPATH", *(str(ROOT / folder) for folder in folders))
    environment |= {
        "ZWERM_TEST_PROGRAMS": str(ROOT / "bin"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if on_cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""

    describe = [sys.executable, "-c", _DESCRIBE]
    host: dict[str, Any] = json.loads(_output("torch", describe, environment))
    if not (on_cpu or host["gpus"]):
        raise Unfit(f"{_why_no_gpu(host)}. `./run --cpu` checks without one")
    pins = (ROOT / "agent/torch/libtorch-cuda.txt").read_text()
    needed = pins.split("torch==")[1].split()[0]
    if host["torch"].split(".")[:2] == needed.split(".")[:2]:
        _prepend(environment, "LD_LIBRARY_PATH", host["libtorch"])
    host["zwerm"] = _output("zwerm", [ROOT / "bin/zwerm", "--version"], environment)
    worker = (
        f"the worker needs the libtorch of torch {needed}, and here is torch "
        f"{host['torch']}. Install that version, or name its lib in LD_LIBRARY_PATH. It"
    )
    _output(worker, [ROOT / "bin/zwerm-torch", "--version"], environment)
    return host, environment


def _why_no_gpu(host: dict[str, Any]) -> str:
    if not host["cuda"]:
        return f"there is no GPU to check: torch {host['torch']} is built without CUDA"
    if not Path("/proc/driver/nvidia").exists():
        return "there is no GPU to check: NVIDIA's driver is not loaded"
    return (
        "there is no GPU to check: torch sees none. See `nvidia-smi`, which must show "
        f"CUDA {host['cuda'].split('.')[0]} or later, and CUDA_VISIBLE_DEVICES"
    )


def _prepend(environment: dict[str, str], name: str, *paths: str) -> None:
    environment[name] = os.pathsep.join(filter(None, [*paths, environment.get(name)]))


def _output(what: str, command: list[Any], environment: dict[str, str]) -> str:
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        cause = done.stderr.strip().rsplit("\n", 1)[-1]
        raise Unfit(f"{what} does not start: {cause}")
    return done.stdout.strip()
