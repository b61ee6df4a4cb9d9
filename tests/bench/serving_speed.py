"""SmolLM2-135M through agents, beside transformers in this process."""

import json
import math
import os
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from signal import SIGKILL

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import zwerm
from harness import Cluster, peak_memory, until
from serving import speeds
from serving.models import SMOL, Served, cases, published

TURNS = 7
TOKENS = 64
LONG_PROMPT = 512
AT_ONCE = 8
KILLS = 10
RIVERS = cases("greedy")[0]


class Peer(speeds.Transformers):
    def __init__(self) -> None:
        # The tests' own modules set one thread as they are imported.
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        folder = published(SMOL)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        super().__init__(model.requires_grad_(False))
        prose = "\n".join(topics[name] for name in ("types", "execmodel"))
        ids = AutoTokenizer.from_pretrained(folder)(prose).input_ids
        self.text = torch.tensor(ids[: 8 * LONG_PROMPT]).view(-1, LONG_PROMPT)

    def perplexity(self, blocks: zwerm.RemoteBlocks, is_int8: bool) -> float:
        """With the output layer rounded as a head rounds it."""
        base, output = self.model.model, self.model.lm_head.weight
        if is_int8:
            scales = output.abs().amax(1, keepdim=True) / 127
            output = (output / scales).round() * scales
        states = base.norm(blocks(base.embed_tokens(self.text)))
        losses = (
            torch.nn.functional.cross_entropy(own[:-1] @ output.T, ids[1:]).item()
            for own, ids in zip(states, self.text, strict=True)
        )
        return math.exp(statistics.mean(losses))


class Ours(Served):
    """A copy of the model under a name of its own, with an endpoint on n0."""

    def __init__(self, cluster: Cluster, name: str, peer: Peer | None = None) -> None:
        """With a peer, the weights are stored as that holds them."""
        super().__init__(cluster, name)
        folder = cluster.folder / "data" / name
        shutil.copytree(published(SMOL), folder, copy_function=_link)
        if peer:
            for file in ("model.safetensors", "config.json", "generation_config.json"):
                (folder / file).unlink()
            peer.model.save_pretrained(folder)

    def open(self, nodes: str, *options: str) -> "Ours":
        self.start(nodes, *options)
        url = self.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        self.http = speeds.Endpoint(url)
        self.http.times([RIVERS["prompt_ids"]], 2)
        return self

    def blocks(self, *span: int) -> zwerm.RemoteBlocks:
        return zwerm.RemoteBlocks(self.name, *span, agent=self.cluster.socket(0))


def _link(source: str, target: str) -> None:
    os.symlink(os.path.realpath(source), target)


def decode(entrant: speeds.Entrant) -> float:
    return speeds.decode(entrant, RIVERS["prompt_ids"], TOKENS)


def together(model: Ours, count: int) -> float:
    asked = [[*RIVERS["prompt_ids"], *RIVERS["output_ids"][:k]] for k in range(count)]
    return speeds.together(model.http, asked, TOKENS)


def medians(entrants: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Returns median timings. The systems alternate, after one warm-up each."""
    turns = [{name: run() for name, run in entrants.items()} for _ in range(TURNS + 1)]
    found = {name: statistics.median(t[name] for t in turns[1:]) for name in entrants}
    for name, rate in found.items():
        print(f"{name:36}{rate:8.1f} tokens/s")
    return found


def rates(cluster: Cluster, peer: Peer) -> tuple[dict[str, float], int]:
    """Returns the rates, and the peak memory of a node with 10 blocks and no head."""
    chain = ["n0,n1,n2", "--blocks", "10"]
    three = Ours(cluster, "f32").open(*chain)
    int8 = Ours(cluster, "int8").open(*chain, "--dtype", "int8")
    wide = Ours(cluster, "wide", peer).open(*chain)
    one = Ours(cluster, "one").open("n0")
    for model in (three, wide, one):
        pieces = model.http.stream(RIVERS["prompt_ids"], 32)
        assert "".join(pieces) == RIVERS["output_text"]
    prompt = peer.text[0].tolist()
    found = medians(
        {
            "transformers": lambda: decode(peer),
            "3 agents": lambda: decode(three.http),
            "1 agent": lambda: decode(one.http),
            "3 agents, int8": lambda: decode(int8.http),
            "3 agents, weights stored as f32": lambda: decode(wide.http),
            "prefill, transformers": lambda: speeds.prefill(peer, prompt),
            "prefill, 3 agents": lambda: speeds.prefill(three.http, prompt),
            "1 request": lambda: together(three, 1),
            "8 requests": lambda: together(three, AT_ONCE),
        }
    )
    peaks = [peak_memory(pid) for pid in (cluster.pid(1), three.servers()["n1"]["pid"])]
    print(
        f"n1's agent peaks at {peaks[0] / 1e6:.0f} MB, "
        f"its worker at {peaks[1] / 1e6:.0f} MB."
    )
    exact, rounded = (peer.perplexity(m.blocks(), m is int8) for m in (three, int8))
    print(
        f"Perplexity: {exact:.3f} in f32, "
        f"{rounded:.3f} in int8 ({rounded / exact - 1:+.2%})."
    )
    return found, sum(peaks)


def pause_beyond_prefill(cluster: Cluster, peer: Peer) -> float:
    """Returns the longest pause when the middle server is killed in mid-answer."""
    model, prompt = Ours(cluster, "spare"), peer.text[0].tolist()
    model.start("n1,n3", "--span", "10:20")
    model.start("n2", "--span", "20:30")
    model.open("n0", "--span", "0:10")
    expected, worst = list(model.http.stream(prompt, TOKENS)), (0.0, 0.0)
    for kill in range(KILLS):
        until(lambda: len(model.spans()) == 4, "a spare")
        began = time.perf_counter()
        model.blocks(10, 20)(torch.randn(1, LONG_PROMPT, 576))
        rebuilding = time.perf_counter() - began
        servers, pieces, times = model.servers(), [], []
        for piece in model.http.stream(prompt, TOKENS):
            pieces.append(piece)
            times.append(time.perf_counter())
            if len(pieces) == 1:
                running = [
                    r for r in model.status(via=0)["requests"] if not r["ending"]
                ]
                victim = running[0]["route"][1]["label"]
                agent = cluster.pid(int(victim[1]))
                os.kill(agent if kill % 2 else servers[victim]["pid"], SIGKILL)
        assert pieces == expected
        assert len(cluster.events("failover")) == kill + 1
        pause = max(later - earlier for earlier, later in pairwise(times))
        worst = max(worst, (pause, rebuilding))
        cluster.revive()
    print(
        f"Longest pause over {KILLS} kills: {worst[0]:.2f} s, "
        f"with a prefill of {worst[1]:.2f} s."
    )
    return worst[0] - worst[1]


def planning(program: Path) -> tuple[float, float]:
    """Returns the planner's longest time and worst share of the bound, in 10 swarms."""
    rng, seconds, shares = random.Random(0), [], []
    for _ in range(10):
        servers = [
            {"num_blocks": rng.randint(2, 40), "throughput": rng.uniform(1, 1000)}
            for _ in range(200)
        ]
        question, began = (
            json.dumps({"blocks": 126, "servers": servers}),
            time.perf_counter(),
        )
        answer = subprocess.check_output(
            [program, "serve", "plan", "-"], input=question.encode()
        )
        seconds.append(time.perf_counter() - began)
        bound = sum(s["num_blocks"] * s["throughput"] for s in servers) / 126
        shares.append(json.loads(answer)["bottleneck"] / bound)
    return max(seconds), min(shares)
