"""Hosts on networks as they really are: behind NAT, far apart, or with only IPv6."""

import os
import shutil
import subprocess

from harness import LIMIT, until
from harness.hosts import PATH, PORT, Hosts, Namespace, address

MAPPED_PORT = 17411
PRIVATE = "192.168.1.2"


class Natted(Hosts):
    """Each node of ``hidden`` and ``mapped`` has a router of its own.

    All have the same private address. Odd routers drop what nobody asked for, and even
    ones refuse it. A mapped node's router passes another port on to it.
    """

    NEEDS = (*Hosts.NEEDS, "nft")

    def __init__(self, folder, hidden=(), mapped=(), **options):
        super().__init__(folder, **options)
        self._hidden, self._mapped = hidden, mapped
        self.routers = {}

    def __exit__(self, *details):
        super().__exit__(*details)
        for router in self.routers.values():
            router.close()

    def _flags(self, node):
        advertised = ["--advertise", f"{address(node)}:{MAPPED_PORT}"]
        return advertised if node in self._mapped else []

    def _plug_in(self, node):
        router = super()._plug_in(node)
        if node not in (*self._hidden, *self._mapped):
            return router
        self.routers[node], host = router, Namespace(inside=self._switch)
        mapping = f"iifname eth0 tcp dport {MAPPED_PORT} dnat to {PRIVATE}:{PORT}"
        router.run(
            f"ip link add lan type veth peer name eth0 netns {host.pid}",
            "ip addr add 192.168.1.1/24 dev lan",
            "ip link set lan up",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            _chain("nat", "postrouting", "oifname eth0 masquerade random"),
            _chain("nat", "prerouting", mapping if node in self._mapped else ""),
            _chain("filter", "input", "iifname eth0 drop" if node % 2 else ""),
        )
        host.run(
            f"ip addr add {PRIVATE}/24 dev eth0",
            "ip link set eth0 up",
            "ip route add default via 192.168.1.1",
        )
        return host


class Distant(Hosts):
    """Hosts between which a packet takes 50 ms, and one in a hundred is lost."""

    NEEDS = (*Hosts.NEEDS, "nft", "vde_switch", "wirefilter")

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self._wires = []

    def __exit__(self, *details):
        for wire in reversed(self._wires):
            wire.kill()
            wire.communicate(timeout=LIMIT)
        super().__exit__(*details)

    @classmethod
    def why_not(cls):
        usable = os.access("/dev/net/tun", os.R_OK | os.W_OK)
        return super().why_not() or (None if usable else "/dev/net/tun is missing")

    def _plug_in(self, node):
        """Not every kernel has netem, so the link is led through VDE's wirefilter."""
        host, hub = super()._plug_in(node), self.folder / f"hub{node}"
        host.run(_chain("filter", "input", "iifname eth0 numgen random mod 100 0 drop"))
        self._switch.run(
            f"ip link add near{node} type bridge",
            f"ip link set near{node} up",
            f"ip link set port{node} master near{node}",
            f"ip tuntap add a{node} mode tap",
            f"ip tuntap add b{node} mode tap",
            f"ip link set a{node} master near{node} up",
            f"ip link set b{node} master br0 up",
        )
        self._start_wire("vde_switch", "--hub", "--tap", f"a{node}", "--sock", hub)
        until((hub / "ctl").exists, "the hub")
        self._start_wire("wirefilter", "-v", f"{hub}:tap://b{node}", "-d", "25")
        return host

    def _start_wire(self, program, *arguments):
        command = [*self.enter, shutil.which(program, path=PATH), *arguments]
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        self._wires.append(subprocess.Popen(command, **quiet))


class Named(Hosts):
    """Hosts that have only IPv6, and know the first node by a host name."""

    SEED = f"first.test:{PORT}"

    def rename(self, node_address):
        (self.folder / "hosts").write_text(f"{node_address} first.test\n")

    def _build_switch(self):
        self.rename("fd00::1")
        switch = Namespace(hosts_file=self.folder / "hosts")
        switch.run(
            "ip link add br0 type bridge",
            "ip addr add fd00::fe/64 dev br0 nodad",
            "ip link set br0 up",
        )
        return switch

    def _plug_in(self, node):
        host = super()._plug_in(node)
        host.run(
            "ip -4 addr flush dev eth0",
            f"ip addr add fd00::{node + 1}/64 dev eth0 nodad",
        )
        return host


def _chain(kind, hook, rule):
    body = f"type {kind} hook {hook} priority 0; {rule}"
    return f"echo 'table ip t {{ chain {hook} {{ {body}\n}}\n}}' | nft -f -"
