"""Stores on a cluster, and their clients: PyTorch's, CuPy's and bare sockets."""

import importlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import zipfile
from datetime import timedelta
from functools import cache
from pathlib import Path

from torch.distributed import TCPStore

from harness import LIMIT

CUPY = "cupy-cuda12x==14.3.0"
GREETING = bytes.fromhex("00cef7853c")


class Store:
    def __init__(self, cluster, *options, name="s", home="n0"):
        self.cluster, self.name = cluster, name
        self.opened = cluster.zwerm("store", "open", name, "--home", home, *options)
        endpoints = self.opened["endpoints"].items()
        self.ports = {int(n[1:]): int(at.rsplit(":", 1)[1]) for n, at in endpoints}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("close", "--yes")

    def __call__(self, verb, *words, **options):
        return self.cluster.zwerm("store", verb, self.name, *words, **options)

    def torch(self, node, timeout=LIMIT):
        return torch_client(self.ports[node], timeout)

    def cupy(self, node):
        return cupy().TCPStoreProxy("127.0.0.1", self.ports[node])

    def socket(self, node, sent=GREETING):
        bare = socket.create_connection(("127.0.0.1", self.ports[node]), LIMIT)
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bare.sendall(sent)
        return bare

    def folder(self, node=0):
        (folder,) = (self.cluster.folder / f"n{node}/stores").glob(f"{self.name}.*")
        return folder


def torch_client(port, timeout=LIMIT):
    return TCPStore(
        "127.0.0.1", port, is_master=False, timeout=timedelta(seconds=timeout)
    )


def torch_server():
    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def request(opcode, *fields):
    """Encodes a request in PyTorch's protocol. A field is bytes or a number."""
    encoded = (
        struct.pack("<q", f) if isinstance(f, int) else struct.pack("<Q", len(f)) + f
        for f in fields
    )
    return bytes([opcode]) + b"".join(encoded)


def frame(action, body=b""):
    """Encodes a request in CuPy's protocol."""
    return struct.pack("<ii256s", action, len(body), body)


def receive(bare, length):
    """Reads ``length`` bytes, or fewer if the connection closes."""
    data = bytearray()
    try:
        while len(data) < length and (
            more := bare.recv(min(length - len(data), 1 << 20))
        ):
            data += more
    except ConnectionResetError:
        pass
    return bytes(data)


@cache
def cupy_folder():
    """CuPy's three store modules, from its wheel. The rest of it needs CUDA."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zwerm")
    folder = caches / CUPY.replace("==", "-")
    if not folder.exists():
        caches.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=caches) as draft:
            fetch = ["pip", "download", "--quiet", "--no-deps", "--dest", draft, CUPY]
            subprocess.run([sys.executable, "-m", *fetch], check=True)
            with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
                for name in ("_store", "_store_actions", "_klv_utils"):
                    wheel.extract(
                        f"cupyx/distributed/{name}.py", Path(draft, "modules")
                    )
            Path(draft, "modules").rename(folder)
    return folder


@cache
def cupy():
    sys.path.append(str(cupy_folder()))
    return importlib.import_module("cupyx.distributed._store")
