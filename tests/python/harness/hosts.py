"""Agents on hosts of their own: network namespaces on one bridge, made without root.

A packet is dropped in silence by sending it to a hardware address that nobody has.
"""

import os
import shutil
import subprocess
from pathlib import Path

from harness import LIMIT, Cluster, until

PORT = 7411
NOBODY = "02:00:00:00:00:ff"
VOID = "198.18.0.253"
_VOID = f"ip neigh replace {VOID} lladdr {NOBODY} dev eth0"
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def address(node):
    return f"198.18.0.{node + 1}"


class Namespace:
    """A network namespace, held open by a process that waits on its input."""

    def __init__(self, inside=None, hosts_file=None):
        """It sees ``hosts_file`` as /etc/hosts, and so do those inside it."""
        unshare = [*inside.enter, "unshare"] if inside else ["unshare", "-r"]
        bind = f"mount --bind {hosts_file} /etc/hosts;" if hosts_file else ""
        self._holder = subprocess.Popen(
            [
                *unshare,
                "--net",
                *(["--mount"] if bind else []),
                "sh",
                "-ec",
                f"{bind} echo; exec cat",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "a namespace could not be made"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"-t{self.pid}", "-U", "-n", "--preserve-credentials"]
        if hosts_file or (inside and "-m" in inside.enter):
            self.enter.append("-m")
        self.run("ip link set lo up")

    def run(self, *commands):
        return subprocess.check_output(
            [*self.enter, "sh", "-ec", "\n".join(commands)],
            env={**os.environ, "PATH": PATH},
            text=True,
        )

    def close(self):
        self._holder.communicate(timeout=LIMIT)


class Hosts(Cluster):
    """A cluster whose links can be cut and slowed.

    No connection can be made to the nodes in ``firewalled``.
    """

    NEEDS = ("ip", "tc", "ss", "unshare", "nsenter")
    SEED = f"{address(0)}:{PORT}"

    def __init__(self, folder, nodes=4, settings=(), firewalled=()):
        data = Path(folder, "data")
        data.mkdir(parents=True, exist_ok=True)
        super().__init__(Path(folder), nodes, [f"data.roots={data}", *settings])
        self._firewalled = firewalled
        self._agents = {}

    @classmethod
    def why_not(cls):
        """Returns why this machine cannot make such hosts, or ``None`` if it can."""
        for program in cls.NEEDS:
            if not shutil.which(program, path=PATH):
                return f"{program} is missing (.ci/run names the packages)"
        trial = ["unshare", "--map-root-user", "--net", "true"]
        done = subprocess.run(trial, capture_output=True, text=True, check=False)
        return done.stderr.strip() if done.returncode else None

    def __enter__(self):
        self._switch = self._build_switch()
        self.enter = self._switch.enter
        self.hosts = [self._plug_in(node) for node in range(self.nodes)]
        try:
            self.zwerm("cluster", "init", "lab", "--address", self.SEED)
            self._token = self.zwerm("cluster", "invite", "--role", "node")["token"]
            self.revive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for agent in self._agents.values():
            agent.kill()
            agent.wait()
        self.leave()
        for namespace in [*self.hosts, self._switch]:
            namespace.close()

    def revive(self):
        self.start_agents()
        for node in range(self.nodes):
            self._await_peers(node)

    def start_agents(self):
        for node, host in enumerate(self.hosts):
            if node in self._agents and self._agents[node].poll() is None:
                continue
            command = [*host.enter, self.program.with_name("zwermd")]
            command += ["--name", f"n{node}", "--state-dir", self.folder / f"n{node}"]
            with open(self.folder / f"n{node}.log", "a") as log:
                self._agents[node] = subprocess.Popen(
                    [*command, *self._flags(node), *self.settings],
                    env={**os.environ, "ZWERM_JOIN": self._token},
                    stderr=log,
                )

    def await_exit(self, node):
        self._agents[node].wait(LIMIT)

    def shape(self, node, rate, burst="256kb", queue="50ms"):
        """Limits both directions of a node's link, as in ``200mbit``."""
        bucket = f"root tbf rate {rate} burst {burst} latency {queue}"
        self.hosts[node].run(f"tc qdisc replace dev eth0 {bucket}")
        self._switch.run(f"tc qdisc replace dev port{node} {bucket}")

    def cut(self, senders, receivers):
        """Drops all packets from ``senders`` to ``receivers``."""
        for node in senders:
            self.hosts[node].run(
                *(
                    f"ip neigh replace {address(other)} lladdr {NOBODY} dev eth0"
                    for other in receivers
                )
            )

    def heal(self):
        for host in self.hosts:
            host.run(f"ip neigh flush dev eth0 nud permanent; {_VOID}")

    def sent(self, node):
        """The bytes that have left by any of a node's interfaces, loopback included."""
        lines = self.hosts[node].run("cat /proc/net/dev").splitlines()[2:]
        return sum(int(line.split()[9]) for line in lines)

    def connections(self, node):
        """The ports from which the open connections of a node were made."""
        lines = self.hosts[node].run("ss -Htn state established").splitlines()
        ends = (end for line in lines for end in line.split()[-2:])
        return {int(end.rsplit(":", 1)[1]) for end in ends} - {PORT}

    def cut_all_but(self, ports, node, others):
        """Drops a node's packets to ``others``, except those from these ports."""
        self.hosts[node].run(
            *(
                f"ip rule add priority 10 ipproto tcp {end} {port} lookup main"
                for port in ports
                for end in ("sport", "dport")
            ),
            *(f"ip rule add priority 20 to {address(k)} lookup 9" for k in others),
        )

    def _flags(self, node):
        return []

    def _build_switch(self):
        switch = Namespace()
        switch.run(
            "ip link add br0 type bridge",
            "ip addr add 198.18.0.254/24 dev br0",
            "ip link set br0 up",
        )
        return switch

    def _plug_in(self, node):
        host = Namespace(inside=self._switch)
        self._switch.run(
            f"ip link add port{node} type veth peer name eth0 netns {host.pid}",
            f"ip link set port{node} master br0 up",
        )
        host.run(
            f"ip addr add {address(node)}/24 dev eth0",
            "ip link set eth0 up",
            _VOID,
            f"ip route add default via {VOID} table 9",
        )
        if node in self._firewalled:
            host.run(f"ip rule add ipproto tcp sport {PORT} lookup 9")
        return host

    def _await_peers(self, node):
        def sees_all():
            nodes = self.zwerm("nodes", via=node, status=None).get("nodes", [])
            up = {entry["name"] for entry in nodes if entry["state"] == "up"}
            return up >= {f"n{peer}" for peer in range(self.nodes)}

        until(sees_all, f"n{node} to see its peers")
