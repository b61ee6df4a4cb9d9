"""NAT, port mappings, delay and loss, IPv6, host names and addresses that change."""

import json
import signal

import numpy as np
import pytest

from averaging.steps import assert_whole, average, members
from data.blocks import payloads, texts, write
from harness import until
from harness.hosts import PORT, address
from harness.networks import MAPPED_PORT, Distant, Named, Natted
from serving.models import Tiny
from sharing.graphs import (
    assert_close,
    attach_sharers,
    matrix,
    mix,
    ring,
    set_graph,
    values,
)
from stores.clients import Store

ALL = ["n0", "n1", "n2", "n3"]


def shown(hosts, node):
    return hosts.zwerm("node", "show", f"n{node}")["node"]


def relays(hosts, node):
    return shown(hosts, node)["relays"] or []


def lane_problems(hosts):
    problems = hosts.zwerm("doctor")["problems"]
    return {p["nodes"][0]: p for p in problems if p["check"] in ("lanes", "calls")}


def assert_averages(hosts, size, rounds=2):
    arrays, averagers = members(hosts, size, min_group_size=4)
    for _ in range(rounds):
        for node, array in enumerate(arrays):
            array[:] = 2.0**node
        results = average(averagers, allow_retries=False)
        assert results[0].members == ALL
        assert_whole(arrays, results)
    shares = [member["share"] for member in hosts.members().values()]
    hosts.leave()
    return shares


def assert_mixes(hosts, size, rounds):
    set_graph(hosts, ring(4))
    rows = values(4, size)
    expected = np.linalg.matrix_power(matrix(ring(4)), rounds) @ rows
    mix(attach_sharers(hosts, rows), rounds)
    assert_close(rows, expected)


@pytest.mark.parametrize("lanes", ["tls", "plain"])
def test_two_of_four_behind_nat_average_and_mix(make_hosts, lanes):
    hosts = make_hosts(Natted, hidden=[2, 3], settings=[f"net.lanes={lanes}"])
    assert_averages(hosts, 10)
    hosts.run = "large"
    assert_averages(hosts, 5_000_000)
    assert_mixes(hosts, 1_000_000, 5)
    assert not hosts.events("attempt_failed")
    logs = (log.read_text() for log in hosts.folder.glob("n*.log"))
    assert all("measured its link" in log for log in logs)


def test_two_of_four_behind_nat_serve_meet_and_fetch_data(make_hosts):
    hosts = make_hosts(Natted, hidden=[2, 3])
    tiny = Tiny(hosts)
    for node, span in [("n2", "0:2"), ("n3", "2:4"), ("n0", "4:6")]:
        tiny.start(node, "--span", span, "--detach")
    tiny.await_spans((0, 2), (2, 4), (4, 6))
    for via in (1, 3):
        answer = tiny.long(100, via=via)
        tiny.check(answer, 100)
        assert answer.routes() == ["n2 n3 n0"]

    store, scripts = Store(hosts, home="n2"), []
    for node in range(4):
        source = f"""
            from torch.distributed import TCPStore
            store = TCPStore("127.0.0.1", {store.ports[node]}, is_master=False)
            store.add("total", {1 << node})
            store.barrier("all", 4)
            print(store.add("total", 0))
        """
        scripts.append(hosts.script(node, source, enter=hosts.hosts[node].enter))
    assert [script.stdout.readline() for script in scripts] == ["15\n"] * 4

    records, data = texts(20_000), hosts.folder / "data"
    write(data / "corpus", records)
    hosts.zwerm("data", "scatter", "corpus", "{node}", "--from", "n2", "--to", "n0,n3")
    assert payloads(data / "n0") + payloads(data / "n3") == records


