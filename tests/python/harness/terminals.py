"""A program on a pseudo-terminal, and an sshd on loopback to reach it through."""

import fcntl
import getpass
import os
import pty
import select
import shutil
import socket
import struct
import subprocess
import termios
import time

import pyte
import pytest

from harness import LIMIT, until
from harness.hosts import PATH

POLL_INTERVAL = 0.02


class Terminal:
    """A command on a pseudo-terminal, whose screen is emulated by pyte."""

    def __init__(self, command, size=(80, 24), screen=pyte.Screen, **variables):
        self._near, far = pty.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        self.screen = screen(*size)
        self._stream = pyte.ByteStream(self.screen)
        self.bytes = bytearray()
        self.process = subprocess.Popen(
            command,
            stdin=far,
            stdout=far,
            stderr=far,
            env={**os.environ, "LC_ALL": "C.UTF-8", "TERM": "xterm", **variables},
            start_new_session=True,
        )
        os.close(far)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._near)

    def press(self, keys):
        os.write(self._near, keys.encode())

    def take(self, limit):
        """Returns the bytes that arrive within ``limit`` seconds, without drawing
        them."""
        try:
            ready = select.select([self._near], [], [], limit)[0]
            more = os.read(self._near, 1 << 16) if ready else b""
        except OSError:
            more = b""
        self.bytes += more
        return more

    def text(self):
        """Returns the screen's text, with each run of white space as one space."""
        while more := self.take(0):
            self._stream.feed(more)
        return " ".join(" ".join(self.screen.display).split())

    def shows(self, *texts, limit=LIMIT):
        """Waits until the screen shows all of ``texts``."""
        deadline = time.monotonic() + limit
        while not all(text in self.text() for text in texts):
            shown = "\n".join(self.screen.display)
            assert time.monotonic() < deadline, f"{texts} is not in\n{shown}"
            time.sleep(POLL_INTERVAL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_open(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


class Sshd:
    """An sshd on loopback. ``ssh`` is the start of a command that logs in to it."""

    def __init__(self, folder):
        program = shutil.which("sshd", path=PATH)
        if not program or not shutil.which("ssh"):
            pytest.skip("the console was not tested over ssh: install OpenSSH's server")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        for name in ("host", "user"):
            make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(make, check=True)
        port = free_port()
        settings = [
            f"ListenAddress=127.0.0.1:{port}",
            f"HostKey={folder}/host",
            f"AuthorizedKeysFile={folder}/user.pub",
            "PidFile=none",
            "StrictModes=no",
            "PasswordAuthentication=no",
            "LogLevel=ERROR",
        ]
        options = [f"-o{setting}" for setting in settings]
        self._server = subprocess.Popen([program, "-De", "-f/dev/null", *options])
        until(lambda: is_open(port), "sshd")
        self.ssh = [
            *("ssh", "-F/dev/null", f"-p{port}", f"-i{folder}/user", "-oBatchMode=yes"),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"),
            *("-oLogLevel=ERROR", f"{getpass.getuser()}@127.0.0.1"),
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
