"""Models from the hub, against a mock of it on loopback."""

import fcntl
import hashlib
import json
import os
import signal
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from harness import LIMIT, Cluster, until
from serving.models import Served, build, write

COMMIT = "c0ffee" * 6 + "abcd"
NAME, WEIGHTS = "acme/tiny", "model.safetensors"


def etag(name, data):
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class Hub(ThreadingHTTPServer):
    """A folder as the gated model ``acme/tiny``, which was once ``acme/former``."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Files)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.token = "Bearer sesame"
        # Each request's method, file, token and time; each download's file and start.
        # A request for only a file's first bytes counts as the method PEEK.
        self.requests, self.fetched = [], []
        # By method and file: the statuses and headers of the next responses.
        self.troubles = {}
        # Files that are spoilt on the way, and another host that has the weights.
        self.spoilt, self.storage = set(), None
        # While it is clear, a download of weights stalls halfway, and then breaks off.
        self.go_on, self.breaks_off = threading.Event(), False

    def stop(self):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class Files(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        token = self.headers["Authorization"]
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        method = "PEEK" if last else self.command
        hub.requests.append((method, name, token, time.time()))
        if troubles := hub.troubles.get((method, name)):
            return self.reply(*troubles.pop(0))
        if self.path.startswith("/acme/former/"):
            moved = self.path.replace("former", "tiny")
            return self.reply(307, {"Location": hub.url * (name == WEIGHTS) + moved})
        if token != hub.token or not self.path.startswith(f"/{NAME}/resolve/"):
            return self.reply(401, {})
        headers = {"X-Repo-Commit": COMMIT}
        if not (hub.folder / name).exists():
            return self.reply(404, headers)
        data = (hub.folder / name).read_bytes()
        if hub.storage and name == WEIGHTS:
            headers |= {"X-Linked-Etag": etag(name, data), "X-Linked-Size": len(data)}
            return self.reply(302, headers | {"Location": hub.storage.url + self.path})
        if last:
            self.reply(206, {"Content-Length": int(last) + 1})
            self.wfile.write(data[: int(last) + 1])
            return None
        start = int(first)
        headers |= {
            "ETag": f'"{etag(name, data)}"',
            "Content-Length": len(data) - start,
        }
        self.reply(206 if start else 200, headers)
        return name, data, start

    def do_GET(self):
        if not (found := self.do_HEAD()):
            return
        hub, (name, data, start) = self.server, found
        hub.fetched.append((name, start))
        if name in hub.spoilt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if hub.breaks_off and start == 0 and name.endswith(".safetensors"):
            self.wfile.write(data[: len(data) // 2])
            hub.go_on.wait(LIMIT)
        else:
            self.wfile.write(data[start:])


@contextmanager
def running(folder):
    hub = Hub(folder)
    threading.Thread(target=hub.serve_forever, args=[0.01]).start()
    try:
        yield hub
    finally:
        hub.stop()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running(tmp_path / "hub") as hub:
        hub.model = write(build(blocks=2), hub.folder)
        hub.home = tmp_path / "home"
        hub.home.mkdir()
        (hub.home / "token").write_text("sesame\n")
        hub.blobs = hub.home / "hub/models--acme--tiny/blobs"
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(hub.home))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def model(hub, tmp_path):
    with Cluster(tmp_path / "cluster", 2) as cluster:
        yield Served(cluster, NAME)


def check_answer(hub, model, via=0):
    expected = hub.model.generate(torch.tensor([[1, 2]]), max_new_tokens=5)
    assert model.raw("w1 w2", 5, via=via).ids() == expected[0, 2:].tolist()


def cached(hub, name):
    path = try_to_load_from_cache(NAME, name, hub.home / "hub")
    return Path(path).read_bytes() if path else None


def download_all(hub):
    """As ``hf download`` does, which notes nothing about the files that are absent."""
    options = {"cache_dir": hub.home / "hub", "endpoint": hub.url, "token": "sesame"}
    for file in hub.folder.iterdir():
        hf_hub_download(NAME, file.name, **options)


def test_only_a_spans_shards_are_fetched_into_the_hubs_own_cache(hub, model):
    (hub.folder / WEIGHTS).unlink()
    hub.model = write(build(), hub.folder, max_shard_size="50KB")
    hub.breaks_off = True
    (hub.home / "token").unlink()
    assert "needs a token" in str(model.start("n0", status=1))
    (hub.home / "token").write_text("sesame\n")
    model.start("n0", "--span", "4:6", "--detach")
    until(lambda: "fetching model-" in model.servers()["n0"]["text"])
    assert model.servers()["n0"]["progress"]["total"] > 10_000
    hub.go_on.set()
    model.await_spans((4, 6))

    index = json.loads((hub.folder / "model.safetensors.index.json").read_text())
    span = ("model.layers.4.", "model.layers.5.")
    own = {file for k, file in index["weight_map"].items() if k.startswith(span)}
    shards = [each for each in hub.fetched if each[0].endswith(".safetensors")]
    assert {name for name, _ in shards} == own
    assert len(own) < len(set(index["weight_map"].values())) / 2
    assert [start > 0 for _, start in shards] == [False, True] * len(own)
    for name in own:
        assert cached(hub, name) == (hub.folder / name).read_bytes()

    model.start("n1", "--span", "0:4")
    check_answer(hub, model)
    assert len(set(hub.fetched)) == len(hub.fetched)

    hub.stop()
    model.do("stop")
    model.start("n0")
    check_answer(hub, model)


def test_the_stored_type_is_known_before_a_shard_is_fetched(hub, model):
    config = (hub.folder / "config.json").read_text()
    assert '"float32"' in config
    hub.model.half().save_pretrained(hub.folder)
    (hub.folder / "config.json").write_text(config)
    model.start("n0")
    first = model.servers()["n0"]
    assert first["weights"] == "f16"

    # Its successor finds the shard in the cache, and must need the same memory.
    os.kill(first["pid"], signal.SIGKILL)
    until(lambda: model.servers()["n0"]["restarts"] == 1)
    model.await_spans((0, 2))


def test_a_whole_model_in_the_cache_is_served_without_the_hub(hub, model):
    download_all(hub)
    hub.stop()
    model.start("n0", "--span", "0:1")
    model.start("n1", "--span", "1:2")
    check_answer(hub, model)


def test_a_file_that_neither_the_cache_nor_the_hub_gives_is_named(hub, model):
    model.start("n0")
    hub.stop()
    message = model.raw("w1", 1).error()
    assert (
        f"tokenizer.json is not in the cache, and {hub.url} does not answer" in message
    )


def test_a_damaged_shard_in_the_cache_is_refused(hub, model):
    download_all(hub)
    with max(hub.blobs.iterdir(), key=os.path.getsize).open("r+b") as blob:
        blob.seek(-8, os.SEEK_END)
        blob.write(bytes(8))
    assert "do not match the hub's checksum" in model.refusal()


def test_a_damaged_config_in_the_cache_is_refused(hub, model):
    download_all(hub)
    blob = hub.blobs / etag("config.json", cached(hub, "config.json"))
    blob.write_text(blob.read_text().replace("1e-06", "1e+06"))
    assert "config.json does not match the hub's checksum" in model.refusal()


def test_a_file_is_not_taken_for_absent_because_the_hub_is_busy(hub, model):
    download_all(hub)
    (hub.blobs.parent / "snapshots" / COMMIT / "generation_config.json").unlink()
    hub.troubles = {("HEAD", "generation_config.json"): [(429, {"Retry-After": 361})]}
    assert "whether it has a generation_config.json" in model.refusal()


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_a_file_that_is_spoilt_on_the_way_never_enters_the_cache(hub, model, name):
    hub.spoilt = {name}
    assert "does not match its checksum" in model.refusal()
    assert cached(hub, name) is None
    assert not list(hub.blobs.glob("*.incomplete"))


def test_a_partial_file_is_resumed_and_checked(hub, model):
    data = (hub.folder / WEIGHTS).read_bytes()
    hub.blobs.mkdir(parents=True)
    partial = hub.blobs / f"{etag(WEIGHTS, data)}.incomplete"
    # As two writers that append to one file leave it.
    partial.write_bytes(data[:1000] * 2)
    model.start("n0")
    assert [start for name, start in hub.fetched if name == WEIGHTS] == [2000, 0]
    assert cached(hub, WEIGHTS) == data
    assert not partial.exists()


def test_nodes_share_a_cache_in_which_locks_do_nothing(hub, model):
    data = (hub.folder / WEIGHTS).read_bytes()
    locks = hub.home / "hub/.locks/models--acme--tiny"
    lock = locks / f"{etag(WEIGHTS, data)}.lock"
    hub.breaks_off = True
    model.start("n0", "--detach")
    until(lambda: any(p.stat().st_size for p in hub.blobs.glob(f"{lock.stem}*")))
    with lock.open() as held, pytest.raises(BlockingIOError):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # Without this file, the next worker gets a lock of its own.
    lock.unlink()
    model.start("n1")
    assert cached(hub, WEIGHTS) == data

    # The first download goes on after the second has finished.
    hub.go_on.set()
    model.await_spans((0, 2), (0, 2))
    assert cached(hub, WEIGHTS) == data
    assert not list(hub.blobs.glob("*.incomplete"))
    check_answer(hub, model)
    check_answer(hub, model, via=1)


def test_the_token_follows_a_redirect_only_within_the_hub(hub, model):
    with running(hub.folder) as hub.storage:
        hub.storage.token = None
        former = Served(model.cluster, "acme/former")
        former.start("n0")
        check_answer(hub, former)
    assert {request[1:3] for request in hub.storage.requests} == {(WEIGHTS, None)}
    assert {token for _, _, token, _ in hub.requests} == {hub.token}


def test_a_busy_hub_is_asked_again_later(hub, model):
    date = int(time.time()) + 8
    hub.troubles = {
        ("HEAD", "config.json"): [(429, {"Retry-After": 2})],
        ("GET", "config.json"): [(500, {}), (503, {})],
        ("GET", WEIGHTS): [(429, {"Retry-After": formatdate(date, usegmt=True)})],
    }
    model.start("n0")
    check_answer(hub, model)

    def times(*request):
        return [when for *asked, _, when in hub.requests if tuple(asked) == request]

    first, second, *_ = times("HEAD", "config.json")
    assert second - first >= 2
    first, second, third = times("GET", "config.json")
    assert (second - first >= 0.5, third - second >= 1) == (True, True)
    assert times("GET", WEIGHTS)[1] >= date


def test_a_hub_that_asks_for_too_long_a_wait_is_named_or_done_without(hub, model):
    overloaded = {("HEAD", "config.json"): [(429, {"Retry-After": 361})]}
    hub.troubles = {request: [*replies] for request, replies in overloaded.items()}
    assert "HTTP 429, and asks to be left alone for 361s" in model.refusal()
    download_all(hub)
    hub.troubles = overloaded
    model.start("n0")
    check_answer(hub, model)
