"""Who reduces what: uneven links, clients, auxiliaries, and members of one agent."""

import numpy as np
import pytest

import zwerm
from averaging.steps import assert_whole, average, members, outcomes, start
from harness import Cluster, until


def shares(cluster):
    return [round(member["share"], 2) for member in cluster.members().values()]


def test_slices_follow_the_measured_links_and_a_change_in_them(make_hosts):
    hosts = make_hosts()
    for node, rate in enumerate(["200mbit", "200mbit", "200mbit", "25mbit"]):
        hosts.shape(node, rate, burst="64kb")
    arrays, averagers = members(hosts, 1_500_000)
    assert_whole(arrays, average(averagers))
    assert shares(hosts)[3] == 0
    assert 15e6 < 8 * hosts.members()["n3"]["bandwidth"] < 35e6
    hosts.shape(0, "10mbit", burst="64kb")
    until(lambda: average(averagers) and shares(hosts)[0] == 0)


def test_a_declared_bandwidth_stands_in_for_a_measurement(cluster):
    arrays = [np.full(2_000_000, 2.0**k, np.float32) for k in range(4)]
    averagers = []
    for node, rate in enumerate(["100Mbit", "50 Mbit/s", "3MB/s", "3MB/s"]):
        averagers += cluster.attach([[arrays[node]]], nodes=[node], bandwidth=rate)
    assert_whole(arrays, average(averagers))
    assert shares(cluster) == [0.83, 0.17, 0, 0]
    for wrong in ("100", "fast", 100):
        with pytest.raises(zwerm.InvalidArgument, match="200Mbit"):
            cluster.attach([[arrays[0]]], bandwidth=wrong)


@pytest.mark.parametrize("size", [10, 100_000])
def test_clients_that_nobody_can_dial_take_part(make_hosts, size):
    hosts = make_hosts(firewalled=[2, 3])
    arrays = [np.full(size, 2.0**k, np.float32) for k in range(4)]
    averagers = hosts.attach([[a] for a in arrays[:2]], min_group_size=4)
    averagers += hosts.attach([[a] for a in arrays[2:]], nodes=[2, 3], client=True)
    for _ in range(3):
        results = average(averagers, allow_retries=False)
        assert len(results[0].members) == 4
        assert_whole(arrays, results)
    assert shares(hosts)[2:] == [0, 0]


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_clients_alone_wait_for_an_auxiliary_to_reduce_for_them(cluster, codec):
    arrays = [
        [np.full(100_000, 2.0**k, np.float32), np.full(3, k, np.float16)]
        for k in range(3)
    ]
    controls = start(cluster.attach(arrays, client=True, codec=codec), weight=[1, 1, 2])
    until(lambda: any("not a client" in s["wait"]["text"] for s in cluster.steps()))
    [auxiliary] = cluster.attach([None], nodes=[3], auxiliary=True)
    for result in [auxiliary.step(), *outcomes(controls)]:
        assert (result.members, result.auxiliaries) == (["n0", "n1", "n2"], ["n3"])
        assert result.weight == 4
    for singles, halves in arrays:
        np.testing.assert_allclose(singles, 2.75, rtol=1e-6)
        assert (halves == 1.25).all()


def test_clients_are_told_when_their_only_reducer_has_nan(cluster):
    averagers = cluster.attach([[np.ones(2)], [np.ones(2)]], client=True)
    averagers += cluster.attach([[np.full(2, np.nan)]], nodes=[2])
    assert all(isinstance(o, zwerm.NotFinite) for o in outcomes(start(averagers)))


def test_an_agent_assists_by_itself_and_the_run_outlives_it(tmp_path):
    with Cluster(tmp_path, settings=["averaging.assist=test"]) as cluster:
        arrays = [np.full(100_000, 2.0**k, np.float32) for k in range(3)]
        averagers = cluster.attach([[array] for array in arrays])
        until(lambda: "n3#0" in average(averagers)[0].auxiliaries)
        assert not cluster.zwerm("why")["findings"]
        cluster.kill(3)
        arrays[0][:] = 10
        [result, *_] = average(averagers)
        assert len(result.members) == 3
        assert "n3#0" not in result.auxiliaries
        np.testing.assert_allclose(arrays, (10 + 2 * 7 / 3) / 3, rtol=1e-6)


def test_members_of_one_agent_use_no_network(make_hosts):
    hosts = make_hosts(nodes=1)
    arrays = [np.full(5_000_000, 2.0**k, np.float32) for k in range(4)]
    average(hosts.attach([[array] for array in arrays], nodes=[0] * 4))
    assert all((array == 3.75).all() for array in arrays)
    assert hosts.sent(0) < 1_000_000


@pytest.mark.parametrize(
    ("lanes", "readable"),
    [(["plain", "plain"], True), (["plain", "tls"], False), (["tls", "tls"], False)],
)
def test_tensors_are_readable_on_the_wire_only_if_both_ends_say_so(
    make_hosts, lanes, readable
):
    hosts = make_hosts(nodes=2, settings=[f"net.lanes={lanes[0]}"])
    hosts.kill(1)
    hosts.await_exit(1)
    hosts.settings = ["--set", f"net.lanes={lanes[1]}"]
    hosts.revive()
    listener = hosts.script(
        0,
        """
        import socket
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        wire.bind(("eth0", 0))
        print("listening")
        seen = b""
        while len(seen) < 100_000:
            seen += wire.recv(1 << 17)
        print(np.full(16, 1.2345, np.float32).tobytes() in seen)
        """,
        enter=hosts.hosts[0].enter,
    )
    assert listener.stdout.readline() == "listening\n"
    arrays = [np.full(500_000, 1.2345, np.float32) for _ in range(2)]
    averagers = hosts.attach([[array] for array in arrays])
    for _ in range(3):
        average(averagers)
    assert listener.stdout.readline() == f"{readable}\n"
