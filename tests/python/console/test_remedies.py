"""What is broken is not called healthy, and a finding's first action harms nobody."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP

import numpy as np
import pytest
from safetensors.numpy import save_file

import zwerm
from averaging.steps import average, members, start
from harness import LIMIT, until
from serving.models import Tiny, build, spell, write
from stores.clients import Store
from training import toy

LOOP = """
    import math, pathlib
    from harness.waiting import simulate_compute, until
    member = zwerm.{kind}([np.ones(8, np.float32)], RUN)
    while True:
        until(lambda: not pathlib.Path("{hang}").exists(), limit=math.inf)
        member.step()
        simulate_compute(0.02)
"""


def loops(cluster, nodes=4, kind="Averager"):
    """Scripts that have had rounds together. Each hangs while its file exists."""
    scripts = [
        cluster.script(n, LOOP.format(kind=kind, hang=cluster.folder / f"hang{n}"))
        for n in range(nodes)
    ]
    advance(cluster, [f"n{n}" for n in range(nodes)])
    return scripts


def advance(cluster, names):
    """Returns when each of those members has had some more rounds."""

    def rounds():
        known = cluster.members()
        return [known[name]["round"] if name in known else 0 for name in names]

    before = rounds()
    until(
        lambda: all(b > a + 3 for a, b in zip(before, rounds(), strict=True)),
        f"rounds of {names}",
    )


def finding(cluster, kind):
    return until(lambda: cluster.findings(kind), f"a finding {kind}")[0]


def take_first_action(cluster, found):
    """With no --yes, so that an action which would ask fails the test."""
    cluster.text(*found["actions"][0]["command"])


@pytest.mark.parametrize("kind", ["Averager", "Sharing"])
def test_a_hung_member_is_evicted_and_the_others_go_on(own_cluster, kind):
    cluster = own_cluster
    scripts = loops(cluster, kind=kind)
    (cluster.folder / "hang2").touch()
    found = finding(cluster, "long_wait")
    assert found["actions"][0]["command"] == ["evict", "--run", "test", "n2"]
    assert found["actions"][-1]["command"] == ["step", "cancel", "--run", "test"]
    take_first_action(cluster, found)
    advance(cluster, ["n0", "n1", "n3"])
    assert finding(cluster, "member_evicted")["nodes"] == ["n2"]
    assert cluster.members()["n2"]["evicted"]
    (cluster.folder / "hang2").unlink()
    advance(cluster, ["n0", "n1", "n2", "n3"])
    until(lambda: not cluster.findings("member_evicted"))
    assert [script.poll() for script in scripts] == [None] * 4


def test_an_optimizer_goes_on_without_an_evicted_member_which_then_catches_up(cluster):
    nets = [toy.model(0) for _ in range(3)]
    optimizers = [
        cluster.optimizer(node, toy.sgd(net), mode="gradients")
        for node, net in enumerate(nets)
    ]

    def step(member):
        toy.backward(nets[member], toy.batch(member, 0))
        optimizers[member].step()

    toy.together(step, range(3))
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(step, member) for member in (0, 1)]
        cluster.zwerm("evict", "--run", cluster.run, "n2")
        [each.result(LIMIT) for each in waiting]

    # Members give their state only while they step, so n2 sets the last round.
    last_round = math.inf

    def train(member):
        nonlocal last_round
        while optimizers[member].round < last_round:
            step(member)
            if member == 2 and last_round == math.inf and optimizers[2].round > 1:
                last_round = optimizers[2].round + 28

    toy.together(train, range(3))
    assert toy.flat(nets[2]).equal(toy.flat(nets[0]))


def test_evict_says_what_it_cannot_do_and_asks_before_it_harms(cluster):
    _, averagers = members(cluster, 8, min_group_size=4)

    def evict(*words, **options):
        return str(cluster.zwerm("evict", "--run", cluster.run, *words, **options))

    assert "its members are n0, n1, n2 and n3" in evict("n7", status=1)
    assert "that node alone" in evict("n1", status=4, via=0)
    assert "too small to go on" in evict("n1", status=2)
    (control,) = start(averagers[1:2])
    assert "cancel the step" in evict("n1", status=2)
    assert "dry_run" in evict("n1", "--dry-run") and not control.done()
    evict("n1", "--yes")
    with pytest.raises(zwerm.Cancelled):
        control.result()


def test_when_most_are_late_they_are_not_the_ones_to_go(own_cluster):
    _, averagers = members(own_cluster, 8, min_group_size=1)
    average(averagers)
    controls = start(averagers[:1])
    take_first_action(own_cluster, finding(own_cluster, "long_wait"))
    controls += start(averagers[1:])
    assert [len(control.result().members) for control in controls] == [4] * 4


# Each fault's finding, and how it is caused.
FAULTS = {
    "agent killed": ("node_down", lambda cluster, _: cluster.kill(3)),
    "agent frozen": ("node_down", lambda cluster, _: cluster.signal(3, SIGSTOP)),
    "trainer killed": ("trainer_gone", lambda _, script: script.kill()),
    "trainer frozen": ("trainer_frozen", lambda _, script: script.send_signal(SIGSTOP)),
    "drained": (
        "node_drained",
        lambda cluster, _: cluster.zwerm("node", "drain", "n3"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_action_of_each_finding_spares_the_healthy(own_cluster, fault):
    kind, inject = FAULTS[fault]
    cluster = own_cluster
    scripts = loops(cluster)
    store = Store(cluster, "--on", "n0,n1", home="n0" if "drained" in kind else "n3")
    try:
        inject(cluster, scripts[3])
        finding(cluster, kind)
        for cause in cluster.zwerm("why", via=0)["findings"]:
            for found in [cause, *cause["effects"]]:
                take_first_action(cluster, found)
        advance(cluster, ["n0", "n1", "n2"])
    finally:
        if fault == "agent frozen":
            cluster.signal(3, SIGCONT)
    assert [script.poll() for script in scripts[:3]] == [None] * 3
    assert len(cluster.zwerm("nodes")["nodes"]) == 4
    assert cluster.zwerm("store", "list")["stores"][0]["name"] == store.name


def test_forgetting_a_crashed_node_is_offered_last(own_cluster):
    own_cluster.kill(3)
    actions = finding(own_cluster, "node_down")["actions"]
    assert [" ".join(action["command"]) for action in actions] == [
        "events --nodes n3",
        "node drain n3",
        "node forget n3",
    ]
    assert all(action["label"] for action in actions)


def test_a_run_that_loses_trainers_is_not_healthy(own_cluster):
    cluster = own_cluster
    scripts = loops(cluster, 3)
    watch = cluster.background("--json", "watch")
    scripts[2].kill()
    assert finding(cluster, "trainer_gone")["severity"] == "warning"
    assert json.loads(watch.stdout.readline())["finding"]["kind"] == "trainer_gone"
    scripts[1].kill()
    until(lambda: finding(cluster, "trainer_gone")["severity"] == "grave")
    assert "too few are left" in str(cluster.zwerm("status", status=3)["findings"])
    scripts[0].kill()
    found = finding(cluster, "run_vanished")
    assert found["severity"] == "grave"
    cluster.zwerm(*found["actions"][-1]["command"])
    until(lambda: not cluster.zwerm("why")["findings"])


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_an_optimizers_wait_shows_its_own_deadline(cluster, ahead_of_time):
    nets = [toy.model(0) for _ in range(2)]
    optimizers = [
        cluster.optimizer(node, toy.sgd(net), mode="gradients", timeout=50)
        for node, net in enumerate(nets)
    ]

    def step(member):
        toy.backward(nets[member], toy.batch(member, 0))
        optimizers[member].step()

    if ahead_of_time:
        toy.together(step, range(2))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(step, 0)
        (waiting,) = until(lambda: [s for s in cluster.steps() if s["loaded"]])
        step(1)
        first.result()
    assert waiting["has_deadline"] and 0 < waiting["time_left"] <= 50


def test_a_model_whose_weights_were_overwritten_is_a_grave_finding(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n1")
    shutil.copytree(tiny.folder, tiny.folder.with_name("good"))
    write(build(seed=1), tiny.folder)
    assert "other weights" in tiny.raw(spell(tiny.PROMPT), 2).error()
    found = finding(own_cluster, "requests_failing")
    assert (found["severity"], found["nodes"]) == ("grave", ["n0"])
    assert "its requests fail on n0" in own_cluster.text("status", status=3)
    shutil.copytree(tiny.folder.with_name("good"), tiny.folder, dirs_exist_ok=True)
    take_first_action(own_cluster, found)
    until(lambda: not own_cluster.findings("requests_failing"))


def test_an_endpoint_whose_node_lacks_the_model_is_one_before_any_request(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n1")
    tiny.folder.rename(tiny.folder.with_name("elsewhere"))
    tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")
    found = finding(own_cluster, "requests_failing")
    assert (found["severity"], found["nodes"]) == ("grave", ["n0"])


def test_wrong_requests_are_no_finding_and_stopping_under_an_endpoint_asks(own_cluster):
    tiny = Tiny(own_cluster)
    tiny.start("n0,n1", "--blocks", 6)
    for _ in range(4):
        tiny.raw(spell([1] * 5000), 1).error(status=2)
    assert own_cluster.zwerm("status")["healthy"]
    tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")
    tiny.await_spans((0, 6), (0, 6))
    tiny.do("stop", "--nodes", "n1")
    for verb in ("stop", "drain"):
        assert "endpoint on n0" in tiny.do(verb, status=2)["error"]["message"]
    tiny.do("stop", "--yes")
    assert finding(own_cluster, "blocks_missing")["severity"] == "grave"


def test_draining_a_stores_home_says_what_breaks(cluster):
    with Store(cluster, home="n2"):
        told = cluster.zwerm("node", "drain", "n2", "--dry-run")
        assert not told["safe"] and "store s" in told["costs"][0]["text"]
        assert "store s" in str(cluster.zwerm("node", "drain", "n2", status=2))


def test_a_job_on_all_nodes_asks_before_it_leaves_one_out(own_cluster):
    cluster, data = own_cluster, own_cluster.folder / "data"
    (data / "in.jsonl").write_text("1\n")
    save_file({"w": np.ones(4, np.float32)}, data / "in")
    cluster.kill(3)
    finding(cluster, "node_down")
    for command in (
        ["data", "convert", "in.jsonl", "{node}-set", "--node", "all"],
        ["allreduce", "--file", "in", "--out", "{node}-mean"],
    ):
        before = set(data.iterdir())
        error = cluster.zwerm(*command, status=2)["error"]
        assert "go on without n3" in error["message"]
        assert set(data.iterdir()) == before
        cluster.zwerm(*command, "--yes")
        made = set(data.iterdir()) - before
        assert {path.name[:2] for path in made} == {"n0", "n1", "n2"}
