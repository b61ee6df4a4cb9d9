"""Builds and downloads models, serves them on a cluster, and sends them requests."""

import json
import subprocess
from contextlib import contextmanager
from functools import cache
from urllib.request import urlopen

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from harness import LIMIT, ROOT, until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTIL = "distilbert/distilgpt2"
CASES = ROOT / "tests/cases/serving"
VOCABULARY = 96
CONTEXT = 4096


def cases(name, **wanted):
    found = map(json.loads, (CASES / f"{name}.jsonl").read_text().splitlines())
    return [case for case in found if wanted.items() <= case.items()]


@cache
def published(name):
    """Downloads a model from the hub and returns its folder, or skips the test."""
    try:
        wanted = ["*.json", "merges.txt", "model.safetensors"]
        return snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded, so it was not tested: {error}")


def build(family="llama", seed=0, blocks=6, **options):
    """Returns a tiny model with weights large enough for every part to matter."""
    sizes = {"hidden_size": 48, "num_hidden_layers": blocks, "num_attention_heads": 6}
    if family != "bloom":
        sizes["max_position_embeddings"] = CONTEXT
    if family not in ("gpt2", "bloom"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 100}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    sizes["vocab_size"] = VOCABULARY
    return randomise(AutoConfig.for_model(family, **(sizes | tokens | options)), seed)


def randomise(config, seed=0):
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    rng = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(float(is_gain), 0.15, generator=rng)
    return model


def write(model, folder, words=VOCABULARY, **options):
    """Saves the model, with a tokenizer in which token 7 is spelt ``w7``."""
    model.save_pretrained(folder, **options)
    spelt = {f"w{k}": k for k in range(words)}
    tokenizer = Tokenizer(models.WordLevel(spelt, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def amend(file, changes):
    """Sets keys in a file that holds a JSON object."""
    before = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(before | changes))


def largest_gap(model, prompt, answer, tops):
    """Returns how far the logprobs of ``Tiny.decode`` are from the model's."""
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits = model(ids).logits[0, -len(answer) :].float()
    pairs = zip(logits.log_softmax(1).tolist(), tops, strict=True)
    return max(abs(own[k] - p) for own, top in pairs for k, p in top.items())


def spell(ids):
    return " ".join(f"w{k}" for k in ids)


def unspell(text):
    return [int(word[1:]) for word in text.split()]


class Served:
    """A model on a cluster, which is stopped at the end of a ``with`` block."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.do("stop", "--yes", status=None)

    def do(self, verb, *arguments, **options):
        return self.cluster.zwerm("serve", verb, self.name, *arguments, **options)

    def start(self, nodes, *arguments, **options):
        return self.do("start", "--nodes", nodes, *map(str, arguments), **options)

    def status(self, via=None):
        found = self.do("status", via=via)["models"]
        return found[0] if found else {"complete": False, "servers": []}

    def servers(self):
        return {server["node"]: server for server in self.status()["servers"]}

    def spans(self):
        """Returns the spans of the servers that are online."""
        online = (s for s in self.status()["servers"] if s["state"] == "online")
        return sorted((server["start"], server["end"]) for server in online)

    def await_spans(self, *spans):
        until(lambda: self.spans() == sorted(spans), f"the spans {spans}")

    def refusal(self, *arguments, status=1):
        """Returns why a server does not start, and checks that it leaves nothing."""
        message = self.start("n1", *arguments, status=status)["error"]["message"]
        until(lambda: "n1" not in self.servers(), "the failed server to go")
        assert self.cluster.zwerm("nodes", via=1)["nodes"]
        return message

    @contextmanager
    def endpoint(self):
        """Opens an HTTP endpoint on n0, and yields its URL."""
        url = self.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        try:
            yield url
        finally:
            self.do("http", "--node", "n0", "--close")

    @contextmanager
    def client(self):
        """OpenAI's client, at a new endpoint. The GPU check does without it."""
        from openai import OpenAI

        with (
            self.endpoint() as url,
            OpenAI(base_url=url, api_key="none", max_retries=0) as client,
        ):
            yield client

    def ask(self, prompt, tokens, *arguments, via=0):
        command = ["generate", self.name, "--prompt", prompt, *map(str, arguments)]
        return Answer(self.cluster, via, *command, "--max-tokens", str(tokens))

    def raw(self, prompt, tokens, *arguments, via=0):
        return self.ask(prompt, tokens, "--raw", *arguments, via=via)


class Tiny(Served):
    """A made-up model in the cluster's data folder."""

    PROMPT = (5, 80, 31, 2, 64, 17)

    def __init__(self, cluster, name="tiny", model=None, **options):
        super().__init__(cluster, name)
        self.folder = cluster.folder / "data" / name
        self.model = write(model or build(), self.folder, **options)

    def long(self, tokens=1500, via=0):
        """Starts a request that will take a while, and waits for its first tokens."""
        answer = self.raw(spell(self.PROMPT), tokens, via=via)
        answer.take(5)
        return answer

    def decode(self, prompt, tokens):
        """The greedy answer's ids, and for each the likeliest ids' logprobs."""
        body = {"model": self.name, "prompt": prompt, "max_tokens": tokens}
        body = json.dumps(body | {"temperature": 0, "logprobs": 20}).encode()
        with self.endpoint() as url, urlopen(f"{url}/completions", body) as response:
            listed = json.load(response)["choices"][0]["logprobs"]
        tops = listed["top_logprobs"]
        tops = [{unspell(word)[0]: p for word, p in top.items()} for top in tops]
        return unspell("".join(listed["tokens"])), tops

    def check(self, answer, tokens=1500):
        assert len(answer.ids()) == tokens
        self.check_ids(answer.ids())

    def check_ids(self, ids):
        """Checks that each token is transformers' choice, or ties with it."""
        tokens = len(ids)
        logits = self.model(torch.tensor([[*self.PROMPT, *ids[:-1]]])).logits[0]
        logits = logits[-tokens:]
        assert (logits.amax(1) - logits[range(tokens), ids]).max() < 1e-3


class Answer:
    """A running ``zwerm generate``."""

    def __init__(self, cluster, via, *arguments):
        where = ["--json", "--agent", cluster.socket(via)]
        limit = ["timeout", "--foreground", str(3 * LIMIT)]
        self.process = subprocess.Popen(
            [*limit, cluster.program, *where, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self.lines = []

    def take(self, count):
        for _ in range(count):
            self.lines.append(json.loads(self.process.stdout.readline()))
            assert "error" not in self.lines[-1], self.lines[-1]
        return self.lines[-1]

    def end(self, status=0):
        if not self.process.stdout.closed:
            with self.process.stdout as rest:
                self.lines += map(json.loads, rest)
        assert status in (None, self.process.wait()), self.lines[-1:]
        return self.lines

    def ids(self):
        return [line["id"] for line in self.end()]

    def text(self):
        return "".join(line["text"] for line in self.end())

    def routes(self):
        """Returns the routes that the tokens took, each once, in order."""
        return list(dict.fromkeys(" ".join(line["route"]) for line in self.end()))

    def error(self, status=1):
        return self.end(status)[-1]["error"]["message"]
