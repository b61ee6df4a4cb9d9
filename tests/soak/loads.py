"""The workloads of the soak. Each checks every result as it comes."""

import json
import random
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import zwerm
from averaging.campaign import TRAINER
from data.blocks import payloads, texts, write
from harness import LIMIT, until
from serving.models import Tiny, spell
from sharing.graphs import attach_sharers, ring, set_graph
from stores.clients import Store

NODES = range(4)
HERE = Path(__file__).parent


class Load:
    """Base class. A workload is healthy when each of its ``parts`` has done full
    work."""

    parts = NODES

    def __init__(self, hosts, injector):
        self.hosts, self._injector = hosts, injector
        self.tally, self.scripts = Counter(), {}
        self._whole, self._errors, self._threads = defaultdict(float), [], []
        self._is_ending = False
        self.begin()

    def is_whole_since(self, moment):
        if self._errors:
            raise self._errors[0]
        return all(self._whole[part] > moment for part in self.parts)

    def finish(self):
        self._is_ending = True
        for script in self.scripts.values():
            script.kill()
        for thread in self._threads:
            thread.join(2 * LIMIT)
            assert not thread.is_alive(), "it hung at the end"
        assert self.is_whole_since(0)
        self.conclude()
        return ", ".join(f"{count:,} {what}" for what, count in self.tally.items())

    def conclude(self):
        pass

    def done(self, part, what, is_whole=True):
        self.tally[what] += 1
        if is_whole:
            self._whole[part] = time.monotonic()

    def failed(self, began, error):
        assert self._injector.may_excuse(began), f"with no fault about: {error}"
        self.tally["errors during faults"] += 1

    def repeat(self, work, pause):
        def loop():
            while not self._is_ending:
                work()
                time.sleep(pause)

        self._in_background(loop)

    def follow(self, node, script):
        """Gives each line that the script prints to ``take``."""

        def listen():
            for line in script.stdout:
                if line.endswith("\n"):
                    self.take(node, json.loads(line))
            assert script.wait() < 0, f"the script on n{node} ended"

        self.scripts[node] = script
        self._in_background(listen)

    def _in_background(self, work):
        def guarded():
            try:
                work()
            except Exception as error:  # noqa: BLE001
                self._errors.append(error)

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()


class Averaging(Load):
    """Each step leaves the exact mean, or the tensor as it was."""

    def begin(self):
        self.hosts.run = "means"
        for node in NODES:
            self.follow(node, self.hosts.spawn(node, TRAINER, "300000", "0.2"))

    def take(self, node, step):
        assert step["low"] == step["high"] == step["expected"], step
        if "error" in step:
            return self.failed(step["began"], step["error"])
        return self.done(node, "steps", len(step["members"]) == len(NODES))


class Training(Load):
    """Members hold the same bits after a round, and the run never starts afresh."""

    def begin(self):
        self._digests, self._round = defaultdict(dict), 0
        for node in NODES:
            self.start(node)

    def start(self, node):
        self.hosts.run = "training"
        self.follow(node, self.hosts.spawn(node, HERE / "trainer.py", str(node)))

    def take(self, node, had):
        if "error" in had:
            return self.failed(had["began"], had["error"])
        self._digests[had["round"]][node] = had["digest"]
        is_whole = len(had["members"]) == len(NODES)
        if node == 0 and is_whole:
            assert had["round"] >= self._round, f"back from {self._round} to {had}"
            self._round, self._loss = had["round"], had["loss"]
        return self.done(node, "steps", is_whole)

    def conclude(self):
        for number, digests in self._digests.items():
            # A member that is cut off as a round ends may commit one of its own.
            _, *lone = sorted(Counter(digests.values()).values(), reverse=True)
            assert lone in ([], [1]), (number, digests)
            self.tally["rounds that one member had alone"] += len(lone)
        assert self._loss < 0.3, f"the loss is still {self._loss}"


