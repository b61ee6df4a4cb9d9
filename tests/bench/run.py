"""Times zwerm, Gloo and hivemind in one run, and holds the ratios to their targets.

    run.py FOLDER_OF_PROGRAMS HIVEMIND_PYTHON

A round's time is that of its slowest member. Every round is checked: one that hivemind
gets wrong is reported and run again. The exit status is 1 if a target is missed.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

MEMBERS = 4
KB, MB, GB, MIB = 10**3, 10**6, 10**9, 2**20
IDLE_SECONDS = 20
MEMBER = Path(__file__).with_name("member.py")


class Team:
    """Four processes of one system."""

    def __init__(self, name: str, python: str, size: int, place: str) -> None:
        self.name = name
        self.times: list[float] = []
        self._turn = self._wrong = 0
        self._members: list[subprocess.Popen[str]] = []
        for rank in range(MEMBERS):
            member = subprocess.Popen(
                [python, MEMBER, name, str(rank), str(size), place],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                env={
                    **os.environ,
                    "GLOO_SOCKET_IFNAME": "lo",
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

    def _all(self, order: str) -> list[Any]:
        for member in self._members:
            print(order, self._turn, file=member.stdin, flush=True)
        return [self._reply(member) for member in self._members]

    def _reply(self, member: subprocess.Popen[str]) -> Any:
        if not (line := member.stdout.readline()):
            sys.exit(f"error: a member of {self.name} died")
        return json.loads(line)


class Agents:
    def __init__(self, folder: Path) -> None:
        self.folder = str(folder)
        self._pids = [
            int((folder / f"n{k}/agent.pid").read_text()) for k in range(MEMBERS)
        ]

    def memory(self, field: str) -> int:
        """The largest of any agent, in bytes."""
        lines = (
            line
            for pid in self._pids
            for line in self._read(pid, "status").splitlines()
        )
        return 1024 * max(
            int(line.split()[1]) for line in lines if line.startswith(field)
        )

    def busiest(self, seconds: float) -> float:
        """The largest share of a core that any agent uses over that time."""
        before = [self._nanoseconds(pid) for pid in self._pids]
        time.sleep(seconds)
        used = (
            self._nanoseconds(pid) - was
            for pid, was in zip(self._pids, before, strict=True)
        )
        return max(used) / 1e9 / seconds

    @staticmethod
    def _nanoseconds(pid: int) -> int:
        # This is the id of a process's own CPU clock, which counts ended threads too.
        return time.clock_gettime_ns((~pid << 3) | 2)

    @staticmethod
    def _read(pid: int, name: str) -> str:
        return Path(f"/proc/{pid}/{name}").read_text()


@contextmanager
def local_cluster(programs: Path) -> Iterator[Agents]:
    with tempfile.TemporaryDirectory(prefix="zwerm-bench-") as folder:
        local = [programs / "zwerm", "local"]
        subprocess.check_output(
            [*local, "up", "--dir", folder, "--nodes", str(MEMBERS)]
        )
        try:
            yield Agents(Path(folder))
        finally:
            subprocess.check_output([*local, "down", "--dir", folder])


def race(place: str, *entrants: tuple[str, str, int, int]) -> list[float]:
    """Medians. Each entrant is a system, its Python, a size and a number of rounds.

    They take turns, so that the machine's changes of pace reach all alike.
    """
    with ExitStack() as stack:
        teams = {
            stack.enter_context(Team(name, python, size, place)): (size, rounds)
            for name, python, size, rounds in entrants
        }
        for team in teams:
            team.round()
        for turn in range(max(rounds for _, rounds in teams.values())):
            for team in (team for team, (_, rounds) in teams.items() if turn < rounds):
                team.times.append(team.round())
        for team, (size, rounds) in teams.items():
            low, high = 1e3 * min(team.times), 1e3 * max(team.times)
            spread = f"({low:.2f} to {high:.2f} in {rounds} rounds)"
            show(size, team.name, statistics.median(team.times), spread)
        return [statistics.median(team.times) for team in teams]


def show(size: int, name: str, seconds: float, remark: str = "") -> None:
    print(f"{size:>13,} bytes  {name:9} {1e3 * seconds:9.2f} ms  {remark}".rstrip())


def lane_limit(programs: Path, size: int) -> float:
    command = [programs / "zwerm-lane-limit", str(MEMBERS), str(size), "16"]
    seconds = statistics.median(
        map(float, subprocess.check_output(command).split()[1:])
    )
    show(size, "bare TLS", seconds)
    return seconds


def main() -> int:
    programs, hivemind, python = Path(sys.argv[1]), sys.argv[2], sys.executable
    print(
        f"{MEMBERS} members on {MEMBERS} agents, f32, loopback, {os.cpu_count()} cores"
    )
    with local_cluster(programs) as agents:
        idle_core, idle_memory = agents.busiest(IDLE_SECONDS), agents.memory("VmRSS")
        place, large = agents.folder, 100 * MB
        ours_small, gloo_small = race(
            place, ("zwerm", python, KB, 500), ("gloo", python, KB, 500)
        )
        ours, gloo = race(
            place, ("zwerm", python, large, 21), ("gloo", python, large, 21)
        )
        limit = lane_limit(programs, large)
        beyond_large = agents.memory("VmHWM") - 2 * large
        huge, tenth = race(place, ("zwerm", python, GB, 7), ("zwerm", python, large, 7))
        beyond_huge = agents.memory("VmHWM") - 2 * (GB + large)
        theirs, beside = race(
            place, ("hivemind", hivemind, large, 7), ("zwerm", python, large, 7)
        )

    targets = [
        ("100 MB: hivemind's time / ours", theirs / beside, ">=", 5),
        ("100 MB: our time / Gloo's", ours / gloo, "<=", 3),
        ("1 KB: our time / Gloo's", ours_small / gloo_small, "<=", 2),
        ("1 GB round / 100 MB round", huge / tenth, "<=", 11),
        ("idle agent, MiB", idle_memory / MIB, "<=", 40),
        ("idle agent, % of a core", 100 * idle_core, "<=", 1),
        ("100 MB round, MiB beyond two copies", beyond_large / MIB, "<=", 64),
        ("1 GB round, MiB beyond two copies", beyond_huge / MIB, "<=", 64),
    ]
    print(f"\n{'100 MB: share of the limit reached':38}{100 * limit / ours:7.0f}%")
    missed = 0
    for what, figure, sign, target in targets:
        met = figure >= target if sign == ">=" else figure <= target
        missed += not met
        verdict = "met" if met else "MISSED"
        print(f"{what:38}{figure:8.2f}   target {sign} {target:<3} {verdict}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
