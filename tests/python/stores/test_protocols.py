"""Both protocols, against captures of the originals and PyTorch's own server."""

import json
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest

from harness import ROOT, peak_memory, until
from stores.clients import (
    GREETING,
    Store,
    frame,
    receive,
    request,
    torch_client,
    torch_server,
)

CASES = ROOT / "tests/cases/store"
# Where CuPy's server is at fault, and we answer with an error.
FAULTS = {
    "set_oversize",
    "get_missing_long",
    "set_short_int",
    "get_missing_non_ascii",
    "length_257",
    "length_negative",
}
GAP_BETWEEN_SEGMENTS = 0.00005
"""Seconds. Without a gap, the server would read many pieces at once."""
BOTH = pytest.mark.parametrize("node", [0, 1], ids=["home", "away"])
PACES = pytest.mark.parametrize("piece", [1 << 20, 1], ids=["whole", "bytewise"])


@pytest.fixture
def store(cluster):
    with Store(cluster, "--world-size", "1") as store:
        yield store


def capture(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def send(bare, data, piece):
    for at in range(0, len(data), piece):
        bare.sendall(data[at : at + piece])
        time.sleep(GAP_BETWEEN_SEGMENTS)


def listed(reply):
    keys, rest = set(), reply[8:]
    while rest:
        end = 8 + struct.unpack_from("<Q", rest)[0]
        keys.add(rest[8:end])
        rest = rest[end:]
    return reply[:8], keys


@pytest.mark.quick
@BOTH
@PACES
def test_pytorchs_capture_replays(store, node, piece):
    lines, connections = capture("c10d-tcpstore.jsonl"), []
    assert len(lines) == 43
    with ExitStack() as stack:
        for line in lines:
            is_new = line["name"].startswith(("connect", "clone"))
            if is_new:
                connections.append(stack.enter_context(store.socket(node, b"")))
            bare = connections[-1 if is_new else 0]
            for turn in line["exchange"]:
                data = bytes.fromhex(turn["hex"])
                if turn["from"] == "client":
                    send(bare, data, piece)
                else:
                    read = listed if line["name"] == "list_keys" else bytes
                    assert read(receive(bare, len(data))) == read(data), line["name"]


@pytest.mark.quick
@BOTH
@PACES
def test_cupys_capture_replays(store, node, piece):
    lines = [line for line in capture("cupy-klv.jsonl") if line["request"]]
    assert len(lines) == 32
    for line in lines:
        with store.socket(node, b"") as bare:
            send(bare, bytes.fromhex(line["request"]), piece)
            if line["name"] == "short_request":
                bare.shutdown(1)
            reply = bare.recv(1000)
        if line["name"] in FAULTS:
            status, length, text = struct.unpack("<ii256s", reply)
            assert status == 1 and 0 < length <= 256 and text.isascii()
        else:
            assert reply.hex() == line["reply"], line["name"]


def random_call(rng):
    def key():
        return rng.choice(["a", "b", "c", "", "d/e", "é"])

    def value():
        texts = ["", "1", " 12abc", "-7", "+3", "x", str(2**63 - 1), str(2**63)]
        return rng.choice([text.encode() for text in texts] + [rng.randbytes(3000)])

    keys = [key() for _ in range(rng.randrange(4))]
    return rng.choice(
        [
            ("set", key(), value()),
            ("compare_set", key(), value(), value()),
            ("get", key()),
            ("add", key(), rng.randint(-9, 9)),
            ("check", keys),
            ("wait", keys),
            ("num_keys",),
            ("delete_key", key()),
            ("append", key(), value()),
            ("multi_get", keys),
            ("multi_set", keys, [value() for _ in keys]),
            ("queue_push", key(), value()),
            ("queue_pop", key(), rng.random() < 0.5),
            ("queue_len", key()),
            ("list_keys",),
            ("barrier", f"barrier{rng.randrange(30)}", rng.randint(1, 3)),
        ]
    )


def answers(port, calls):
    """A client whose connection is closed on it makes another."""
    # Without a client that stays, the job would end with the first connection.
    client, _staying = torch_client(port), torch_client(port)
    for name, *arguments in calls:
        # A call that must wait is given little time, and any other all that it needs.
        lacks = {"get": [arguments[:1]], "queue_pop": [arguments[:1]]}.get(
            name, arguments
        )
        if name == "barrier":
            waits = client.add(arguments[0], 0) + 1 < arguments[1]
        else:
            waits = name in (
                "get",
                "wait",
                "multi_get",
                "queue_pop",
            ) and not client.check(lacks[0])
        client.set_timeout(timedelta(seconds=0.01 if waits else 60))
        try:
            answer = getattr(client, name)(*arguments)
            yield sorted(answer) if name == "list_keys" else answer
        except RuntimeError as error:
            yield type(error).__name__
            if type(error).__name__ == "DistNetworkError":
                client = torch_client(port)


@BOTH
def test_random_calls_are_answered_as_pytorchs_server_answers_them(store, node):
    rng, server = random.Random(node), torch_server()
    calls = [random_call(rng) for _ in range(1500)]
    ours, theirs = (
        list(answers(port, calls)) for port in (store.ports[node], server.port)
    )
    for call, our, their in zip(calls, ours, theirs, strict=True):
        assert our == their, call
    assert {"DistNetworkError", "DistStoreError", "QueueEmptyError"} < set(
        map(str, ours)
    )


def test_both_clients_and_the_operator_see_the_same_keys(store, tmp_path):
    torch, cupy = store.torch(1), store.cupy(2)
    cupy["number"], cupy["id"] = 2**40, bytes(range(128))
    assert (torch.add("number", 2), torch.get("id")) == (2**40 + 2, bytes(range(128)))
    (tmp_path / "value").write_bytes(b"\xff\x00\r\n")
    store("set", "text", "héllo")
    store("set", "binary", "--file", tmp_path / "value")
    assert torch.get("text") == cupy["text"] == "héllo".encode()
    assert torch.get("binary") == b"\xff\x00\r\n"
    assert store("get", "number")["value"] == str(2**40 + 2)
    assert store("get", "binary")["base64"] == "/wANCg=="
    assert "no key" in store("get", "nope", status=1)["error"]["message"]
    torch.set("long", "x" * (8 << 20))
    assert torch.check(["long"]) and store("get", "long", via=0)["value"] == "x" * (
        8 << 20
    )
    with pytest.raises(RuntimeError, match="CuPy can be sent 255"):
        cupy["long"]


@BOTH
def test_writes_just_before_a_close_are_applied_in_order(store, node):
    appends = (request(0x09, b"/log", b"%d," % n) for n in range(5000))
    client = store.torch(2)
    # As PyTorch's client does, it has a ping answered first.
    with store.socket(node, GREETING + b"\x0d" + bytes(4)) as bare:
        assert receive(bare, 4) == bytes(4)
        bare.sendall(b"".join(appends) + request(0x01, b"/end", b""))
    client.wait(["end"])
    assert client.get("log") == b"".join(b"%d," % n for n in range(5000))


def test_bad_input_closes_that_connection_alone_and_takes_no_memory(own_cluster):
    store, huge = Store(own_cluster, "--world-size", "2"), struct.pack("<Q", 2**63)
    bystander = store.torch(1)
    before = [peak_memory(own_cluster.pid(node)) for node in (0, 1)]
    wrong = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x00\x01\x02\x03\x04",
        request(0x03, b"/k"),
        GREETING * 2,
        GREETING + b"\x13",
        GREETING + b"\x01" + huge,
        GREETING + request(0x01, b"/k") + huge,
        GREETING + request(0x01, b"/k", (8 << 20) + 1),
        GREETING + request(0x03, 8193),
        GREETING + b"\x0a" + huge,
        GREETING + request(0x06, 1, b"/x") * 2,
    ]
    for node in (0, 1):
        for data in wrong:
            with store.socket(node, data) as bare:
                assert receive(bare, 1) == b"", data
        promises = [
            store.socket(node, GREETING + request(1, b"/k", 8 << 20) + b"x")
            for _ in range(50)
        ]
        whole = [GREETING + request(0x01, b"/k", b"value"), frame(1, b"k\0bvalue")]
        for data in whole:
            for cut in range(min(len(data), 40)):
                store.socket(node, data[:cut]).close()
        rng = random.Random(node)
        for _ in range(200):
            store.socket(
                node, GREETING + bytes([rng.randrange(20)]) + rng.randbytes(40)
            ).close()
        for bare in promises:
            bare.close()
    until(lambda: store("show")["clients"] == 1)
    assert bystander.num_keys() == 0
    assert all(
        peak_memory(own_cluster.pid(node)) - before[node] < 20 << 20 for node in (0, 1)
    )
    assert until(lambda: own_cluster.findings("store_refused"))


