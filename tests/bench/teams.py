"""Times systems side by side, each as a team of four processes that average.

A round's time is that of its slowest member. Every round is checked: one that hivemind
gets wrong is reported and run again.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

MEMBERS = 4
KB, MB, GB, MIB = 10**3, 10**6, 10**9, 2**20
MEMBER = Path(__file__).with_name("member.py")

Target = tuple[str, float, str, float]
"""What was measured, its figure, ``>=`` or ``<=``, and the target."""


@dataclass(frozen=True)
class Entrant:
    system: str
    size: int
    rounds: int
    variant: str = ""
    """For zwerm: a codec, ``empty`` for shared memory, or ``one agent``.
    For Gloo too: ``ring``."""

    python: str = sys.executable


class Team:
    """Four processes of one system."""

    def __init__(
        self, entrant: Entrant, place: str, hosts: Sequence[Sequence[str]]
    ) -> None:
        self.name = entrant.system
        self.times: list[float] = []
        self._turn = self._wrong = 0
        self._members: list[subprocess.Popen[str]] = []
        for rank in range(MEMBERS):
            arguments = [
                self.name,
                str(rank),
                str(entrant.size),
                place,
                entrant.variant,
            ]
            member = subprocess.Popen(
                [*(hosts[rank] if hosts else []), entrant.python, MEMBER, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                env={
                    **os.environ,
                    "GLOO_SOCKET_IFNAME": "eth0" if hosts else "lo",
                    "HIVEMIND_LOGLEVEL": "ERROR",
                },
            )
            self._members.append(member)
            if (addresses := self._reply(member)) and rank == 0:
                place = json.dumps(addresses)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for member in self._members:
            os.killpg(member.pid, signal.SIGKILL)
            member.wait()

    def round(self) -> float:
        self._turn += 1
        self._all("fill")
        seconds = max(self._all("average"))
        error = max(self._all("check"))
        if error < 1e-3:
            return seconds
        print(f"{self.name} reported success with a mean that is off by {error:g}")
        self._wrong += 1
        if self.name != "hivemind" or self._wrong > 5:
            sys.exit(f"error: {self.name} cannot be timed")
        return self.round()

    def _all(self, command: str) -> list[Any]:
        for member in self._members:
            print(command, self._turn, file=member.stdin, flush=True)
        return [self._reply(member) for member in self._members]

    def _reply(self, member: subprocess.Popen[str]) -> Any:
        if not (line := member.stdout.readline()):
            sys.exit(f"error: a member of {self.name} died")
        return json.loads(line)


def race(
    place: str, *entrants: Entrant, hosts: Sequence[Sequence[str]] = ()
) -> list[float]:
    """Returns median times. ``hosts`` has the command that enters each rank's host.

    The teams alternate, so that changes in the machine's speed affect all alike.
    """
    with ExitStack() as stack:
        teams = {stack.enter_context(Team(e, place, hosts)): e for e in entrants}
        for team in teams:
            team.round()
        for turn in range(max(entrant.rounds for entrant in entrants)):
            for team in (team for team, e in teams.items() if turn < e.rounds):
                team.times.append(team.round())
        for team, entrant in teams.items():
            low, high = 1e3 * min(team.times), 1e3 * max(team.times)
            spread = f"({low:.2f} to {high:.2f} in {entrant.rounds} rounds)"
            name = f"{team.name} {entrant.variant}"
            show(entrant.size, name, statistics.median(team.times), spread)
    for store in Path(place).glob("gloo-*"):
        store.unlink()
    return [statistics.median(team.times) for team in teams]


def show(size: int, name: str, seconds: float, remark: str = "") -> None:
    print(f"{size:>13,} bytes  {name:16} {1e3 * seconds:9.2f} ms  {remark}".rstrip())
