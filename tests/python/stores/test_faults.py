"""Stores whose agents are killed, frozen or out of disk."""

import random
import shutil
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import DistNetworkError, DistStoreError

from harness import LIMIT, Cluster, golden, until
from harness.mounts import Mount
from harness.waiting import await_random_moment
from stores.clients import GREETING, Store, frame, request


def test_fifty_kills_of_the_home_leave_exact_totals(own_cluster):
    store, stop = Store(own_cluster, "--world-size", "3"), threading.Event()
    rounds, rng = [0, 0, 0], random.Random(0)
    cupys = [store.cupy(node) for node in (1, 2, 3)]

    def rank(index):
        client, cupy, totals = store.torch(index + 1), cupys[index], []
        while not client.check([f"stop{rounds[index]}"]):
            round = rounds[index] + 1
            # The padding makes the journal long enough to be compacted.
            client.set(f"last{index}", f"{round:<20000}")
            client.append(f"log{index}", f"{round},")
            totals.append(client.add("total", 1))
            if index == 0 and stop.is_set():
                client.set(f"stop{round}", "")
                client.num_keys()
            client.barrier("b", 3) if round % 2 else cupy.barrier()
            assert client.add("total", 0) >= 3 * round
            rounds[index] = round
        return totals, client

    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(rank, index) for index in range(3)]
        try:
            for _ in range(50):
                goal = min(rounds) + 3
                until(
                    lambda goal=goal: (
                        min(rounds) >= goal or any(r.done() for r in ranks)
                    )
                )
                await_random_moment(rng, within=0.45)
                own_cluster.kill(0)
                own_cluster.revive()
        finally:
            stop.set()
        totals = sorted(total for rank in ranks for total in rank.result(LIMIT)[0])
    client, count = store.torch(0), rounds[0]
    assert rounds == [count] * 3 and totals == list(range(1, 3 * count + 1))
    assert int(client.get("b")) == 3 * ((count + 1) // 2)
    for index in range(3):
        assert int(client.get(f"last{index}")) == count
        assert client.get(f"log{index}").decode() == "".join(
            f"{n + 1}," for n in range(count)
        )
    assert not (store.folder() / "journal-0").exists(), "it was never compacted"
    assert sum(file.stat().st_size for file in store.folder().iterdir()) < 40 << 20


@pytest.mark.quick
def test_a_write_with_a_later_reply_survives_and_so_does_all_before_a_tear(
    own_cluster,
):
    store = Store(own_cluster, "--on", "n0")
    for number in range(1, 6):
        client = store.torch(0)
        client.set("k", str(number))
        client.check([])
        own_cluster.kill(0)
        own_cluster.revive()
        assert store.torch(0).get("k") == str(number).encode()
    store("set", "k", "kept")
    own_cluster.kill(0)
    with (store.folder() / "journal-0").open("ab") as journal:
        journal.write(struct.pack("<QQ", 10_000, 0) + b"x" * 5000)
    own_cluster.revive()
    assert store.torch(0).get("k") == b"kept"
    until(lambda: own_cluster.events("store_journal_torn"))

    own_cluster.kill(0)
    snapshot = store.folder() / "snapshot"
    whole = snapshot.read_bytes()
    snapshot.write_bytes(whole[:-1] + b"!")
    own_cluster.revive()
    until(
        lambda: (
            "snapshot: it is damaged" in str(own_cluster.findings("store_unavailable"))
        )
    )
    assert "damaged" in store("get", "k", status=1)["error"]["message"]
    snapshot.write_bytes(whole)
    assert store.torch(0).get("k") == b"kept"


@pytest.mark.parametrize(
    "blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"]
)
def test_while_its_home_is_down_a_store_is_unavailable_and_timeouts_hold(
    own_cluster, blow
):
    store = Store(own_cluster)
    hasty, patient = store.torch(1, timeout=0.2), store.torch(2)
    with ThreadPoolExecutor() as pool:
        own_cluster.signal(0, blow)
        try:
            adding = pool.submit(patient.add, "n", 1)
            for _ in range(2):
                with pytest.raises(DistStoreError, match="timeout"):
                    hasty.get("n")
            until(
                lambda: (
                    "its home n0 is down"
                    in str(own_cluster.findings("store_unavailable", via=1))
                )
            )
            assert not store("show", via=1)["available"] and not adding.done()
        finally:
            own_cluster.signal(
                0, signal.SIGCONT
            ) if blow == signal.SIGSTOP else own_cluster.revive()
        assert adding.result(LIMIT) == 1
    assert hasty.add("n", 1) == 2


