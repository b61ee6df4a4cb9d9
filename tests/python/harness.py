"""A local cluster, and ways to put members on it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import zwerm

LIMIT = 60


def until(condition, what="the condition"):
    deadline = time.monotonic() + LIMIT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def start(averagers, **options):
    """An option given as a list has a value for each member."""
    options.setdefault("timeout", LIMIT)
    return [
        averager.step(
            wait=False,
            **{k: v[i] if isinstance(v, list) else v for k, v in options.items()},
        )
        for i, averager in enumerate(averagers)
    ]


def outcomes(controls):
    """Each step's result, or its error."""

    def outcome(control):
        try:
            return control.result()
        except zwerm.Error as error:
            return error

    return [outcome(control) for control in controls]


def average(averagers, **options):
    return [control.result() for control in start(averagers, **options)]


def reach(controls, stage):
    until(lambda: all(control.stage == stage for control in controls), stage)


class Cluster:
    def __init__(self, folder):
        programs = os.environ.get("ZWERM_TEST_PROGRAMS")
        assert programs, (
            "run `make test`, or name the folder of zwerm in ZWERM_TEST_PROGRAMS"
        )
        self.program = Path(programs, "zwerm")
        self.folder = folder
        self.run = "test"
        self._averagers = []
        self._scripts = []

    def __enter__(self):
        self.zwerm("local", "up", "--dir", self.folder, "--nodes", "4")
        return self

    def __exit__(self, *_):
        self.zwerm("local", "down", "--dir", self.folder)
        self.leave()

    def leave(self):
        for script in self._scripts:
            script.kill()
            script.communicate(timeout=LIMIT)
        for averager in self._averagers:
            averager.close()
        self._averagers, self._scripts = [], []

    def socket(self, node):
        return self.folder / f"n{node}" / "agent.sock"

    def signal(self, node, number):
        os.kill(int((self.folder / f"n{node}" / "agent.pid").read_text()), number)

    def zwerm(self, *arguments, status=0):
        context = ["--context", self.folder / "context.toml"]
        command = [self.program, "--json", *context, *arguments]
        done = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=3 * LIMIT,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    def steps(self):
        return self.zwerm("step", "list", "--run", self.run)["steps"]

    def attach(self, tensors, nodes=None, **options):
        """A member for each item of ``tensors``: on n0, n1, ..., or on ``nodes``."""
        made = [
            zwerm.Averager(own, self.run, agent=self.socket(node), **options)
            for own, node in zip(tensors, nodes or range(len(tensors)), strict=True)
        ]
        self._averagers += made
        return made

    def spawn(self, node, *arguments):
        environment = {
            **os.environ,
            "ZWERM_AGENT": str(self.socket(node)),
            "RUN": self.run,
        }
        script = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._scripts.append(script)
        return script

    def script(self, node, source):
        """A trainer in a process of its own. ``RUN`` is the run's name."""
        start = (
            "import faulthandler, os, signal, sys, numpy as np, zwerm\n"
            f"faulthandler.dump_traceback_later({LIMIT}, exit=True)\n"
            "RUN = os.environ['RUN']\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        return self.spawn(node, "-c", start + textwrap.dedent(source))
