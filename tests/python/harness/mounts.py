"""File systems that fill up or hang, in a mount namespace of the test's own."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import LIMIT

# Nobody reads from the device, so whatever touches a FUSE mount waits.
_HOLDER = """
import ctypes, os, sys
kind, folder, options = sys.argv[1:]
if kind == "fuse":
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
words = (word.encode() for word in (kind, folder, kind))
if ctypes.CDLL(None, use_errno=True).mount(*words, 0, options.encode()):
    sys.exit(os.strerror(ctypes.get_errno()))
print(flush=True)
sys.stdin.read()
"""


class Mount:
    """A mount that commands see behind ``enter``, and the test sees at ``inside``."""

    def __init__(self, kind, folder, options=""):
        folder.mkdir(parents=True)
        self._holder = subprocess.Popen(
            ["unshare", "-rm", sys.executable, "-c", _HOLDER, kind, folder, options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        if not self._holder.stdout.readline():
            cause = self._holder.communicate(timeout=LIMIT)[1].splitlines()[-1]
            pytest.skip(f"a {kind} mount was not tested: {cause}")
        pid = str(self._holder.pid)
        self.enter = ["nsenter", "-t", pid, "-U", "-m", "--preserve-credentials"]
        self.inside = Path("/proc", pid, "root", *folder.parts[1:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate(timeout=LIMIT)

    def fill(self):
        """Fills the file system, and returns the file to delete to free it."""
        filler = self.inside / "filler"
        with (
            filler.open("ab", buffering=0) as file,
            pytest.raises(OSError, match="space"),
        ):
            while True:
                file.write(bytes(1 << 20))
        return filler