def test_the_console_and_doctor_say_who_is_behind_nat(make_hosts):
    hosts = make_hosts(Natted, hidden=[2, 3])
    until(lambda: all(len(relays(hosts, node)) == 2 for node in (2, 3)), "relays")
    assert (relays(hosts, 0), sorted(relays(hosts, 2))) == ([], ["n0", "n1"])
    assert "It cannot be dialled, but can be reached" in hosts.text(
        "node", "show", "n3"
    )
    until(lambda: all(not hosts.findings("link_cut", via) for via in range(4)))
    problems = lane_problems(hosts)
    assert sorted(problems) == ["n2", "n3"] and not problems["n2"]["failed"]
    assert f"{address(2)}:{PORT}" in problems["n2"]["text"]
    assert "relays for n3" in problems["n2"]["text"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_nodes_behind_nat_outlast_either_relay(make_hosts, number):
    hosts = make_hosts(Natted, hidden=[2, 3])
    arrays = [np.zeros(500_000, np.float32) for _ in range(2)]
    averagers = hosts.attach([[a] for a in arrays], nodes=[2, 3], min_group_size=2)
    for relay in (0, 1):
        until(lambda: all(len(relays(hosts, node)) == 2 for node in (2, 3)), "relays")
        average(averagers)
        hosts.signal(relay, number)
        arrays[0][:], arrays[1][:] = 4, 8
        assert_whole(arrays, average(averagers))
        if number == signal.SIGKILL:
            hosts.await_exit(relay)
        else:
            hosts.signal(relay, signal.SIGCONT)
        hosts.revive()


def test_a_node_behind_nat_is_missed_when_it_dies_and_can_come_back(make_hosts):
    hosts = make_hosts(Natted, hidden=[2, 3])
    arrays, averagers = members(hosts, 100_000)
    average(averagers)
    hosts.kill(2)
    assert average([averagers[k] for k in (0, 1, 3)])[0].members == ["n0", "n1", "n3"]
    until(lambda: [f["nodes"] for f in hosts.findings("node_down", 3)] == [["n2"]])
    hosts.await_exit(2)
    until(lambda: len(hosts.events("node_down")) >= 3, "all three to miss it")
    hosts.revive()
    assert len(hosts.events("node_down")) == 3
    until(lambda: all(len(hosts.members(via)) == 4 for via in range(4)))
    for node, array in enumerate(arrays):
        array[:] = 2.0**node
    assert_whole(arrays, average(averagers))


def test_the_only_relay_is_the_cause_while_it_is_down_and_rounds_go_on_after(
    make_hosts,
):
    hosts = make_hosts(Natted, nodes=3, hidden=[1, 2])
    arrays = [np.zeros(100_000, np.float32) for _ in range(2)]
    averagers = hosts.attach([[a] for a in arrays], nodes=[1, 2])
    average(averagers)
    until(lambda: relays(hosts, 1) and relays(hosts, 2), "relays")
    hosts.zwerm("nodes", via=1)
    hosts.kill(0, signal.SIGTERM)
    until(lambda: len(hosts.findings("node_down", via=1)) == 2)
    causes = hosts.zwerm("why", via=1)["findings"]
    [cause] = [f for f in causes if f["kind"] == "node_down"]
    assert cause["nodes"] == ["n0"] and "no relay by which to reach n2" in cause["text"]
    hosts.await_exit(0)
    hosts.revive()
    until(lambda: all(len(hosts.members(via)) == 2 for via in (1, 2)))
    arrays[0][:], arrays[1][:] = 2, 4
    assert_whole(arrays, average(averagers, allow_retries=False))


def test_relays_are_left_once_ports_are_opened(make_hosts):
    hosts = make_hosts(firewalled=[2, 3])
    arrays = [np.zeros(1_000_000, np.float32) for _ in range(2)]
    averagers = hosts.attach([[a] for a in arrays], nodes=[2, 3])

    def relayed_in_a_round():
        def sent():
            counters = (host.run("grep eth0 /proc/net/dev") for host in hosts.hosts[:2])
            return sum(int(line.split()[9]) for line in counters)

        before = sent()
        average(averagers)
        return sent() - before

    assert relayed_in_a_round() > 8e6
    for node in (2, 3):
        hosts.hosts[node].run(f"ip rule del ipproto tcp sport {PORT} lookup 9")
    until(lambda: relayed_in_a_round() < 1e6, "a direct way")
    until(lambda: all(shown(hosts, node)["relays"] is None for node in (2, 3)))


def test_nodes_behind_port_mappings_are_dialled_where_they_advertise(make_hosts):
    hosts = make_hosts(Natted, mapped=[2, 3])
    assert_averages(hosts, 100_000)
    assert not lane_problems(hosts)
    assert shown(hosts, 2)["addresses"] == [f"{address(2)}:{MAPPED_PORT}"]
    assert shown(hosts, 2)["relays"] is None


def test_with_delay_and_loss_rounds_finish_and_nobody_is_called_dead(make_hosts):
    hosts = make_hosts(Distant)
    assert_averages(hosts, 100_000, rounds=5)
    assert_mixes(hosts, 20_000, 5)
    assert not hosts.events("node_down")
    sockets = hosts.hosts[0].run("ss -Htin state established").split()
    shortest = min(float(w[7:]) for w in sockets if w.startswith("minrtt:"))
    counters = hosts.hosts[0].run("nstat -jasz TcpRetransSegs")
    assert shortest > 95 and json.loads(counters)["kernel"]["TcpRetransSegs"] > 0


def test_ipv6_and_a_host_name_that_comes_to_stand_for_another_address(make_hosts):
    hosts = make_hosts(Named)
    assert_averages(hosts, 100_000)
    assert shown(hosts, 2)["addresses"] == [f"[fd00::3]:{PORT}"]
    for node in range(4):
        hosts.kill(node)
        hosts.await_exit(node)
        hosts.hosts[node].run(
            f"ip addr del fd00::{node + 1}/64 dev eth0",
            f"ip addr add fd00::a{node}/64 dev eth0 nodad",
        )
    hosts.rename("fd00::a0")
    hosts.revive()
    assert_averages(hosts, 100_000)


def test_an_agent_whose_port_is_taken_on_ipv6_alone_says_so(make_hosts):
    hosts = make_hosts(nodes=1)
    hosts.kill(0)
    hosts.await_exit(0)
    source = (
        "import socket\n"
        f"taken = socket.create_server(('::', {PORT}), family=socket.AF_INET6)\n"
        "print('listening'); input()"
    )
    other_program = hosts.script(0, source, enter=hosts.hosts[0].enter)
    assert other_program.stdout.readline() == "listening\n"
    hosts.start_agents()
    hosts.await_exit(0)
    log = (hosts.folder / "n0.log").read_text()
    assert f"cannot listen on [::]:{PORT}: that port is already in use" in log


@pytest.mark.parametrize("hidden", [[], [2, 3]])
def test_an_address_changes_under_a_run(make_hosts, hidden):
    hosts = make_hosts(Natted, hidden=hidden)
    arrays, averagers = members(hosts, 100_000, min_group_size=4)
    average(averagers)
    hosts.routers.get(3, hosts.hosts[3]).run(
        f"ip addr del {address(3)}/24 dev eth0",
        f"ip addr add {address(30)}/24 dev eth0",
    )
    for node, array in enumerate(arrays):
        array[:] = 2.0**node
    results = average(averagers)
    assert results[0].members == ALL
    assert_whole(arrays, results)
