"""Unmodified jobs that meet at a store, and what the operator sees of them."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import LIMIT, golden, until
from harness.terminals import is_open
from stores.clients import GREETING, Store, cupy_folder, frame, receive, request

ALLREDUCE = """
import os, torch, torch.distributed as dist
if port := os.environ.get("STORE_PORT"):
    store = dist.TCPStore("127.0.0.1", int(port), is_master=False)
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
else:
    dist.init_process_group("gloo")
total = torch.tensor([10.0 ** dist.get_rank()])
dist.all_reduce(total)
print(total.item())
dist.barrier()
dist.destroy_process_group()
"""
CUPY_RANK = """
import sys
sys.path.append(sys.argv[1])
from cupyx.distributed._store import TCPStoreProxy
client, rank = TCPStoreProxy("127.0.0.1", int(sys.argv[2])), int(sys.argv[3])
for round in range(2000):
    if round % 100 == 0:
        client[f"at{rank}"] = round
    client.barrier()
    if round % 100 == 0:
        assert client[f"at{(rank + 1) % 8}"] == round
print("passed")
"""


def run_all(launches):
    """Each is the arguments of Python, and variables."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables},
            stdout=subprocess.PIPE,
            text=True,
        )
        for arguments, variables in launches
    ]
    try:
        printed = [
            process.communicate(timeout=3 * LIMIT)[0].split()[-1:]
            for process in processes
        ]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [word for words in printed for word in words]


@pytest.mark.parametrize("way", ["in code", "variables", "torchrun"])
def test_gloo_ranks_on_two_nodes_meet_and_all_reduce(cluster, tmp_path, way):
    script = tmp_path / "job.py"
    script.write_text(ALLREDUCE)

    def launch(rank):
        told = store.opened["launch"][f"n{rank + 1}"]
        place = {"RANK": str(rank), "WORLD_SIZE": "2"}
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--local-addr=127.0.0.1",
        ]
        return {
            "in code": ([script], place | {"STORE_PORT": str(store.ports[rank + 1])}),
            "variables": ([script], place | told["variables"]),
            "torchrun": ([*torchrun, *told["torchrun"].split(), script], {}),
        }[way]

    with Store(cluster) as store:
        assert run_all([launch(0), launch(1)]) == ["11.0"] * 2
        shown = until(lambda: (shown := store("show"))["clients"] == 0 and shown)
        assert shown["leftovers"] == shown["keys"] > 0
        if way != "in code":
            assert run_all([launch(0), launch(1)]) == ["11.0"] * 2


def test_eight_cupy_clients_pass_two_thousand_barriers(cluster):
    with Store(cluster, "--world-size", "8") as store:
        ranks = [
            (["-c", CUPY_RANK, cupy_folder(), store.ports[n % 4], n], {})
            for n in range(8)
        ]
        assert run_all(ranks) == ["passed"] * 8


def test_a_cupy_waiter_that_has_left_no_longer_counts(cluster):
    with (
        Store(cluster, "--world-size", "2", "--on", "n1,n2") as store,
        ThreadPoolExecutor() as pool,
    ):
        with store.socket(1, frame(3)):
            until(lambda: store("show")["waiting"])
        until(lambda: not store("show")["waiting"])
        second = pool.submit(store.cupy(2).barrier)
        shown = until(
            lambda: (s := store("show"))["waiting"] and s["waiting"][0]["pid"] and s
        )
        (waiter,), (awaited,) = shown["waiting"], shown["awaited"]
        assert (waiter["node"], waiter["for"], waiter["pid"]) == (
            "n2",
            "barrier",
            os.getpid(),
        )
        assert (awaited["arrived"], awaited["missing"], second.done()) == (
            1,
            ["n1"],
            False,
        )
        store.cupy(1).barrier()
        second.result(LIMIT)


