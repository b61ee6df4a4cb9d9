"""A local cluster, and ways to put members on it."""

import json
import math
import os
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from signal import SIGKILL

import numpy as np

import zwerm

LIMIT = 60
EXAMPLES = Path(__file__).parents[2] / "agent/python/examples"


def program():
    folder = os.environ.get("ZWERM_TEST_PROGRAMS")
    assert folder, "run `make test`, or name the folder of zwerm in ZWERM_TEST_PROGRAMS"
    return Path(folder, "zwerm")


def memory(pid, field):
    """In bytes. ``field`` is one of its status in /proc, such as ``RssAnon``."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def peak_memory(pid):
    return memory(pid, "VmHWM")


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


def members(cluster, size, **options):
    """Arrays of 1, 2, 4 and 8, and a member for each."""
    arrays = [np.full(size, 2.0**k, np.float32) for k in range(4)]
    return arrays, cluster.attach([[array] for array in arrays], **options)


def assert_whole(arrays, results):
    assert all(result.members == results[0].members for result in results), results
    mean = np.float32(np.mean([2.0 ** int(name[1]) for name in results[0].members]))
    assert all((array == mean).all() for array in arrays)


def within_one_ulp(got, exact):
    """Of torch tensors, by the precision of ``got``."""
    size = exact.to(got.dtype).abs()
    ulp = size.nextafter(size.new_tensor(math.inf)) - size
    return bool(((got.double() - exact).abs() <= ulp.double()).all())


class Cluster:
    def __init__(self, folder, nodes=4, settings=()):
        self.program = program()
        self.folder = folder
        self.nodes = nodes
        self.settings = [word for setting in settings for word in ("--set", setting)]
        self.enter = []
        self.run = "test"
        self._attached = []
        self._scripts = []

    def __enter__(self):
        self.revive()
        return self

    def __exit__(self, *_):
        self.zwerm("local", "down", "--dir", self.folder)
        self.leave()

    def revive(self):
        """Starts the agents that are not running."""
        place = ["--dir", self.folder, "--nodes", str(self.nodes)]
        self.zwerm("local", "up", *place, *self.settings)

    def leave(self):
        for script in self._scripts:
            script.kill()
            script.communicate(timeout=LIMIT)
        for member in self._attached:
            # Only an optimizer would wait, for members that no test steps any more.
            member.close(**{"wait": False} if hasattr(member, "on_round") else {})
        self._attached, self._scripts = [], []

    def socket(self, node):
        return self.folder / f"n{node}" / "agent.sock"

    def pid(self, node):
        return int((self.folder / f"n{node}" / "agent.pid").read_text())

    def signal(self, node, number):
        os.kill(self.pid(node), number)

    def kill(self, node, number=SIGKILL):
        """Returns when the agent has ended."""
        pid = os.pidfd_open(self.pid(node))
        self.signal(node, number)
        assert select.select([pid], [], [], LIMIT)[0]
        os.close(pid)

    def zwerm(self, *arguments, status=0, via=None):
        """``via`` is the node to ask. With ``status=None``, any will do."""
        context = ["--context", self.folder / "context.toml"]
        if via is not None:
            context = ["--agent", self.socket(via)]
        command = [*self.enter, self.program, "--json", *context, *arguments]
        done = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=3 * LIMIT,
            check=False,
        )
        assert status in (None, done.returncode), done.stderr
        return json.loads(done.stdout)

    def events(self, kind):
        """What any agent has logged under that kind."""
        logs = self.folder.glob("n*/events.jsonl")
        lines = (line for log in logs for line in log.read_text().split("\n")[:-1])
        return [e["text"] for e in map(json.loads, lines) if e.get("kind") == kind]

    def findings(self, kind, via=0):
        """Those that are put down to another included."""
        causes = self.zwerm("why", via=via)["findings"]
        found = (f for cause in causes for f in [cause, *cause["effects"]])
        return [f for f in found if f["kind"] == kind]

    def command(self, *arguments):
        """The words that run the console, as a person would."""
        context = ["--context", self.folder / "context.toml"]
        return [str(word) for word in [*self.enter, self.program, *context, *arguments]]

    def text(self, *arguments, status=0, **options):
        """What a command prints for people, its errors included."""
        done = subprocess.run(
            self.command(*arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            input=options.pop("input", ""),
            text=True,
            timeout=LIMIT,
            check=False,
            **options,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def background(self, *arguments, **options):
        """A console that is killed when the test ends, with its output to read."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
        console = subprocess.Popen(self.command(*arguments), text=True, **options)
        self._scripts.append(console)
        return console

    def members(self, via=0):
        """By name: what the console knows of each member of the run."""
        members = self.zwerm("members", "--run", self.run, via=via)["members"]
        return {member["name"]: member for member in members}

    def steps(self):
        return self.zwerm("step", "list", "--run", self.run)["steps"]

    def attach(self, tensors, nodes=None, **options):
        """A member for each item of ``tensors``: on n0, n1, ..., or on ``nodes``."""
        made = [
            zwerm.Averager(own, self.run, agent=self.socket(node), **options)
            for own, node in zip(tensors, nodes or range(len(tensors)), strict=True)
        ]
        self._attached += made
        return made

    def share(self, tensors, node, **options):
        made = zwerm.Sharing(tensors, self.run, agent=self.socket(node), **options)
        self._attached.append(made)
        return made

    def graph(self, verb="show", *arguments, **options):
        return self.zwerm("graph", verb, "--run", self.run, *arguments, **options)

    def optimizer(self, node, inner, **options):
        options.setdefault("timeout", LIMIT)
        made = zwerm.Optimizer(inner, self.run, agent=self.socket(node), **options)
        self._attached.append(made)
        return made

    def training(self, via=0):
        """What the console knows of the run's training."""
        return self.zwerm("train", "list", "--run", self.run, via=via)

    def spawn(self, node, *arguments, enter=()):
        environment = {
            **os.environ,
            "ZWERM_AGENT": str(self.socket(node)),
            "RUN": self.run,
        }
        script = subprocess.Popen(
            [*enter, sys.executable, "-u", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._scripts.append(script)
        return script

    def script(self, node, source, enter=()):
        """A trainer in a process of its own. ``RUN`` is the run's name."""
        start = (
            "import faulthandler, os, signal, sys, numpy as np, zwerm\n"
            f"faulthandler.dump_traceback_later({LIMIT}, exit=True)\n"
            "RUN = os.environ['RUN']\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        return self.spawn(node, "-c", start + textwrap.dedent(source), enter=enter)
