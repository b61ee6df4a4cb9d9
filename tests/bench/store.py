"""PyTorch's client against our store, at its home and away, and against its own."""

import json
import os
import selectors
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from harness import Cluster, until
from stores.clients import GREETING, Store, receive, request

SECONDS = 0.5
TURNS = 15
WAITERS = 1000
SERVER = """
import sys
from stores import clients
server = clients.torch_server()
print(server.port, flush=True)
sys.stdin.read()
"""
CLIENT = """
import json, sys, time
from functools import cache
from stores import clients
connect = cache(clients.torch_client)
for port, call, start, end in map(json.loads, sys.stdin):
    client = connect(port)
    client.set("id", "x" * 128)
    once = {"get": lambda: client.get("id"), "add": lambda: client.add("n", 1)}[call]
    once()
    time.sleep(max(0, start - time.monotonic()))
    calls = 0
    while time.monotonic() < end:
        once()
        calls += 1
    print(calls, flush=True)
"""


def python(stack, source):
    quiet = os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return stack.enter_context(
        subprocess.Popen([sys.executable, "-c", source], text=True, env=quiet, **pipes)
    )


def rate(clients, port, call):
    start = time.monotonic() + 0.05
    for client in clients:
        print(
            json.dumps([port, call, start, start + SECONDS]),
            file=client.stdin,
            flush=True,
        )
    return sum(int(client.stdout.readline()) for client in clients) / SECONDS


def release(port, key):
    """The seconds from one set until the last of the waiters has been told."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        sockets = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(WAITERS + 1)
        ]
        for bare in sockets:
            bare.sendall(GREETING + b"\x0d\0\0\0\0")
            assert len(receive(bare, 4)) == 4
        for bare in sockets[1:]:
            bare.sendall(request(0x06, 1, key) + b"\x07")
            assert len(receive(bare, 8)) == 8
            selector.register(bare, selectors.EVENT_READ)
        # An endpoint looks once for new connections' processes, which is not timed.
        time.sleep(1)
        began = time.perf_counter()
        sockets[0].sendall(request(0x01, key, b"1"))
        while selector.get_map():
            for ready, _ in selector.select():
                assert selector.unregister(ready.fileobj).fileobj.recv(1) == b"\0"
        return time.perf_counter() - began


def measure(folder):
    """By server and case, the median of turns that alternate between the two."""
    with Cluster(folder, 2) as cluster, ExitStack() as stack:
        store = Store(cluster)
        ports = {
            "zwerm": store.ports[0],
            "torch": int(python(stack, SERVER).stdout.readline()),
            "away": store.ports[1],
        }
        clients = [python(stack, CLIENT) for _ in range(8)]
        for port in ports.values():
            rate(clients, port, "get")
        until(lambda: store("show")["clients"] == 16)
        cases = {
            f"{call} {count}": (call, count)
            for call in ("get", "add")
            for count in (1, 8)
        }
        turns = {(server, case): [] for server in ports for case in [*cases, "release"]}
        for turn in range(TURNS):
            for case, (call, count) in cases.items():
                for server, port in ports.items():
                    turns[server, case].append(rate(clients[:count], port, call))
            for server, port in ports.items():
                turns[server, "release"].append(
                    release(port, f"/{server}{turn}".encode())
                )
        return {key: statistics.median(figures) for key, figures in turns.items()}