def test_a_rank_that_is_missing_from_a_barrier_is_named(cluster, monkeypatch):
    source = f"""
        import socket
        bare = socket.create_connection(("127.0.0.1", int(os.environ["PORT"])))
        bare.sendall({GREETING})
        sys.stdin.readline()
        bare.sendall({request(0x12, b"/start", 3)})
        print(bare.recv(1).hex())
    """
    with Store(cluster, "--world-size", "3") as store:
        ranks = []
        for rank in range(3):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("PORT", str(store.ports[rank]))
            ranks.append(cluster.script(rank, source))
        for rank in ranks[:2]:
            print(file=rank.stdin, flush=True)
        (finding,) = until(lambda: cluster.findings("store_wait", via=3))
        assert finding["nodes"] == ["n2"]
        assert (
            f'n2 (rank 2, pid {ranks[2].pid}): 2 of 3 arrived at barrier "start"'
            in finding["text"]
        )
        for shown in (store("show"), store("show", via=3)):
            waiting = sorted(
                (w["node"], w["rank"], w["pid"], w["key"]) for w in shown["waiting"]
            )
            assert waiting == [(f"n{n}", n, ranks[n].pid, "start") for n in (0, 1)]
            assert 4 < shown["waiting"][0]["seconds"] < LIMIT
        golden.check_documents("store-documents.jsonl", cluster.zwerm)
        print(file=ranks[2].stdin, flush=True)
        assert [rank.stdout.readline() for rank in ranks] == ["00\n"] * 3
        until(lambda: not cluster.findings("store_wait"))


def test_an_earlier_jobs_keys_are_for_the_operator_alone_and_reset_clears_them(cluster):
    with Store(cluster) as store, Store(cluster, name="other") as other:
        earlier, neighbour = store.torch(1), other.torch(1)
        earlier.set("address", "old")
        earlier.add("count", 5)
        neighbour.set("own", "1")
        del earlier
        until(lambda: store("show")["leftovers"] == 2)
        later = store.torch(2)
        later.set("fresh", "1")
        assert later.add("count", 1) == 1
        assert not later.check(["address"]) and not later.check(["own"])
        assert cluster.text("store", "get", "s", "address") == "old"
        assert {k["key"]: k["is_leftover"] for k in store("show")["listed"]} == {
            "address": True,
            "count": False,
            "fresh": False,
        }

        with store.socket(3, GREETING + request(0x06, 1, b"/address")):
            (waiting,) = until(lambda: cluster.findings("store_wait"))
            assert "an earlier job set that key" in waiting["remedy"]
        until(lambda: not store("show")["waiting"])

        assert "--yes" in store("reset", status=2)["error"]["hint"]
        assert store("reset", "--dry-run")["dry_run"] and later.num_keys() == 2
        with store.socket(3, GREETING + request(0x12, b"/b", 2)) as stranded:
            until(lambda: store("show")["waiting"])
            store("reset", "--yes")
            assert receive(stranded, 1) == b""
        assert (later.num_keys(), neighbour.num_keys()) == (0, 1)
        assert store("show")["keys"] == 0


@pytest.mark.quick
def test_it_listens_on_loopback_alone_unless_told_and_close_leaves_nothing(cluster):
    with Store(cluster, "--on", "n1") as store:
        port, client = store.ports[1], store.torch(1)
        assert list(store.ports) == [1] and not is_open(port, "127.0.0.2")
        assert Store(cluster, "--on", "n1").ports == store.ports
        assert (
            "other settings"
            in store("open", "--home", "n2", status=1)["error"]["message"]
        )
        folders = [store.folder(node) for node in (0, 1)]
        client.set("k", "1")
    with pytest.raises(RuntimeError):
        client.num_keys()
    until(lambda: not any(folder.exists() for folder in folders))
    assert not is_open(port) and cluster.zwerm("store", "list")["stores"] == []
    with Store(cluster, "--expose", "127.0.0.2", "--port", str(port)) as store:
        assert set(store.opened["endpoints"].values()) == {f"127.0.0.2:{port}"}
        assert len(store.ports) == 4 and store("show")["keys"] == 0
        assert is_open(port, "127.0.0.2") and not is_open(port)


def test_what_cannot_be_opened_says_why_and_leaves_no_store(cluster):
    def error(*words, status=1, **options):
        return json.dumps(
            cluster.zwerm("store", *words, status=status, **options)["error"]
        )

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "in use" in error("open", "s", "--home", "n0", "--port", port)
    assert "no node n9" in error("open", "s", "--home", "n9")
    assert "no node n9" in error("open", "s", "--home", "n0", "--on", "n1,n9")
    assert "from 1 to" in error(
        "open", "s", "--home", "n0", "--world-size", "0", status=2
    )
    assert "that node alone" in error("open", "s", "--home", "n0", status=4, via=0)
    assert "no store s" in error("show", "s")
    assert cluster.zwerm("store", "list")["stores"] == []
    assert cluster.zwerm("store", "open", "s", "--home", "n0", "--on", "n0", via=0)[
        "endpoints"
    ]
    assert "that node alone" in error("close", "s", "--yes", status=4, via=1)
    cluster.zwerm("store", "close", "s", "--yes", via=0)
