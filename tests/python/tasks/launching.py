"""Launches tasks on a cluster, and looks at them."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from harness import golden, until

TRAINER = [sys.executable, "trainer.py"]


def project(folder):
    """Makes a working folder with the tests' trainer in it."""
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("trainer.py"), folder)
    return folder


def store_host_list(cluster, folder):
    """Gives the context in ``folder`` one host, gpu1, at a closed loopback port."""
    cluster.zwerm("cluster", "invite", "--role", "node")
    invitation = json.loads((folder / "context.invitations.jsonl").read_text())
    hosts = (golden.FOLDER / "tasks-1/context.hosts.json").read_text()
    path = folder / "context.hosts.json"
    path.write_text(hosts.replace("AUTHORITY", invitation["authority"]))
    return path


class Task:
    """A task of that name, which is sent ``workdir``."""

    def __init__(self, cluster, name, workdir):
        self.cluster, self.name, self.workdir = cluster, name, workdir

    def arguments(self, command, *options):
        """``command`` is a list of words, or a shell line."""
        words = ["sh", "-c", command] if isinstance(command, str) else command
        place = ["--name", self.name, "--workdir", self.workdir]
        return ["launch", *place, *options, "--", *words]

    def launch(self, command, *options, **expected):
        arguments = self.arguments(command, "--detach", *options)
        return self.cluster.zwerm(*arguments, **expected)

    def run(self, command, *options, **expected):
        """Follows it to its end, and returns all that the console has printed."""
        return self.cluster.text(*self.arguments(command, *options), **expected)

    def do(self, verb, *options, **expected):
        return self.cluster.zwerm("task", verb, self.name, *options, **expected)

    def parts(self):
        tasks = self.cluster.zwerm("task", "list")["tasks"]
        return {task["node"]: task for task in tasks if task["name"] == self.name}

    def field(self, name):
        return {node: part[name] for node, part in self.parts().items()}

    def reach(self, state, nodes=None):
        def is_reached():
            states = self.field("state")
            return states and all(states.get(n) == state for n in nodes or states)

        until(is_reached, f"the task to be {state}")

    def folder(self, node):
        return Path(self.parts()[node]["folder"])

    def lines(self, node):
        return [line["text"] for line in self.do("logs", "--nodes", node)["lines"]]

    def await_line(self, node, text, after=0):
        """Waits for a line that ends with ``text``, and returns its index."""

        def found():
            lines = enumerate(self.lines(node)[after:], after)
            return [index for index, line in lines if line.endswith(text)]

        return until(found, f"{node} to print {text!r}")[0]

    def await_round_of(self, *members):
        """Waits until those members have a new round together."""
        seen = len(self.lines(members[0]))
        self.await_line(members[0], " ".join(members), after=seen)


def processes_in(folder):
    """The pids of the live processes whose working folder is under ``folder``."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if Path(os.readlink(process / "cwd")).is_relative_to(folder):
                found.append(int(process.name))
    return found
