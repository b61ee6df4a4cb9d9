"""Single faults at random moments, under four trainers that average without a pause.

No step may hang, no tensor may be anything but the whole mean or untouched, and the
three members that a fault spares must commit the same rounds.
"""

import json
import signal
import statistics
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from harness import until
from harness.waiting import await_random_moment

TRAINER = Path(__file__).with_name("looping_trainer.py")
NODES = range(4)
FAULTS = (
    "agent killed",
    "agent stopped",
    "trainer killed",
    "agent frozen",
    "trainer frozen",
    "cut both ways",
    "cut outwards",
    "cut inwards",
)
SILENT = FAULTS[3:]


@dataclass(frozen=True)
class Episode:
    """What one fault cost."""

    fault: str
    held_up: float
    """The longest that a step of a survivor went on after the fault."""

    round: float
    """What a step took just before it."""


class Campaign:
    """Four looping trainers, into which faults are injected one at a time."""

    def __init__(self, hosts, elements, rng):
        self._hosts, self._elements, self._rng = hosts, elements, rng
        self._steps = [[] for _ in NODES]
        self._trainers = [self._start(node) for node in NODES]
        self._means = {}

    def inject(self, fault, victim=None):
        """Injects a fault, checks that the others continue alike, and repairs it."""
        usual = self._await_health()
        victim = self._rng.choice(NODES) if victim is None else victim
        survivors = [node for node in NODES if node != victim]
        await_random_moment(self._rng, within=2 * usual)
        # The survivors may have gone on before the call returns.
        before = time.monotonic()
        repair = self._start_fault(fault, victim, survivors)
        injected = time.monotonic()

        def until_without_victim(node):
            steps = [step for step in self._steps[node] if step["ended"] > before]
            for index, step in enumerate(steps):
                assert "error" not in step, f"n{victim}, {fault}: n{node} got {step}"
                if f"n{victim}" not in step["members"]:
                    return steps[: index + 1]
            return None

        what = f"the others to go on without n{victim} ({fault})"
        runs = [until(lambda n=n: until_without_victim(n), what) for n in survivors]
        assert len({run[-1]["id"] for run in runs}) == 1, (fault, runs)
        assert runs[0][-1]["members"] == [f"n{node}" for node in survivors], runs
        self._check(survivors)
        repair()
        steps = (step for run in runs for step in run)
        held_up = max(step["ended"] - max(injected, step["began"]) for step in steps)
        return Episode(fault, held_up, usual)

    def finish(self):
        self._await_health()
        for steps in self._steps:
            until(lambda own=steps: any(s.get("id") == self._healthy for s in own))
        self._check(NODES)

    def _start_fault(self, fault, victim, others):
        """Injects the fault, and returns the function that repairs it."""
        hosts, trainer = self._hosts, self._trainers[victim]

        def restart_agent():
            hosts.await_exit(victim)
            hosts.revive()

        def restart_trainer():
            self._trainers[victim] = self._start(victim)

        match fault:
            case "agent killed" | "agent stopped":
                number = signal.SIGKILL if "killed" in fault else signal.SIGTERM
                hosts.signal(victim, number)
                return restart_agent
            case "trainer killed":
                trainer.kill()
                return restart_trainer
            case "agent frozen":
                hosts.signal(victim, signal.SIGSTOP)
                return lambda: hosts.signal(victim, signal.SIGCONT)
            case "trainer frozen":
                trainer.send_signal(signal.SIGSTOP)
                return lambda: trainer.send_signal(signal.SIGCONT)
        if fault != "cut inwards":
            hosts.cut([victim], others)
        if fault != "cut outwards":
            hosts.cut(others, [victim])
        return hosts.heal

    def _start(self, node):
        trainer = self._hosts.spawn(node, TRAINER, str(self._elements))

        def listen():
            for line in trainer.stdout:
                self._steps[node].append(json.loads(line))

        threading.Thread(target=listen, daemon=True).start()
        return trainer

    def _await_health(self):
        """Waits for four rounds in a row of all members. Returns a step's time."""
        since = time.monotonic()

        def rounds():
            latest = self._steps[0][-4:]
            whole = (
                len(s.get("members", ())) == 4 and s["ended"] > since for s in latest
            )
            return latest[1:] if sum(whole) == 4 else None

        latest = until(rounds, "all four to average together again")
        self._healthy = latest[0]["id"]
        return statistics.median(step["ended"] - step["began"] for step in latest)

    def _check(self, survivors):
        for step in (step for steps in self._steps for step in steps):
            assert step["low"] == step["high"] == step["expected"], step
            if "id" in step:
                assert self._means.setdefault(step["id"], step["low"]) == step["low"]
        ids = [[step.get("id") for step in self._steps[node]] for node in survivors]
        since = [own[own.index(self._healthy) :] for own in ids]
        assert all(len(set(same)) == 1 for same in zip(*since, strict=False)), since
