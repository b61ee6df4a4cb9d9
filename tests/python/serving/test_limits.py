"""The HTTP ports against oversized, unfinished and foreign requests."""

import http.client
import json
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import LIMIT, Cluster, peak_memory, until
from serving.models import Tiny, build

MAX_BODY = 8 << 20
SMALL = {"prompt": "w1", "max_tokens": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """On an agent of its own, whose memory stays under 300 MB whatever it is sent."""
    settings = ["metrics.address=127.0.0.1:0"]
    with Cluster(tmp_path_factory.mktemp("limits"), 1, settings) as cluster:
        tiny = Tiny(cluster, model=build(blocks=1))
        template = "{% for m in messages %}{{ m.content }} {% endfor %}"
        (tiny.folder / "chat_template.jinja").write_text(template)
        tiny.start("n0")
        url = tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        tiny.port = urlsplit(url).port
        tiny.metrics_port = urlsplit(cluster.events("metrics")[0].split()[-1]).port
        assert post(tiny, SMALL)[0] == 200
        yield tiny


@pytest.fixture(autouse=True)
def bounded_memory(tiny):
    yield
    assert peak_memory(tiny.cluster.pid(0)) < 300e6


def send(port, method, path, body=None, headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=LIMIT)) as link:
        link.request(method, path, body, dict(headers))
        response = link.getresponse()
        return response.status, response.read().decode()


def post(tiny, body, route="completions", headers=()):
    body = json.dumps(body) if isinstance(body, dict) else body
    return send(tiny.port, "POST", f"/v1/{route}", body, headers)


def connect(port, first=b""):
    link = socket.create_connection(("127.0.0.1", port), LIMIT)
    link.sendall(first)
    return link


