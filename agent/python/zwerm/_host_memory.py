"""Measures how much host memory this process can use before the kernel kills it.

Call ``require`` before a large allocation, to get an error in place of an OOM kill.
"""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from zwerm.errors import Error


class _Controller(NamedTuple):
    """The file names of the memory controller, in one version of cgroups."""

    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, str]
    """The keys in ``memory.stat`` of the page cache, which the kernel can drop."""


_CONTROLLERS = {
    "": _Controller(
        "sys/fs/cgroup",
        "memory.max",
        "memory.current",
        ("active_file", "inactive_file"),
    ),
    "memory": _Controller(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
"""By the controller's name in ``/proc/self/cgroup``, which is empty in version 2."""


def available(root: Path = Path("/")) -> int:
    """Returns the free bytes of the machine, or of the tightest enclosing cgroup."""
    least = 1024 * _read_table(root / "proc/meminfo")["MemAvailable:"]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for name in _CONTROLLERS.keys() & names.split(","):
            controller = _CONTROLLERS[name]
            for ancestor in (group, *group.parents):
                # A group without a limit has no such file, or "max" in it.
                with suppress(OSError, ValueError):
                    folder = root / controller.mount / ancestor
                    least = min(least, _available_in(folder, controller))
    return least


def require(what: str, needed: int) -> None:
    """Raises an error that names ``what``, unless ``needed`` bytes are available."""
    if needed > (free_bytes := available()):
        raise Error(
            f"{what} needs {needed / 1e6:,.0f} MB of main memory, "
            f"and {free_bytes / 1e6:,.0f} MB is free",
            "give the job more memory, as with Slurm's --mem or systemd's MemoryMax",
        )


def _available_in(group: Path, controller: _Controller) -> int:
    limit = int((group / controller.limit).read_text())
    usage = int((group / controller.usage).read_text())
    stat = _read_table(group / "memory.stat")
    cached = sum(stat.get(key, 0) for key in controller.reclaimable)
    return max(0, limit - max(0, usage - cached))


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
