"""Times generation through an HTTP endpoint, and with transformers in this process."""

import http.client
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import torch

from harness import LIMIT

Prompt = list[int]


class Transformers:
    def __init__(self, model: Any) -> None:
        self.model = model

    def times(self, prompts: list[Prompt], tokens: int) -> list[float]:
        """Of the start and each step. This bare loop is faster than ``generate``."""
        ids, cache = torch.tensor(prompts, device=self.model.device), None
        times = [time.perf_counter()]
        with torch.inference_mode():
            for _ in range(tokens):
                # The cache's argument has changed its name, but not its place.
                step = self.model(ids, None, None, cache, logits_to_keep=1)
                ids, cache = step.logits.argmax(-1), step.past_key_values
                ids.tolist()
                times.append(time.perf_counter())
        return times


class Endpoint:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc

    def stream(self, prompt: Prompt, tokens: int) -> Iterator[str]:
        asked = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
        link = http.client.HTTPConnection(self._address, timeout=LIMIT)
        link.request("POST", "/v1/completions", json.dumps(asked | {"stream": True}))
        with link.getresponse() as events:
            for line in events:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["text"]
        link.close()

    def times(self, prompts: list[Prompt], tokens: int) -> list[float]:
        """Of the start, and of when all requests have had each token."""

        def ask(prompt: Prompt) -> list[float]:
            times = [time.perf_counter() for _ in self.stream(prompt, tokens)]
            assert len(times) == tokens, f"an answer ended after {len(times)} tokens"
            return times

        with ThreadPoolExecutor(len(prompts)) as pool:
            began = time.perf_counter()
            return [began, *map(max, zip(*pool.map(ask, prompts), strict=True))]


Entrant = Transformers | Endpoint


def decode(entrant: Entrant, prompt: Prompt, tokens: int) -> float:
    """In tokens a second, as the others here."""
    times = entrant.times([prompt], tokens + 1)
    return tokens / (times[-1] - times[1])


def prefill(entrant: Entrant, prompt: Prompt) -> float:
    began, ended = entrant.times([prompt], 1)
    return len(prompt) / (ended - began)


def together(entrant: Entrant, prompts: list[Prompt], tokens: int) -> float:
    """From the first request to the last token."""
    times = entrant.times(prompts, tokens)
    return len(prompts) * tokens / (times[-1] - times[0])