def test_no_client_waits_beyond_the_stores_patience_and_a_lost_home_can_be_closed(
    own_cluster,
):
    store = Store(own_cluster, "--patience", "5s", "--world-size", "2")
    busy, idle = store.torch(1), store.torch(1)
    own_cluster.kill(0)
    with pytest.raises(DistNetworkError):
        busy.add("n", 1)
    with pytest.raises(RuntimeError, match="n0 has been unavailable"):
        store.cupy(2).barrier()
    own_cluster.revive()
    until(lambda: store("show")["clients"] == 1)
    assert not idle.check(["other"])

    folder = store.folder()
    own_cluster.kill(0)
    (down,) = until(lambda: own_cluster.findings("node_down", via=1))
    assert down["remedy"].endswith("`zwerm store close s`, then `zwerm node forget n0`")
    assert "n0 is down" in store("set", "k", "1", status=6)["error"]["message"]
    store("close", "--yes")
    own_cluster.revive()
    until(lambda: not folder.exists())


def test_a_waiter_on_a_killed_node_does_not_count_and_its_port_comes_back(own_cluster):
    store = Store(own_cluster, "--world-size", "2")
    with store.socket(1, frame(3)), ThreadPoolExecutor() as pool:
        until(lambda: store("show")["waiting"])
        own_cluster.kill(1)
        until(lambda: not store("show")["waiting"][0]["reachable"])
        second = pool.submit(store.cupy(2).barrier)
        shown = until(lambda: len((shown := store("show"))["waiting"]) == 2 and shown)
        assert shown["awaited"][0]["missing"] == ["n1"] and not second.done()
        own_cluster.revive()
        store.cupy(1).barrier()
        second.result(LIMIT)


def test_clients_are_closed_and_not_misled_when_the_home_has_lost_what_it_confirmed(
    own_cluster,
):
    store = Store(own_cluster)
    client, journal = store.torch(1), store.folder() / "journal-0"
    assert client.add("n", 1) == 1
    length = journal.stat().st_size
    assert client.add("n", 1) == 2
    own_cluster.kill(0)
    with journal.open("r+b") as file:
        file.truncate(length)
    own_cluster.revive()
    with pytest.raises(DistNetworkError):
        client.add("n", 1)
    assert store.torch(1).get("n") == b"1"


def test_on_a_full_disk_nothing_is_answered_until_there_is_room(tmp_path):
    with Mount("tmpfs", tmp_path / "c", "size=4m") as mount:
        cluster = Cluster(tmp_path / "c", 2)
        cluster.enter = mount.enter
        with cluster, ThreadPoolExecutor() as pool:
            store = Store(cluster)
            clients, filler = [store.torch(0), store.torch(1)], mount.fill()
            for client in clients:
                client.append("log", "x" * 10_000)
            answers = [pool.submit(client.num_keys) for client in clients]
            try:
                (finding,) = until(lambda: cluster.findings("store_unavailable"))
                assert "No space left" in finding["text"] and not any(
                    a.done() for a in answers
                )
            finally:
                filler.unlink()
            assert [answer.result(LIMIT) for answer in answers] == [1, 1]
            assert len(clients[0].get("log")) == 20_000


def test_a_cut_between_an_endpoint_and_the_home_loses_and_repeats_nothing(make_hosts):
    hosts = make_hosts(nodes=3)
    store = Store(hosts, "--on", "n1")
    source = f"""
        import socket, struct
        bare = socket.create_connection(("127.0.0.1", {store.ports[1]}))
        bare.sendall({GREETING})
        while sys.stdin.readline():
            bare.sendall({request(0x04, b"/n", 1)})
            print(struct.unpack("<q", bare.recv(8))[0])
    """
    client = hosts.script(1, source, enter=hosts.hosts[1].enter)
    print(file=client.stdin, flush=True)
    assert client.stdout.readline() == "1\n"
    hosts.cut([0], [1])
    print("\n", file=client.stdin, flush=True)
    until(lambda: "not reached n0" in str(hosts.findings("store_unavailable", via=2)))
    hosts.heal()
    assert [client.stdout.readline() for _ in range(2)] == ["2\n", "3\n"]
    assert store("get", "n")["value"] == "3"


def test_a_stored_store_opens_whole(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        store = Store(cluster)
        cluster.kill(0)
        for file in store.folder().iterdir():
            if file.name != "port":
                file.unlink()
        (tmp_path / "n0/stores.json").unlink()
        shutil.copytree(
            golden.FOLDER / "stored-1/store", store.folder(), dirs_exist_ok=True
        )
        cluster.revive()
        client = store.torch(0)
        assert sorted(client.list_keys()) == [
            "after",
            "b",
            "before",
            "log",
            "n",
            "number",
            "operator",
        ]
        assert client.multi_get(["before", "after", "log", "n"]) == [
            b"1",
            b"2",
            b"abcd",
            b"12",
        ]
        assert [client.queue_pop("q") for _ in range(2)] == [b"one", b"two"]
        assert store.cupy(0)["number"] == 7
        assert {w["for"] for w in store("show")["waiting"]} == {"barrier", "key"}
