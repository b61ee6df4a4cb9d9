"""``zwerm up`` and ``down``, on bare hosts with real sshds."""

import os
import shutil
from signal import SIGCONT, SIGKILL, SIGSTOP

from harness import until
from harness.hosts import address
from harness.ssh_hosts import USER_ID, SshHosts, ssh_port
from harness.terminals import Terminal
from tasks.launching import Task

AVERAGE = """
import time, numpy, zwerm
averager = zwerm.Averager([numpy.zeros(100_000)], min_group_size=3)
while True:
    averager.step()
    print("averaged")
    time.sleep(0.2)
"""
CRONTAB = """#!/bin/sh
test "$1" = - && exec cat > ~/crontab
cat ~/crontab
"""
SYSTEMD = """#!/bin/sh
echo "$(basename "$0") $*" >> ~/calls
case "$*" in
*show-user*) grep -q enable-linger ~/calls && echo Linger=yes;;
*restart*) line=$(sed -n 's/^ExecStart=//p' ~/.config/systemd/user/"$3")
    sh -c "exec $line" >/dev/null 2>&1 &
esac
"""


def changes(reply):
    return {host["node"]: host["change"] for host in reply["hosts"]}


def agent_pid(hosts, node):
    found = hosts.processes(node).items()
    return next((pid for pid, line in found if "--tether" in line), None)


def install(hosts, node, name, script):
    (hosts.home(node) / "bin" / name).write_text(script)
    (hosts.home(node) / "bin" / name).chmod(0o755)


def test_two_commands_train_and_a_third_leaves_nothing(make_hosts, workdir):
    hosts = make_hosts(SshHosts, only_ssh=[0])
    assert hosts.ssh(0, "id -u; command -v zwerm || true").split()[-1] == str(USER_ID)
    reply = hosts.up(*hosts.names)
    assert [bool(host["address"]) for host in reply["hosts"]] == [False, True, True]
    task = Task(hosts, "gpt", workdir)
    task.launch(["python", "trainer.py"])
    task.await_round_of(*hosts.names)
    assert "3 of 3 nodes up" in hosts.ssh(1, "~/.local/bin/zwerm status")

    pids = [agent_pid(hosts, node) for node in range(3)]
    assert set(changes(hosts.zwerm("up")).values()) == {"unchanged"}
    assert [agent_pid(hosts, node) for node in range(3)] == pids

    assert "run gpt has a checkpoint" in hosts.text("down")
    for node in range(3):
        assert hosts.processes(node) == {}
        assert not os.path.lexists(hosts.home(node) / ".local/bin/zwerm")
    assert list(
        hosts.folder.glob("home */.local/state/zwerm/*/checkpoints/*.checkpoint")
    )
    assert "no host is up" in hosts.text("down")


def test_a_run_goes_on_when_one_of_its_two_hosts_is_taken_down(make_hosts, workdir):
    """The two share a home, and the one that leaves wins a tied vote."""
    hosts = make_hosts(SshHosts, nodes=2)
    shutil.copy(hosts.home(0) / ".passwd", hosts.home(1) / ".passwd")
    hosts.up(*hosts.names)
    assert len(list(hosts.home(0).glob(".local/share/zwerm/programs/*"))) == 1
    task = Task(hosts, "gpt", workdir)
    task.launch(["python", "trainer.py"])
    task.await_round_of(*hosts.names)
    hosts.zwerm("down", "gpu0")
    task.await_round_of("gpu1")
    assert hosts.zwerm("why")["findings"] == []


def test_bad_hosts_stop_no_others_and_hosts_come_and_go(make_hosts, workdir):
    hosts = make_hosts(SshHosts, nodes=4)
    hosts.power_off(2)
    install(hosts, 3, "uname", "#!/bin/sh\necho Darwin arm64")
    message = hosts.up(*hosts.names, status=6)["error"]["message"]
    assert f"port {ssh_port(2)}: Connection refused" in message
    assert "gpu3: it runs Darwin arm64" in message
    assert "2 of 2 nodes up" in hosts.text("status")

    # Wrong settings leave a running agent as it was.
    hosts.up("gpu0", "--set", "log.levl=debug", status=2)
    error = hosts.up("gpu0", "--set", "listen=192.0.2.1:7411", status=1)["error"]
    assert "cannot listen on 192.0.2.1:7411" in error["message"]
    hosts.zwerm("wait", "--for", "nodes=2")

    hosts.boot(2)
    assert changes(hosts.up("gpu2")) == {"gpu2": "started"}
    assert "3 of 3 nodes up" in hosts.text("status")
    Task(hosts, "idle", workdir).launch("sleep 600")
    assert "gpu0: stopped its agent and 1 task" in hosts.text("down", "gpu0")
    assert hosts.processes(0) == {}
    assert "is healthy: 2 of 2 nodes up" in hosts.text("status")
    hosts.zwerm("up", "gpu0")
    assert "is healthy: 3 of 3 nodes up" in hosts.text("status")

    hosts.power_off(2)
    shutil.rmtree(hosts.home(2) / ".local/state")
    hosts.boot(2)
    assert "zwerm down gpu2" in hosts.up("gpu2", status=4)["error"]["hint"]
    hosts.zwerm("down", "gpu2")
    hosts.up("gpu2")

    hosts.power_off(1)
    assert "--force" in hosts.zwerm("down", "gpu1", status=6)["error"]["hint"]
    hosts.zwerm("down", "gpu1", "--force")
    assert "is healthy: 2 of 2 nodes up" in hosts.text("status")


