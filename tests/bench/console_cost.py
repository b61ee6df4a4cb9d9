"""What the console costs: CPU, bytes to the terminal, time to answer, and traffic."""

import json
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from averaging.steps import average, members
from harness import Cluster, peak_memory, until
from harness.terminals import Terminal
from teams import KB, MIB, Target

SIZE = (120, 40)
SECONDS = 10
NODES = 1000
AGENTS = 32
VIEWS = "1234567890"
HEADERS = 52
"""Of IP and TCP, on each segment."""


def nanoseconds(pid: int) -> int:
    # This is the id of a process's own CPU clock, which counts ended threads too.
    return time.clock_gettime_ns((~pid << 3) | 2)


def watch(terminal: Terminal, seconds: float) -> tuple[float, float]:
    """The share of a core, and the bytes a second to the terminal."""
    pid, end = terminal.process.pid, time.monotonic() + seconds
    used, written = nanoseconds(pid), len(terminal.bytes)
    while (left := end - time.monotonic()) > 0:
        terminal.take(left)
    used, written = nanoseconds(pid) - used, len(terminal.bytes) - written
    return used / 1e9 / seconds, written / seconds


def most_costly(terminal: Terminal, keys: str, seconds: float) -> tuple[float, float]:
    """Returns the highest of each cost, over the screens that the keys lead to."""
    costs = []
    for key in keys:
        terminal.press(key)
        watch(terminal, 0.5)
        costs.append(watch(terminal, seconds))
        print(f"  key {key}: {costs[-1][0]:6.2%} of a core, {costs[-1][1]:6.0f} B/s")
    return max(core for core, _ in costs), max(rate for _, rate in costs)


def frame(message: Any) -> bytes:
    body = json.dumps(message).encode()
    return struct.pack(">I", len(body)) + body


def receive(connection: socket.socket) -> Any:
    (length,) = struct.unpack(">I", connection.recv(4, socket.MSG_WAITALL))
    return json.loads(connection.recv(length, socket.MSG_WAITALL))


def real_cluster_state(cluster: Cluster) -> tuple[Any, Any]:
    """An agent's greeting, and its cluster state after many rounds of one run."""
    _, averagers = members(cluster, 8)
    for _ in range(40):
        average(averagers)
    cluster.zwerm("heat", "--probe")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(cluster.socket(0)))
        connection.sendall(frame({"type": "hello", "protocol": 2}))
        welcome = receive(connection)
        connection.sendall(frame({"type": "console"}) + frame({"type": "watch"}))
        return welcome, receive(connection)["cluster_state"]


def simulate(path: str, welcome: Any, cluster_state: Any) -> None:
    """An agent of a thousand copies of a real node, all in one run, of which a tenth
    have news twice a second. That is ten times what a cluster of that size announces.
    """
    rng, model = np.random.default_rng(0), json.dumps(cluster_state["nodes"][1])
    names = [f"n{index:03}" for index in range(NODES)]
    nodes = [json.loads(model.replace('"n1', f'"{name}')) for name in names]
    for index, node in enumerate(nodes):
        peers = [names[(index + 1 + 15 * k) % NODES] for k in range(32)]
        rates = rng.integers(10**8, 10**9, len(peers)).tolist()
        links = ({"to": rate, "from": rate, "at": 1} for rate in rates)
        node["links"] = dict(zip(peers, links, strict=True))
        node["summary"]["traffic"]["to"] = dict(zip(peers, rates, strict=True))
        node["throughput"] = [[150, rate] for rate in rates[:3]]
    event = {"level": "info", "kind": "round", "text": "run test: a round with many"}
    events = [
        {**event, "node": names[k % NODES], "seq": k, "unix_ms": k} for k in range(5000)
    ]
    whole = {**cluster_state, "via": names[0], "nodes": nodes}
    parts = ["summary", "members", "logbook"]
    patches = [
        frame({"type": "patch", "patch": {"elapsed": 0.5, "nodes": changed}})
        for changed in (
            [{"node": node, "parts": parts} for node in nodes[k::10]] for k in range(10)
        )
    ]
    first = {"type": "cluster_state", "cluster_state": whole}
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        print(flush=True)
        connection, _ = server.accept()
        receive(connection)
        connection.sendall(frame(welcome))
        assert receive(connection)["type"] == "console"
        first["mark"] = receive(connection)["mark"]
        connection.sendall(frame(first) + frame({"type": "events", "events": events}))
        while True:
            for patch in patches:
                connection.sendall(patch)
                time.sleep(0.5)