class Gossip(Load):
    """Members add to their values between rounds, and the sum keeps all of that."""

    PATTERN = np.linspace(1, 2, 50_000)

    def begin(self):
        self.hosts.run = "gossip"
        set_graph(self.hosts, ring(len(NODES)))
        self._rows = np.zeros((len(NODES), len(self.PATTERN)))
        self._added, self._is_adding = [0] * len(NODES), True
        self._members = attach_sharers(self.hosts, self._rows)
        for node in NODES:
            self.repeat(lambda node=node: self._step(node), pause=0.2)

    def _step(self, node):
        row, began = self._rows[node], time.monotonic()
        amount = random.randint(-100, 100) * self._is_adding
        self._added[node] += amount
        row += amount * self.PATTERN
        try:
            mixed = self._members[node].step()
            self.done(node, "steps", len(mixed.members) == 2)
        except zwerm.Error as error:
            if not self._is_ending:
                self.failed(began, error)
        assert np.allclose(row, row[0] * self.PATTERN, atol=1e-6), "a torn round"

    def finish(self):
        self._is_adding = False
        until(lambda: np.ptp(self._rows[:, 0]) < 1e-6, "the members to agree")
        self._lost = abs(self._rows[:, 0].sum() - sum(self._added))
        self._is_ending = True
        for member in self._members:
            member.close()
        return super().finish()

    def conclude(self):
        written_off = self.hosts.events("edge_written_off")
        assert self._lost < 1e-3, f"the sum is off by {self._lost}: {written_off}"


class Serving(Load):
    """Every token is transformers' choice, in an answer that is cut short too."""

    TOKENS = 120

    def begin(self):
        self._tiny = Tiny(self.hosts)
        self._tiny.start("n0,n1", "--span", "0:3", "--detach")
        self._tiny.start("n2,n3", "--span", "3:6", "--detach")
        self._tiny.await_spans((0, 3), (0, 3), (3, 6), (3, 6))
        self._turn = 0
        self.repeat(self._ask, pause=0.2)

    def worker(self, node):
        def pid():
            server = self._tiny.servers().get(f"n{node}", {})
            is_alive = Path(f"/proc/{server.get('pid')}").exists()
            return server.get("state") == "online" and is_alive and server["pid"]

        return until(pid, f"n{node} to serve")

    def _ask(self):
        self._turn, began = self._turn + 1, time.monotonic()
        node = self._turn % len(NODES)
        answer = self._tiny.raw(spell(Tiny.PROMPT), self.TOKENS, via=node)
        lines = answer.end(status=None)
        assert answer.process.returncode != 124, "an answer hung"
        ids = [line["id"] for line in lines if "id" in line]
        if ids:
            self._tiny.check_ids(ids)
        if answer.process.returncode:
            return self.failed(began, lines[-1])
        assert len(ids) == self.TOKENS
        return self.done(node, "answers")


class Rendezvous(Load):
    """No add that was answered is lost, and none is applied twice. The home is n1."""

    def begin(self):
        store = Store(self.hosts, home="n1")
        for node, port in store.ports.items():
            arguments = (HERE / "counter.py", str(port), f"n{node}")
            enter = self.hosts.hosts[node].enter
            self.follow(node, self.hosts.spawn(node, *arguments, enter=enter))

    def take(self, node, add):
        if "error" in add:
            return self.failed(add["began"], add["error"])
        assert add["least"] <= add["total"] <= add["most"], add
        return self.done(node, "adds")


class Shuffling(Load):
    """However a job ends, its source is as it was, and its target whole."""

    def begin(self):
        self._records, self._data = texts(20_000), self.hosts.folder / "data"
        write(self._data / "source", self._records, block_size=1 << 16)
        self._turn, self._made = 0, set()
        self.repeat(self._shuffle, pause=1)

    def _shuffle(self):
        self._turn, began = self._turn + 1, time.monotonic()
        node = self._turn % len(NODES)
        words = ["source", f"n{node}", "--replace", "--seed", str(self._turn)]
        words += ["--block-size", "64KiB", "--node", f"n{node}"]
        said = self.hosts.zwerm("data", "shuffle", *words, status=None)
        assert payloads(self._data / "source") == self._records
        if "error" in said:
            self.failed(began, said)
            until(lambda: self._is_idle(node), f"the job of n{node} to end")
        else:
            self._made.add(node)
            self.done(node, "shuffles")
        if node in self._made:
            shuffled = payloads(self._data / f"n{node}")
            assert shuffled != self._records and sorted(shuffled) == sorted(
                self._records
            )

    def _is_idle(self, node):
        said = self.hosts.zwerm(
            "job", "list", "--node", f"n{node}", via=node, status=None
        )
        busy = (job["state"] in ("queued", "running") for job in said.get("jobs", ()))
        return "error" not in said and not any(busy)
