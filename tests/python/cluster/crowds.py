"""Generates load for the tests and the benchmark: many requests, or many members."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from averaging.steps import outcomes, start
from harness import LIMIT
from serving.models import Tiny, spell

VALUES = 10_000


def chain_of_two(cluster):
    """A tiny model with three blocks on each of two agents, and its endpoint's URL."""
    tiny = Tiny(cluster)
    tiny.start("n0", "--span", "0:3", "--threads", "1", "--detach")
    tiny.start("n1", "--span", "3:6", "--threads", "1", "--detach")
    tiny.await_spans((0, 3), (3, 6))
    url = tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
    complete(url, 1, 1)
    return tiny, url


def complete(url, clients, requests):
    """Sends two-token requests, and returns each one's status, text and seconds."""
    body = {"model": "tiny", "prompt": spell(Tiny.PROMPT)}
    body = json.dumps(body | {"max_tokens": 2, "temperature": 0})

    def ask(connection):
        began = time.monotonic()
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", body, headers)
        response = connection.getresponse()
        answer = json.load(response)
        text = answer["choices"][0]["text"] if response.status == 200 else answer
        return response.status, str(text), time.monotonic() - began

    def client(_):
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=LIMIT)
        try:
            return [ask(connection) for _ in range(requests // clients)]
        finally:
            connection.close()

    with ThreadPoolExecutor(clients) as pool:
        return [answer for own in pool.map(client, range(clients)) for answer in own]


def crowd(cluster, members, values=VALUES):
    """Attaches that many members to one run, half on each of two agents."""
    arrays = [np.full(values, k, np.float32) for k in range(members)]
    nodes = [k % 2 for k in range(members)]
    tensors = [[array] for array in arrays]
    return arrays, cluster.attach(tensors, nodes, min_group_size=members)


def one_round(averagers):
    results = outcomes(start(averagers))
    failures = [result for result in results if isinstance(result, Exception)]
    assert not failures, failures[:3]
    return results


def cpu_seconds(cluster):
    """Returns the CPU time that all of the cluster's agents have used."""
    pids = [cluster.pid(node) for node in range(cluster.nodes)]
    files = [
        file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")
    ]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9
