"""History, scripts, alarms and metrics."""

import json
import os
import shlex
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from averaging.steps import average, members, start
from harness import LIMIT, Cluster, golden, until
from harness.terminals import Terminal, free_port

HOSTILE = "$(touch pwned); `touch pwned` \"a\\b\" '数据'"


def test_a_dead_nodes_commands_are_on_the_timeline_even_after_restarts(own_cluster):
    own_cluster.zwerm("allreduce", "--probe", "1MB", "--nodes", "n2,n3")
    copies = own_cluster.folder / "n3" / "copies.jsonl"
    until(lambda: "job_done" in copies.read_text())
    own_cluster.kill(2)
    own_cluster.zwerm("local", "down", "--dir", own_cluster.folder)
    with Cluster(own_cluster.folder, nodes=2) as rest:
        events = rest.zwerm("events")["events"]
    (command,) = (e for e in events if (e["node"], e["kind"]) == ("n2", "command"))
    assert command["text"].startswith(f"{command['by']} asked to start job probe-")
    times = [event["unix_ms"] for event in events]
    assert times == sorted(times)


def test_any_agents_log_is_followed_by_level(own_cluster):
    _, averagers = members(own_cluster, 8)
    debug = own_cluster.background("--json", "logs", "n2", "--level", "debug", "-f")
    assert "n2 of cluster" in debug.stdout.readline()
    for _ in range(2):
        average(averagers)
    lines = map(json.loads, debug.stdout)
    assert "round 2: n2 computed" in next(
        line["text"] for line in lines if "computed" in line["text"]
    )
    usual = own_cluster.zwerm("logs", "n2", via=0)["lines"]
    assert {line["level"] for line in usual} == {"info"}
    own_cluster.kill(3)
    errors = until(lambda: own_cluster.text("logs", "n1", "--level", "error"))
    assert "n3 is down" in errors and "listens on 127.0.0.1" in errors
    assert "is up" not in errors
    assert "n3 is down" in own_cluster.text("logs", "n3", status=6)


def test_traffic_is_counted_by_pair_and_by_time(own_cluster):
    until(lambda: own_cluster.zwerm("heat", "time")["maps"][0]["cells"])
    averagers = own_cluster.attach([[np.ones(500_000, np.float32)]] * 2, [1, 3])

    def busy(name):
        average(averagers)
        (found,) = own_cluster.zwerm("heat", name)["maps"]
        return [cell for cell in found["cells"] if cell["value"] > 200_000]

    def pairs():
        return sorted(cell["row"] + cell["column"] for cell in busy("traffic"))

    until(lambda: pairs() == ["n1n3", "n3n1"])
    until(lambda: {cell["row"] for cell in busy("time")} == {"n1", "n3"})
    assert "MB/s   blank: unknown" in own_cluster.text("heat", "time")
    until(lambda: own_cluster.zwerm("heat", "rounds")["maps"][0]["cells"])
    golden.check_documents("monitoring-documents.jsonl", own_cluster.zwerm)


def test_a_recording_shows_the_fault_with_pause_seek_and_speed(own_cluster, tmp_path):
    file = tmp_path / "night.jsonl"
    recorder = own_cluster.background("record", file)

    def length():
        lines = file.read_text().split("\n")[1:-1] if file.exists() else []
        return json.loads(lines[-1])["at"] if lines else 0

    until(lambda: length() > 6)
    own_cluster.kill(0)
    until(lambda: "n0 is down" in file.read_text() and length() > 8)
    recorder.send_signal(SIGINT)
    assert recorder.wait(LIMIT) == 0
    assert "replace" in own_cluster.text("record", file, status=2)
    own_cluster.zwerm("local", "down", "--dir", own_cluster.folder)

    snapshot = ["snapshot", "overview", "--from", file]
    assert "4/4 up" in own_cluster.text(*snapshot, "--at", "2s")
    assert "! n0 is down" in own_cluster.text(*snapshot)
    assert "opened at" in own_cluster.text("replay", file)
    with Terminal(own_cluster.command("replay", file, "--speed", "0.125")) as terminal:
        terminal.shows("4/4 up REPLAY", "x0.125")
        terminal.press(" ..")
        terminal.shows("3/4 up", "paused", "n0 is down")
        terminal.press("<")
        terminal.shows("4/4 up REPLAY 0s", "Nothing: every node is up")
        # A frame arrives in pieces, and its last lines may still be on their way.
        until(lambda: "n0 is down" not in terminal.text())
        terminal.press("++++++ ")
        terminal.shows("3/4 up", "ended")

    whole = file.read_bytes()
    file.write_bytes(whole + b'{"at": 99, "patch": {"el')
    assert "! n0 is down" in own_cluster.text(*snapshot)
    file.write_bytes(whole.replace(b'"patch":{', b'"patch":', 1))
    assert "cannot be read" in own_cluster.text(*snapshot, status=1)


@pytest.mark.quick
def test_the_first_format_of_recordings_still_plays(cluster):
    file = golden.FOLDER / "recording-1.jsonl"
    assert "! n1 is down" in cluster.text("snapshot", "--from", file)
    assert "2/2 up" in cluster.text("snapshot", "--from", file, "--at", "0s")


@pytest.mark.quick
@pytest.mark.parametrize("view", ["overview", "nodes", "log", "jobs", "heat"])
def test_a_snapshot_is_a_screen_of_text(cluster, view):
    lines = cluster.zwerm("snapshot", view, "--size", "80x24", "--ascii")["lines"]
    assert len(lines) == 24 and "4/4 up" in lines[0]
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert "Asking" not in "".join(lines)