@BOTH
def test_a_client_that_never_reads_holds_up_no_other(store, node):
    client = store.torch(node)
    client.set("big", "x" * (4 << 20))
    assert client.check(["big"])
    before = peak_memory(store.cluster.pid(node))
    with store.socket(node, GREETING + request(0x03, b"/big") * 2000) as deaf:
        assert receive(deaf, 8) == struct.pack("<Q", 4 << 20)
        assert [client.add("n", 1) for _ in range(500)] == list(range(1, 501))
        assert peak_memory(store.cluster.pid(node)) - before < 100 << 20


def test_many_clients_that_stall_with_long_replies_are_closed(store):
    client = store.torch(1)
    client.set("big", "x" * (8 << 20))
    assert client.check(["big"])
    before = peak_memory(store.cluster.pid(0))
    with ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(store.socket(0, GREETING + request(0x03, b"/big")))
        until(lambda: "stalled" in str(store.cluster.findings("store_refused")))
        until(lambda: store("show")["clients"] <= 17)
        assert peak_memory(store.cluster.pid(0)) - before < 50 << 20
        assert client.multi_get(["big", "big"]) == [b"x" * (8 << 20)] * 2


def test_a_full_store_and_a_full_endpoint_refuse_and_say_why(cluster):
    with Store(cluster, "--memory", "1KiB", "--connections", "2") as store:
        first, second = store.torch(1), store.torch(1)
        with store.socket(1, GREETING + b"\x07") as third:
            assert receive(third, 8) == b""
        with pytest.raises(RuntimeError, match="2 connections"):
            store.cupy(1)["a"]
        until(lambda: "2 connections" in str(cluster.findings("store_refused")))
        first.set("a", "x" * 800)
        assert first.check(["a"])
        with pytest.raises(RuntimeError, match="store is full"):
            store.cupy(2)["b"] = bytes(200)
        with pytest.raises(RuntimeError, match="--world-size"):
            store.cupy(2).barrier()
        first.set("b", "x" * 800)
        with pytest.raises(RuntimeError):
            first.num_keys()
        assert "full" in store("set", "b", "x" * 800, status=1)["error"]["message"]
        assert second.list_keys() == ["a"] and second.delete_key("a")
        store.cupy(2)["b"] = bytes(200)


def test_a_thousand_waiters_are_all_listed_and_all_released(store):
    with ExitStack() as stack:
        wait = GREETING + request(0x06, 1, b"/go")
        waiters = [stack.enter_context(store.socket(n % 4, wait)) for n in range(1000)]
        until(lambda: len(store("show")["waiting"]) == 1000)
        store("set", "go", "1")
        assert all(receive(bare, 1) == b"\0" for bare in waiters)


@pytest.mark.quick
def test_pytorchs_barrier_holds_each_time_that_its_key_is_used(store):
    def rank(node):
        client = store.torch(node)
        for round in range(1, 201):
            client.add("arrivals", 1)
            client.barrier("b", 4)
            assert client.add("arrivals", 0) >= 4 * round
        return client

    with ThreadPoolExecutor(4) as pool:
        clients = list(pool.map(rank, range(4)))
    assert clients[0].get("b") == b"800"
