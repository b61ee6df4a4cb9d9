"""Where a model comes from, and what is said when it cannot be served."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from harness import LIMIT, Cluster, until
from served import Served, Tiny, build, spell, write

COMMIT = "c0ffee" * 6 + "abcd"


class Hub(ThreadingHTTPServer):
    """A folder as the private model ``acme/tiny``. Each shard breaks off once."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Files)
        self.folder, self.fetched, self.go_on = folder, [], threading.Event()


class Files(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        is_let_in = self.headers["Authorization"] == "Bearer sesame"
        if not is_let_in or not self.path.startswith("/acme/tiny/resolve/"):
            return self.send_error(401)
        data = file.read_bytes() if file.exists() else b""
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response((206 if start else 200) if data else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        return file.name, data, start

    def do_GET(self):
        name, data, start = self.do_HEAD()
        self.server.fetched.append((name, start))
        if start == 0 and name.endswith(".safetensors"):
            self.wfile.write(data[: len(data) // 2])
            self.server.go_on.wait(LIMIT)
        else:
            self.wfile.write(data[start:])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as hub:
        hub.model = write(build(), hub.folder, max_shard_size="50KB")
        threading.Thread(target=hub.serve_forever).start()
        hub.home = tmp_path / "home"
        hub.home.mkdir()
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(hub.home))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        yield hub
        hub.go_on.set()
        hub.shutdown()


def test_only_a_spans_shards_are_fetched_into_the_hubs_own_cache(hub, tmp_path):
    with Cluster(tmp_path / "cluster", 2) as cluster:
        model = Served(cluster, "acme/tiny")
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
            cached = try_to_load_from_cache("acme/tiny", name, hub.home / "hub")
            with open(cached, "rb") as file:
                assert file.read() == (hub.folder / name).read_bytes()

        model.start("n1", "--span", "0:4")
        expected = hub.model.generate(torch.tensor([[1, 2]]), max_new_tokens=5)
        assert model.raw("w1 w2", 5).ids() == expected[0, 2:].tolist()
        assert len(set(hub.fetched)) == len(hub.fetched)

        hub.shutdown()
        hub.server_close()
        model.do("stop")
        model.start("n0")
        assert model.raw("w1 w2", 5).ids() == expected[0, 2:].tolist()


def refusal(model, *arguments, status=1):
    """Why it does not start. Nothing is left of the attempt, and the agent is up."""
    message = model.start("n1", *arguments, status=status)["error"]["message"]
    until(lambda: "n1" not in model.servers(), "the failed server to go")
    assert model.cluster.zwerm("nodes", via=1)["nodes"]
    return message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, 'the architecture "mamba" is not supported'),
        ({"quantization_config": {}}, "quantized already"),
        ({"rope_scaling": {"type": "longrope"}}, '"longrope" is not supported'),
        ({"intermediate_size": 64}, "config.json implies [64, 48]"),
        ({"num_hidden_layers": 7}, "no tensor layers.6."),
    ],
)
def test_a_model_that_cannot_be_computed_is_refused(cluster, change, words):
    tiny = Tiny(cluster)
    config = tiny.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert words in refusal(tiny)


def test_a_file_that_is_cut_off_is_named(cluster):
    tiny = Tiny(cluster)
    file = tiny.folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "model.safetensors: it is cut off" in refusal(tiny)


def test_a_model_that_does_not_fit_says_what_it_needs(cluster):
    tiny = Tiny(cluster)
    assert "it does not fit" in refusal(tiny, "--blocks", 6, "--memory", "1MB")
    assert "has only 6 blocks" in refusal(tiny, "--span", "4:7")
    assert "outside the data roots" in refusal(Served(cluster, "/etc"), status=4)


def test_a_prompt_beyond_the_context_is_refused(cluster):
    with Tiny(cluster, "short", build(max_position_embeddings=40)) as tiny:
        tiny.start("n1")
        message = tiny.raw(spell(range(40)), 1).error(2)
        assert "has 40 tokens, and the model's context is 40" in message
        last = tiny.raw(spell(range(30)), 100).end()[-1]
        assert (last["finish"], last["usage"]["completion_tokens"]) == ("length", 10)


def test_no_libtorch_is_named(tmp_path):
    program = tmp_path / "worker"
    with Cluster(tmp_path, 2, [f"worker.program={program}"]) as cluster:
        tiny = Tiny(cluster)
        assert "n1 has no worker" in refusal(tiny)
        program.write_text("#!/bin/sh\necho libtorch_cpu.so: not found >&2; exit 127")
        program.chmod(0o755)
        assert "libtorch_cpu.so: not found" in refusal(tiny)
        assert "libtorch_cpu.so: not found" in refusal(tiny, "--devices", "cpu")


def test_a_node_with_other_weights_can_neither_serve_nor_be_the_head(cluster):
    other = build()
    other.model.layers[1].mlp.up_proj.weight[3, 4] += 1e-3
    for node, model in enumerate([build(), other, build()]):
        write(model, cluster.folder / f"data/n{node}/own")
    with Served(cluster, "{node}/own") as model:
        model.start("n0", "--span", "0:3")
        assert "not those of n0" in refusal(model, "--span", "3:6")
        model.start("n2", "--span", "3:6")
        assert model.raw("w1", 3).routes() == ["n0 n2"]
        assert "n1 has other weights" in model.raw("w1", 3, via=1).error()
    with Served(cluster, "{node}/own") as model:
        model.start("n0,n1,n2", "--blocks", 3, status=1)
        model.await_spans((0, 3), (3, 6))
        assert model.raw("w1", 3).routes() == ["n0 n2"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="nothing was served on a GPU")
def test_a_gpu_gives_the_same_answer(cluster):
    with Tiny(cluster) as tiny:
        tiny.start("n0", "--devices", 0)
        assert tiny.servers()["n0"]["device"] == "cuda:0"
        tiny.check(tiny.long(300), 300)