def test_a_task_outlives_an_upgrade_and_a_crash_of_its_agent(make_hosts, workdir):
    hosts = make_hosts(SshHosts, nodes=1, only_ssh=[0])
    hosts.up("gpu0")
    task = Task(hosts, "idle", workdir)
    task.launch("sleep 600")
    pid = task.field("pid")

    newer = hosts.folder / "newer"
    newer.mkdir()
    for name in ("zwerm", "zwermd"):
        shutil.copy(hosts.program.with_name(name), newer)
    with (newer / "zwermd").open("ab") as program:
        program.write(b"another build")
    hosts.program = newer / "zwerm"
    assert changes(hosts.zwerm("up")) == {"gpu0": "restarted"}
    agent = agent_pid(hosts, 0)
    with open(f"/proc/{agent}/exe", "rb") as running:
        assert running.read().endswith(b"another build")
    assert task.field("pid") == pid

    os.kill(agent, SIGKILL)
    until(lambda: agent_pid(hosts, 0) not in (None, agent), "the agent to be restarted")
    until(lambda: "tasks" in hosts.zwerm("task", "list", status=None), "it to answer")
    until(lambda: task.field("pid") == pid, "it to find the task")

    # With its agent out of reach, the task is ended only on request.
    os.kill(agent_pid(hosts, 0), SIGSTOP)
    assert "it has running tasks" in hosts.zwerm("down", status=2)["error"]["message"]
    os.kill(agent_pid(hosts, 0), SIGCONT)
    hosts.zwerm("down")
    assert hosts.processes(0) == {}
    shutil.rmtree(newer)


def test_agents_and_tasks_come_back_after_a_reboot(make_hosts, workdir):
    """cron and systemd are stand-ins, which run what they have been given."""
    hosts = make_hosts(SshHosts)
    install(hosts, 0, "crontab", CRONTAB)
    crontab = hosts.home(0) / "crontab"
    crontab.write_text("@daily backup\n")
    shutil.copy("/bin/sleep", hosts.home(0) / "bin/cron")
    hosts.ssh(0, "cron 600 >/dev/null 2>&1 &")
    for name in ("systemctl", "loginctl"):
        install(hosts, 1, name, SYSTEMD)
    reply = hosts.up(*hosts.names)
    assert [host["autostart"] for host in reply["hosts"]] == ["cron", "systemd", "none"]
    (unit,) = hosts.home(1).glob(".config/systemd/user/*.service")
    assert "KillMode=process" in unit.read_text()
    assert f"--user enable {unit.name}" in (hosts.home(1) / "calls").read_text()
    task = Task(hosts, "idle", workdir)
    task.launch(["python", "-c", "import time; time.sleep(600)"])

    for node in range(3):
        hosts.power_off(node)
        hosts.boot(node)
    own, at_reboot = crontab.read_text().splitlines()
    assert own == "@daily backup"
    hosts.ssh(0, f"exec >/dev/null 2>&1; ({at_reboot.removeprefix('@reboot ')}\n) &")
    hosts.ssh(1, f"systemctl --user restart {unit.name}")
    hosts.zwerm("wait", "--for", "nodes=2")
    assert changes(hosts.zwerm("up", "gpu2")) == {"gpu2": "started"}
    until(lambda: set(task.field("restarts").values()) == {1}, "the task to restart")
    task.reach("running", hosts.names)

    hosts.zwerm("down")
    assert crontab.read_text() == "@daily backup\n"
    assert not unit.exists()
    assert [hosts.processes(node) for node in range(3)] == [{}] * 3


def test_hosts_that_all_have_only_ssh_open_meet_by_tunnels(make_hosts, workdir):
    hosts = make_hosts(SshHosts, nodes=4, only_ssh=range(4))
    keys = hosts.home(0) / ".ssh/authorized_keys"
    own_keys = keys.read_text()
    hosts.up("gpu0", "gpu1", "gpu2")
    hosts.up("gpu3")
    task = Task(hosts, "mean", workdir)
    task.launch(["python", "-c", AVERAGE])
    for name in hosts.names:
        task.await_line(name, "averaged")

    (gateway,) = {line.split()[-1] for line in keys.read_text().splitlines()[1:]}
    assert gateway.startswith("zwerm-gpu0.")
    key = f"-i '{hosts.state_dir(2)}/tunnel-key' -F /dev/null -p {ssh_port(0)}"
    login = f"ssh {key} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    assert "got in" not in hosts.ssh(2, f"{login} {address(0)} echo got in; true")

    assert "stopped its agent" in hosts.text("down", "gpu0")
    assert keys.read_text() == own_keys
    assert " gpu0 " not in (hosts.home(1) / ".ssh/authorized_keys").read_text()
    for node in (1, 2, 3):
        assert not any(address(0) in line for line in hosts.processes(node).values())
    hosts.zwerm("wait", "--for", "healthy")
    task.await_line("gpu3", "averaged", after=len(task.lines("gpu3")) + 3)
    hosts.zwerm("down")
    assert [hosts.processes(node) for node in range(4)] == [{}] * 4


def test_ssh_asks_about_a_new_host_only_on_a_terminal(make_hosts):
    hosts = make_hosts(SshHosts, nodes=1)
    (hosts.folder / "known_hosts").write_text("")
    error = hosts.up("gpu0", status=6)["error"]
    assert "Host key verification failed" in error["message"]
    up = hosts.command("up", "gpu0", "--ssh-config", hosts.config)
    with Terminal(["setsid", "--wait", "--ctty", *up], size=(120, 30)) as terminal:
        terminal.shows("Are you sure you want to continue connecting")
        terminal.press("yes\r")
        terminal.shows("1 node up")
