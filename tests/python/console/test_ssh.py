"""The terminal UI through a real sshd, and through a tunnel to one port."""

import os
import select
import shlex
import subprocess
from signal import SIGINT, SIGKILL, SIGQUIT, SIGTERM

import pytest

from averaging.steps import members, outcomes, reach, start
from harness import Cluster, until
from harness.terminals import Sshd, Terminal, free_port, is_open


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


def log_in(sshd, cluster, folder, *options, variables=""):
    """The shell prints the terminal's modes before the console and after it."""
    console = f"echo $$ > {folder}/pid; exec {shlex.join(cluster.command(*options))}"
    line = (
        f"export LC_ALL=C.UTF-8 XDG_STATE_HOME={folder} {variables}; "
        f"stty -g > {folder}/before; sh -c {shlex.quote(console)}; status=$?; "
        f"stty -g > {folder}/after; echo; echo ended with $status"
    )
    return Terminal([*sshd.ssh, "-t", line])


def test_an_operator_works_by_keys_and_at_the_prompt(sshd, own_cluster, tmp_path):
    _, averagers = members(own_cluster, 8)
    controls = start(averagers, require_trigger=True)
    reach(controls, "awaiting_trigger")
    with log_in(sshd, own_cluster, tmp_path) as terminal:
        terminal.shows("4/4 up", "Press t to trigger run test")
        terminal.press(":step can\t--run te\t\r")
        terminal.shows("zwerm step cancel --run test", "cancel 4 steps on n0, n1, n2")
        terminal.press("n")
        terminal.shows("error: nothing was done")
        terminal.press(":\x1b[A\r")
        terminal.shows("y: yes")
        terminal.press("y")
        terminal.shows("Done.")
        assert {type(end).__name__ for end in outcomes(controls)} == {"Cancelled"}
        terminal.press("\r0p")
        terminal.shows("Link rates as probed", "B/s")
        terminal.press("3jj\r")
        terminal.shows("Log of n2", "asked to cancel step n2")
        terminal.press("q")
        terminal.shows("ended with 0")
    history = tmp_path / "zwerm" / "console.history"
    assert history.read_text() == "step cancel --run test\n"


def test_it_exits_within_two_seconds_of_a_hang_up(sshd, cluster, tmp_path):
    with log_in(sshd, cluster, tmp_path) as terminal:
        terminal.shows("4/4 up")
        console = os.pidfd_open(int((tmp_path / "pid").read_text()))
        terminal.process.send_signal(SIGKILL)
        assert select.select([console], [], [], 2)[0]


@pytest.mark.parametrize("end", [SIGTERM, SIGINT, SIGQUIT, "panic"])
def test_the_terminal_is_left_as_it_was(sshd, cluster, tmp_path, end):
    variables = "ZWERM_TEST_PANIC=1" if end == "panic" else ""
    with log_in(sshd, cluster, tmp_path, variables=variables) as terminal:
        if end == "panic":
            terminal.shows("ZWERM_TEST_PANIC is set", "ended with 101")
        else:
            terminal.shows("4/4 up")
            os.kill(int((tmp_path / "pid").read_text()), end)
            terminal.shows("ended with 0")
    assert (tmp_path / "before").read_text() == (tmp_path / "after").read_text()
    modes = [(b"1049h", b"1049l"), (b"25l", b"25h"), (b"2004h", b"2004l")]
    for taken, given_back in modes:
        last = (terminal.bytes.rindex(b"\x1b[?" + mode) for mode in (taken, given_back))
        assert next(last) < next(last)


def test_a_read_only_console_refuses_keys_and_the_prompt(sshd, cluster, tmp_path):
    with log_in(sshd, cluster, tmp_path, "--read-only") as terminal:
        terminal.shows("4/4 up read-only")
        terminal.press("p")
        terminal.shows("denied: this console is read-only")
        terminal.press(":node drain n1\r")
        terminal.shows("error: denied: this console is read-only")
    assert not cluster.findings("node_drained")


def test_one_forwarded_port_reaches_every_node(sshd, tmp_path):
    with Cluster(tmp_path, nodes=3) as cluster:
        address, near = cluster.zwerm("nodes")["nodes"][1]["addresses"][0], free_port()
        forward = [*sshd.ssh, "-N", f"-L127.0.0.1:{near}:{address}"]
        tunnel = ["--connect", f"127.0.0.1:{near}"]
        with Terminal(forward) as ssh:
            until(lambda: is_open(near))
            assert cluster.zwerm(*tunnel, "status")["via"] == "n1"
            assert "n2 of cluster" in cluster.text(*tunnel, "logs", "n2")
            cluster.zwerm(*tunnel, "allreduce", "--probe", "1MB")
            with Terminal(cluster.command(*tunnel)) as terminal:
                terminal.shows("3/3 up", "via n1")
                ssh.process.kill()
                terminal.shows("NO AGENT: this state is", "averaged 1.0 MB")
                again = subprocess.Popen(forward, stdin=subprocess.DEVNULL)
                try:
                    terminal.shows("3/3 up", "via n1")
                finally:
                    again.kill()
                    again.wait()
