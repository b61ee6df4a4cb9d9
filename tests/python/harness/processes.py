"""Reads the state of a process from /proc."""

import re
from pathlib import Path


def memory(pid, field):
    """Returns a field of the process's status, such as ``RssAnon``, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def peak_memory(pid):
    return memory(pid, "VmHWM")


def is_stopped(pid):
    """Whether every thread of the process has been stopped by a signal."""
    try:
        states = [task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/stat")]
    except (FileNotFoundError, ProcessLookupError):  # A thread ended meanwhile.
        return False
    return all(state.rpartition(") ")[2][0] in "TZ" for state in states)
