"""Starts a local cluster of real agents, and runs commands and members on it."""

import json
import os
import select
import subprocess
import sys
import textwrap
from signal import SIGKILL, SIGSTOP

import zwerm
from harness.paths import TESTS, program
from harness.processes import is_stopped
from harness.waiting import LIMIT, until


class Cluster:
    """Agents n0, n1, ... on loopback. Members join the run named by ``run``."""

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
        """Kills the scripts and closes the members that the test has started."""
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
        """Signals a node's agent. With SIGSTOP, returns when it has stopped."""
        pid = self.pid(node)
        os.kill(pid, number)
        if number == SIGSTOP:
            until(lambda: is_stopped(pid), "the agent to stop")

    def kill(self, node, number=SIGKILL):
        """Signals a node's agent, and returns when it has exited."""
        pid = os.pidfd_open(self.pid(node))
        self.signal(node, number)
        assert select.select([pid], [], [], LIMIT)[0]
        os.close(pid)

    def zwerm(self, *arguments, status=0, via=None):
        """Runs a console command with ``--json``, and returns the parsed output.

        ``via`` is the node to ask. ``status`` is the expected exit status, or ``None``
        for any.
        """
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
        """Returns the text of each event of that kind in any agent's log."""
        logs = self.folder.glob("n*/events.jsonl")
        lines = (line for log in logs for line in log.read_text().split("\n")[:-1])
        return [e["text"] for e in map(json.loads, lines) if e.get("kind") == kind]

    def findings(self, kind, via=0):
        """Returns the findings of that kind, including effects of other findings."""
        causes = self.zwerm("why", via=via)["findings"]
        found = (f for cause in causes for f in [cause, *cause["effects"]])
        return [f for f in found if f["kind"] == kind]

    def command(self, *arguments):
        """Returns the command line that runs the console on this cluster."""
        context = ["--context", self.folder / "context.toml"]
        return [str(word) for word in [*self.enter, self.program, *context, *arguments]]

    def text(self, *arguments, status=0, **options):
        """Runs a console command, and returns its text output, errors included."""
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
        """Starts a console command, which is killed when the test ends."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
        console = subprocess.Popen(self.command(*arguments), text=True, **options)
        self._scripts.append(console)
        return console

    def members(self, via=0):
        """Returns what the console knows of each member of the run, by name."""
        members = self.zwerm("members", "--run", self.run, via=via)["members"]
        return {member["name"]: member for member in members}

    def steps(self):
        return self.zwerm("step", "list", "--run", self.run)["steps"]

    def attach(self, tensors, nodes=None, **options):
        """Makes an averager for each item of ``tensors``, on n0, n1, ... or
        ``nodes``."""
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
        """Returns ``zwerm train list`` for the run."""
        return self.zwerm("train", "list", "--run", self.run, via=via)

    def spawn(self, node, *arguments, enter=()):
        """Starts Python beside a node's agent. It can import the tests' helpers."""
        search_path = [os.environ.get("PYTHONPATH"), str(TESTS)]
        environment = {
            **os.environ,
            "ZWERM_AGENT": str(self.socket(node)),
            "RUN": self.run,
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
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
        """Starts ``source`` as a Python process, in which ``RUN`` is the run's name."""
        start = (
            "import faulthandler, os, signal, sys, numpy as np, zwerm\n"
            f"faulthandler.dump_traceback_later({LIMIT}, exit=True)\n"
            "RUN = os.environ['RUN']\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        return self.spawn(node, "-c", start + textwrap.dedent(source), enter=enter)
