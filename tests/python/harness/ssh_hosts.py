"""Bare hosts: each an sshd in namespaces of its own, for a user with no privileges.

A host has its own network, processes, host name and home, and no zwerm. Its user's
``.bashrc`` puts the tests' Python on the PATH, as a rented machine's does with conda.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from harness import LIMIT, until
from harness.hosts import PATH, Hosts, address

USER_ID = 4321

_PASSWD = "root:x:0:0::/root:/bin/sh\nada:x:{id}:{id}::{home}:/bin/bash\n"
_BASHRC = """
echo "Welcome to $(hostname)"
case $- in *i*) ;; *) return;; esac
export PATH={python}:$PATH OMP_NUM_THREADS=1 PYTHONPYCACHEPREFIX={bytecode}
"""
_FIREWALL = """
table inet firewall {{ chain input {{
    type filter hook input priority 0; policy drop;
    iif lo accept; ct state established,related accept; tcp dport {port} accept;
}}; }}
"""


def ssh_port(node):
    return 2201 + 17 * node


class SshHosts(Hosts):
    """Hosts gpu0, gpu1, ... Those in ``only_ssh`` drop what comes to any other port."""

    NEEDS = (*Hosts.NEEDS, "nft", "sshd", "ssh", "ssh-keygen")

    def __init__(self, folder, nodes=3, only_ssh=()):
        super().__init__(folder, nodes)
        self.names = [f"gpu{node}" for node in range(nodes)]
        self.config = self.folder / "ssh config"
        self._only_ssh = only_ssh
        self._machines = {}

    def __enter__(self):
        self._switch = self._build_switch()
        self.enter = self._switch.enter
        self.hosts = [self._plug_in(node) for node in range(self.nodes)]
        try:
            self._write_client_files()
            for node in range(self.nodes):
                self._furnish(node)
                self.boot(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self._machines):
            self.power_off(node)
        super().__exit__()
        for node in range(self.nodes):
            shutil.rmtree(self.home(node) / ".local/share", ignore_errors=True)

    def home(self, node):
        return self.folder / f"home {node}"

    def state_dir(self, node):
        (folder,) = self.home(node).glob(f".local/state/zwerm/gpu{node}.*")
        return folder

    def up(self, *hosts, **options):
        return self.zwerm("up", *hosts, "--ssh-config", self.config, **options)

    def ssh(self, node, command):
        line = [*self.enter, "ssh", "-F", self.config, f"gpu{node}", command]
        return subprocess.check_output(
            line, stdin=subprocess.DEVNULL, text=True, timeout=LIMIT
        )

    def boot(self, node):
        """Starts sshd as the user, under a first process that reaps orphans."""
        home = self.home(node)
        settings = [
            f"Port={ssh_port(node)}",
            f"HostKey={self.folder}/host-key",
            "PidFile=none",
            "StrictModes=no",
            "PasswordAuthentication=no",
            "LogLevel=ERROR",
            f'SetEnv="PATH={home}/bin:/usr/bin:/bin"',
        ]
        sshd = [shutil.which("sshd", path=PATH), "-De", "-f/dev/null"]
        sshd += [f"-o{setting}" for setting in settings]
        user = ["unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
        script = (
            f"mount --bind {shlex.quote(f'{home}/.passwd')} /etc/passwd\n"
            f"hostname machine{node}\n"
            f"{shlex.join([*user, *sshd])} &\n"
            "wait\n"
        )
        namespaces = ["--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        self._machines[node] = subprocess.Popen(
            [*self.hosts[node].enter, "unshare", *namespaces, "bash", "-ec", script],
            stdin=subprocess.DEVNULL,
        )
        port = f":{ssh_port(node)} "
        until(lambda: port in self.hosts[node].run("ss -Hltn"), "sshd to listen")

    def power_off(self, node):
        """Kills the host's first process, and so all the others."""
        machine = self._machines.pop(node)
        machine.kill()
        machine.wait()
        until(lambda: not self._processes(node), "the host's processes to end")

    def processes(self, node):
        """The command line of each process, by pid, apart from the host's own."""
        own = ("unshare", "bash -ec", "sshd", "/usr/sbin/sshd")
        found = self._processes(node).items()
        return {pid: line for pid, line in found if not line.startswith(own)}

    def _processes(self, node):
        holder = self.hosts[node].pid
        network = os.readlink(f"/proc/{holder}/ns/net")
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/net") == network:
                    line = (folder / "cmdline").read_text().replace("\0", " ")
                    found[int(folder.name)] = line.strip()
        del found[holder]
        return found

    def _write_client_files(self):
        for name in ("host-key", "user-key"):
            make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", ""]
            subprocess.run([*make, "-f", self.folder / name], check=True)
        key = (self.folder / "host-key.pub").read_text()
        (self.folder / "known_hosts").write_text(f"* {key}")
        hosts = (
            f"Host gpu{node}\n HostName {address(node)}\n Port {ssh_port(node)}\n"
            for node in range(self.nodes)
        )
        self.config.write_text(
            "".join(hosts) + "Host *\n User ada\n IdentitiesOnly yes\n"
            f" IdentityFile {self.folder}/user-key\n"
            f" UserKnownHostsFile {self.folder}/known_hosts\n"
        )

    def _furnish(self, node):
        home = self.home(node)
        (home / ".ssh").mkdir(parents=True)
        (home / "bin").mkdir()
        shutil.copy(self.folder / "user-key.pub", home / ".ssh/authorized_keys")
        (home / ".passwd").write_text(_PASSWD.format(id=USER_ID, home=home))
        (home / ".profile").write_text(". ~/.bashrc\n")
        bytecode = os.environ.get("PYTHONPYCACHEPREFIX", "")
        python = Path(sys.executable).parent
        (home / ".bashrc").write_text(_BASHRC.format(python=python, bytecode=bytecode))
        if node in self._only_ssh:
            rules = _FIREWALL.format(port=ssh_port(node))
            self.hosts[node].run(f"echo {shlex.quote(rules)} | nft -f -")
