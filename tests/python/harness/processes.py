"""Reads the state of a process from /proc."""

import re
from pathlib import Path


def memory(pid, field):
    """In bytes. ``field`` is one of its status in /proc, such as ``RssAnon``."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def peak_memory(pid):
    return memory(pid, "VmHWM")