def answer_times(terminal: Terminal, keys: str) -> list[float]:
    """From each key to the last byte of its frame, which ends by hiding the cursor."""
    times = []
    for key in keys:
        watch(terminal, 0.023)
        began = time.perf_counter()
        terminal.press(key)
        while not terminal.take(1).endswith(b"\x1b[?25l"):
            pass
        times.append(time.perf_counter() - began)
    return times


def thousand(cluster: Cluster) -> list[Target]:
    path, sample = cluster.folder / "simulated.sock", cluster.folder / "sample.json"
    sample.write_text(json.dumps(real_cluster_state(cluster)))
    command = [sys.executable, __file__, path, sample]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        assert agent.stdout and agent.stdout.readline()
        with Terminal([cluster.program, "--agent", path], SIZE) as terminal:
            terminal.shows(f"{NODES}/{NODES} up", "a round with many")
            slowest = 0.0
            for way in ["1", "2", "3", "3oooo", "4", "0", "m", "m", "m"]:
                answer_times(terminal, way)
                times = answer_times(terminal, "jjjjjkkkkk" * 10)
                middle, high = np.percentile(times, [50, 95]) * 1e3
                print(f"  after {way:6} median {middle:5.1f} ms, 95% {high:5.1f} ms")
                slowest = max(slowest, high)
            peak = peak_memory(terminal.process.pid)
            agent.kill()
    return [
        ("1,000 nodes: ms from a key to its frame", slowest, "<=", 16),
        ("1,000 nodes: the console's MiB", peak / MIB, "<=", 150),
    ]


def scripted(cluster: Cluster) -> float:
    slowest = 0.0
    for line in ["status", "why", "nodes", "step list", "events", "node resume n1"]:
        times = []
        for _ in range(20):
            began = time.perf_counter()
            cluster.zwerm(*line.split())
            times.append(time.perf_counter() - began)
        print(f"  {line:16} {1e3 * statistics.median(times):5.1f} ms")
        slowest = max(slowest, statistics.median(times))
    return 1e3 * slowest


def traffic() -> Counter[int]:
    """The bytes that each process has sent and received, by the kernel's count."""
    sockets = subprocess.check_output(["ss", "-HOtinp"], text=True).splitlines()
    totals: Counter[int] = Counter()
    for line in sockets:
        fields = Counter({k: int(v) for k, v in re.findall(r"(\w+)[:=](\d+)", line)})
        totals[fields["pid"]] += fields["bytes_sent"] + fields["bytes_received"]
        totals[fields["pid"]] += HEADERS * (fields["segs_out"] + fields["segs_in"])
    return totals


def idle_traffic(folder: Path) -> float:
    with Cluster(folder, AGENTS) as cluster:
        until(lambda: not cluster.zwerm("why")["findings"])
        time.sleep(2 * SECONDS)
        before = traffic()
        time.sleep(6 * SECONDS)
        moved = traffic() - before
        rates = [moved[cluster.pid(node)] / (6 * SECONDS) for node in range(AGENTS)]
    print(f"  {AGENTS} agents: from {min(rates):.0f} to {max(rates):.0f} B/s each")
    return max(rates)


def measure() -> list[Target]:
    with tempfile.TemporaryDirectory(prefix="zwerm-bench-") as place:
        with Cluster(Path(place, "small")) as cluster:
            with Terminal(cluster.command(), SIZE) as terminal:
                terminal.shows("4/4 up")
                core, quiet = most_costly(terminal, "130", SECONDS)
            command, large = scripted(cluster), thousand(cluster)
        with Terminal([cluster.program, "demo"], SIZE) as terminal:
            terminal.shows("model sums-", limit=600)
            _, busy = most_costly(terminal, VIEWS + "mmm", SECONDS / 2)
        control = idle_traffic(Path(place, "large"))
    return [
        ("quiet cluster: the console's % of a core", 100 * core, "<=", 1),
        ("quiet cluster: KB/s to the terminal", quiet / KB, "<=", 2),
        ("busy cluster: KB/s to the terminal", busy / KB, "<=", 20),
        *large,
        ("a scripted command, ms", command, "<=", 150),
        (f"{AGENTS} idle agents: the busiest one's KB/s", control / KB, "<=", 50),
    ]


if __name__ == "__main__":
    simulate(sys.argv[1], *json.loads(Path(sys.argv[2]).read_text()))