def test_a_snapshot_shows_the_map_that_is_named(cluster):
    assert "Traffic by time" in cluster.text("snapshot", "heat")
    assert "Link rates" in cluster.text("snapshot", "heat", "--map", "links")
    assert "heat view" in cluster.text("snapshot", "nodes", "--map", "links", status=2)


@pytest.mark.quick
def test_a_script_stops_at_its_first_failure(own_cluster, tmp_path):
    script = tmp_path / "a script"
    lines = [
        "\ufeff# Sets a graph.",
        "zwerm graph set --run 'a b' \\",
        "    --kind star  # and looks at it",
        "",
        "graph show --run 'a b' --format edges",
        "node drain n9",
        "graph clear --run 'a b' --yes",
    ]
    script.write_text("\r\n".join(lines))
    printed = own_cluster.text("script", script, status=1)
    assert "0 3\n" in printed and f"{script}:6: there is no node n9" in printed
    assert "a b" in own_cluster.text("graph", "list")
    wrong = "graph clear --run 'a b' --yes\nnodez\n"
    printed = own_cluster.text("script", "-", input=wrong, status=2)
    assert "-:2: unrecognized subcommand 'nodez'" in printed
    assert "a b" in own_cluster.text("graph", "list")
    own_cluster.kill(3)
    until(lambda: own_cluster.findings("node_down"))
    assert "ADDRESS" not in own_cluster.text(
        "script", "-", input="status\nnodes", status=3
    )


def test_a_script_has_one_connection_and_sees_what_it_has_done(own_cluster):
    def connections():
        debug = own_cluster.zwerm("logs", "n1", "--level", "debug", via=1)["lines"]
        return sum("connected from afar" in line["text"] for line in debug)

    address = own_cluster.zwerm("nodes", via=0)["nodes"][1]["addresses"][0]
    before = connections()
    script = "node drain n2\nwhy\nnode resume n2\nwhy\nevents\nwait --for healthy\n"
    printed = own_cluster.text(
        "--json", "--connect", address, "script", "-", input=script
    )
    documents = [json.loads(line) for line in printed.splitlines()]
    assert [len(documents[k]["findings"]) for k in (1, 3)] == [1, 0]
    assert any("drain node n2" in event["text"] for event in documents[4]["events"])
    assert connections() == before + 1


def test_an_alarm_fires_once_with_remote_text_as_data(own_cluster, tmp_path):
    posted = []
    # The first alarm gets through at its third try, and the second is refused for good.
    statuses = iter([500, 429, 204, 404, 204])

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(
                json.loads(self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(next(statuses))
            self.end_headers()

    def alarms():
        text = (
            (tmp_path / "alarms").read_text() if (tmp_path / "alarms").exists() else ""
        )
        return [json.loads(line) for line in text.split("\n")[:-1]]

    server = HTTPServer(("127.0.0.1", 0), Hook)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    command = 'printf "%s\\n" "$ZWERM_TEXT" >> texts; cat >> alarms'
    hook = ["--webhook", f"http://127.0.0.1:{server.server_port}/"]
    variables = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    watch = ["watch", "--exec", command, *hook, "--for", "1s"]
    own_cluster.background(*watch, cwd=tmp_path, env=variables)
    own_cluster.run = HOSTILE
    _, averagers = members(own_cluster, 8)
    controls = start(averagers, require_trigger=True)
    until(alarms)
    for control in controls:
        control.cancel()
    until(lambda: len(alarms()) == 2)
    own_cluster.zwerm("local", "down", "--dir", own_cluster.folder)
    until(lambda: len(alarms()) == 3 and len(posted) == 5)
    server.shutdown()
    events = [alarm["event"] for alarm in alarms()]
    assert events == ["opened", "cleared", "unreachable"]
    assert posted == [alarms()[0]] * 2 + alarms()
    assert alarms()[0]["finding"]["run"] == HOSTILE
    assert HOSTILE in (tmp_path / "texts").read_text()
    assert not (tmp_path / "pwned").exists()


def test_metrics_are_off_unless_asked_for_and_keep_names_as_text(cluster, tmp_path):
    assert not cluster.events("metrics")
    port = free_port()
    with Cluster(tmp_path, 1, [f"metrics.address=127.0.0.1:{port}"]) as lab:
        lab.run = HOSTILE
        averagers = lab.attach([[np.ones(8, np.float32)]] * 2, [0, 0])
        for _ in range(3):
            average(averagers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            page = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
            families = text_string_to_metric_families(page)
            return {
                (sample.name, *sample.labels.values()): sample.value
                for family in families
                for sample in family.samples
            }

        until(lambda: scrape().get(("zwerm_round", HOSTILE, "n0#2")) == 3)
        samples = until(lambda: ("zwerm_memory_bytes",) in scrape() and scrape())
        assert samples["zwerm_healthy",] == samples["zwerm_node_up", "n0"] == 1
        agent = [lab.program.with_name("zwermd"), "--state-dir", tmp_path / "other"]
        settings = ["--listen", "127.0.0.1:0", *lab.settings]
        refused = subprocess.run([*agent, *settings], capture_output=True, check=False)
        assert (
            b"already in use" in refused.stderr and b"metrics.address" in refused.stderr
        )


def test_completions_work_in_bash_and_every_command_has_a_man_page(cluster, tmp_path):
    script = cluster.text("completions", "bash")
    line = "COMP_WORDS=(zwerm node dr); COMP_CWORD=2; _zwerm zwerm dr node"
    shell = f"{script}\n{line}; echo ${{COMPREPLY[@]}}"
    assert subprocess.check_output(["bash"], input=shell, text=True) == "drain\n"
    cluster.zwerm("man", tmp_path)
    page = Path(tmp_path, "zwerm-node-drain.1").read_text()
    assert shlex.join(["zwerm", "node", "drain", "n2"]) in page