def announce(size):
    lines = [
        "POST /v1/completions HTTP/1.1",
        "Host: localhost",
        f"Content-Length: {size}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def status(link):
    """``None`` if it is closed without a response."""
    line = link.recv(12, socket.MSG_WAITALL)
    return int(line[9:]) if line else None


def padded(size):
    return json.dumps(SMALL).encode().ljust(size)


def head_pid(tiny):
    children = Path(f"/proc/{tiny.cluster.pid(0)}/task").glob("*/children")
    pids = [pid for file in children for pid in file.read_text().split()]
    return next(
        p
        for p in pids
        if b"head" in Path(f"/proc/{p}/cmdline").read_bytes().split(b"\0")
    )


def test_a_body_is_taken_up_to_its_limit(tiny):
    assert post(tiny, padded(MAX_BODY))[0] == 200
    assert post(tiny, padded(MAX_BODY + 1))[0] == 413
    # In chunks, without a length.
    assert post(tiny, iter([padded(MAX_BODY)]))[0] == 200
    assert post(tiny, iter([padded(MAX_BODY), b" "]))[0] == 413
    with connect(tiny.port, announce(1 << 40)) as link:
        assert status(link) == 413


def test_headers_are_taken_up_to_their_limit(tiny):
    start = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nX: "
    for size, expected in ((32 << 10, 200), ((32 << 10) + 1, 431)):
        with connect(tiny.port, start.ljust(size - 4, b"x") + b"\r\n\r\n") as link:
            assert status(link) == expected


def test_unfinished_uploads_share_one_budget(tiny):
    with ExitStack() as stack:
        links = [connect(tiny.port, announce(MAX_BODY)) for _ in range(100)]
        for link in links:
            stack.enter_context(link)

        def answered():
            return select.select(links, [], [], 0)[0]

        until(lambda: len(answered()) >= 92, "the refusals")
        refused = answered()
        held = [link for link in links if link not in refused]
        assert len(held) == 8
        assert {status(link) for link in refused} == {429}
        body = padded(MAX_BODY)
        for link in held:
            link.sendall(body[:-1])

        assert post(tiny, SMALL)[0] == 200
        assert post(tiny, body)[0] == 429
        # An answer that is not streamed is kept within the same budget.
        listing = {"prompt": "w1", "max_tokens": 200, "logprobs": 20}
        assert post(tiny, listing)[0] == 429
        assert post(tiny, listing | {"stream": True})[0] == 200
        for link in held:
            link.sendall(body[-1:])
        assert {status(link) for link in held} == {200}
    until(lambda: post(tiny, body)[0] == 200, "the budget to be free")
    assert post(tiny, listing)[0] == 200


def test_huge_chats_and_prompts_are_refused_in_little_memory(tiny):
    def chat(count, content="w1"):
        message = {"role": "user", "content": content}
        return {"messages": [message] * count, "max_tokens": 1}

    def compact(body):
        return json.dumps(body, separators=(",", ":"))

    words = "w1 " * ((4 << 20) // 3)
    cases = [
        ("chat/completions", chat(200_000), "fewer messages"),
        ("chat/completions", chat(1, words[:-9]), "context is 4096"),
        ("completions", {"prompt": words, "n": 16}, "context is 4096"),
        ("completions", {"prompt": words + "w1"}, "4194304 bytes at most"),
        ("completions", {"prompt": [1] * (1 << 20), "n": 16}, "context is 4096"),
        ("completions", {"prompt": [1] * 4_000_000}, "fewer tokens"),
        ("completions", SMALL | {"metadata": [{"": 0}] * 1_000_000}, "and objects"),
        ("completions", SMALL | {"stop": words, "n": 16}, "stop strings"),
    ]
    head = head_pid(tiny)
    before = peak_memory(head)
    for route, body, cause in cases:
        with ThreadPoolExecutor(4) as pool:
            arguments = [tiny] * 4, [compact(body)] * 4, [route] * 4
            for code, text in pool.map(post, *arguments):
                assert (code, cause in text) == (400, True), text
    assert peak_memory(head) - before < 100e6

    # The object, its three keys, the prompt and the list count towards the 65,536.
    for count, expected in ((65_530, 200), (65_531, 400)):
        assert post(tiny, SMALL | {"metadata": ['"[{,'] * count})[0] == expected
    # A long text of few tokens fits.
    assert post(tiny, SMALL | {"prompt": ("w1" + " " * 100) * 4000})[0] == 200


def test_a_web_page_cannot_use_a_port_without_a_key(tiny, tmp_path):
    def statuses(headers):
        headers = {"Content-Type": "text/plain"} | headers
        scrape = send(tiny.metrics_port, "GET", "/metrics", headers=headers)
        return post(tiny, SMALL, headers=headers)[0], scrape[0]

    hosts = ["example.org", "localhost.example.org:80", "192.0.2.1"]
    origins = ["https://example.org", "http://127.0.0.1.example.org", "null"]
    foreign = [{"Host": h} for h in hosts] + [{"Origin": o} for o in origins]
    for headers in foreign:
        assert statuses(headers) == (403, 403), headers
    local = [
        {"Host": "LocalHost:1"},
        {"Host": "[::1]:1"},
        {"Origin": "http://localhost:3000"},
    ]
    for headers in local:
        assert statuses(headers) == (200, 200), headers

    # With a key, a proxy in front may pass on any name.
    (key := tmp_path / "key").write_text("sesame")
    listen = ["http", "--node", "n0", "--listen", f"127.0.0.1:{tiny.port}"]
    tiny.do(*listen, "--api-key-file", key)
    try:
        for headers in foreign:
            signed = headers | {"Authorization": "Bearer sesame"}
            assert (statuses(headers)[0], statuses(signed)[0]) == (401, 200)
    finally:
        tiny.do(*listen)


@pytest.mark.parametrize(
    ("port", "path", "most"),
    [("port", "/v1/models", 1024), ("metrics_port", "/metrics", 64)],
)
def test_connections_are_bounded(tiny, port, path, most):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    port = getattr(tiny, port)
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    with ExitStack() as stack:

        def is_admitted():
            return status(stack.enter_context(connect(port, request))) == 200

        for _ in range(most):
            until(is_admitted, "earlier tests' connections to end")
        with connect(port) as link:
            assert status(link) == 503
    with ExitStack() as stack:
        until(is_admitted, "a free slot")


def test_clients_that_stall_are_cut_off(tiny):
    def silent(port, first):
        with connect(port, first) as link:
            return status(link)

    def idle():
        request = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
        with connect(tiny.port, request) as link, link.makefile("rb") as all_of_it:
            return all_of_it.read().count(b"HTTP/1.1 200")

    def trickle(first, piece, count=1000):
        with connect(tiny.port, first) as link:
            for _ in range(count):
                if select.select([link], [], [], 0.5)[0]:
                    break
                link.sendall(piece)
            try:
                return status(link)
            except ConnectionResetError:
                return None

    def unread():
        asked = {"prompt": "w1", "max_tokens": 4000, "logprobs": 20, "n": 8}
        body = json.dumps(asked | {"stream": True}).encode()
        with connect(tiny.port, announce(len(body)) + body):
            until(lambda: tiny.servers()["n0"]["cache_used"], "the answer to begin")
            until(lambda: not tiny.servers()["n0"]["cache_used"], limit=2 * LIMIT)
            return {request["ending"] for request in tiny.status()["requests"]}

    def timed(client, *arguments):
        began = time.monotonic()
        return client(*arguments), time.monotonic() - began

    whole, piece = padded(100), b" " * (40 << 10)
    clients = [
        (None, 10, silent, tiny.port, b""),
        (None, 10, silent, tiny.metrics_port, b"GET /metrics HT"),
        (None, 10, trickle, b"GET /v1/models HTTP/1.1\r\nX: ", b"x"),
        (1, 10, idle),
        (408, 10, silent, tiny.port, announce(MAX_BODY) + padded(MAX_BODY - 1)),
        (408, 10, trickle, announce(1000), b" "),
        # Slow, and yet above the least rate.
        (200, 12, trickle, announce(100 + 24 * len(piece)) + whole, piece, 24),
        ({"its client left"}, 20, unread),
    ]
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(timed, *client[2:]) for client in clients]
        for (expected, least, *_), future in zip(clients, running, strict=True):
            outcome, seconds = future.result(2 * LIMIT)
            assert (outcome, seconds >= least) == (expected, True)
