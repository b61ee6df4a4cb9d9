"""A member that dies means a retry without it: never a hang or a mixed tensor."""

import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import zwerm
from harness import LIMIT, average, outcomes, reach, start, until


def members(cluster, size, **options):
    arrays = [np.full(size, 2.0**k, np.float32) for k in range(4)]
    return arrays, cluster.attach([[array] for array in arrays], **options)


def assert_whole(arrays, results):
    assert all(result.members == results[0].members for result in results), results
    mean = np.float32(np.mean([2.0 ** int(name[1]) for name in results[0].members]))
    assert all((array == mean).all() for array in arrays)


# One of the four is the run's matchmaker.
@pytest.mark.parametrize("victim", range(4))
def test_an_agent_killed_in_mid_exchange(own_cluster, victim):
    arrays, averagers = members(own_cluster, 10_000_000, target_group_size=4)
    controls = start(averagers)
    until(lambda: controls[victim].began_allreduce)
    own_cluster.signal(victim, signal.SIGKILL)
    dead, untouched = controls.pop(victim), arrays.pop(victim)
    assert_whole(arrays, [control.result() for control in controls])
    with pytest.raises(zwerm.AgentUnavailable):
        dead.result()
    assert (untouched == 2.0**victim).all()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_an_agent_lost_while_its_group_waits_for_it(own_cluster, number):
    arrays, averagers = members(own_cluster, 100_000)
    controls = start(averagers, require_trigger=[False, False, False, True])
    reach(controls, "awaiting_trigger")
    own_cluster.signal(3, number)
    results = outcomes(controls[:3])
    assert results[0].members == ["n0", "n1", "n2"]
    assert_whole(arrays[:3], results)


def test_a_frozen_agent_does_not_outlast_a_deadline_and_comes_back(own_cluster):
    arrays, averagers = members(own_cluster, 10)
    control = averagers[0].step(wait=False, timeout=1)
    own_cluster.signal(0, signal.SIGSTOP)
    with pytest.raises(zwerm.Timeout, match="has not answered"):
        control.result()
    until(lambda: own_cluster.zwerm("nodes")["nodes"][0]["state"] == "down")
    own_cluster.signal(0, signal.SIGCONT)
    own_cluster.zwerm("wait", "--for", "nodes=4")
    until(control.done)

    def all_four_average():
        results = outcomes(start(averagers, timeout=3))
        return all(len(getattr(result, "members", [])) == 4 for result in results)

    until(all_four_average)
    assert len({array[0] for array in arrays}) == 1


def test_a_step_that_timed_out_on_a_frozen_agent_does_not_run_later(own_cluster):
    arrays = [np.full(5, 2.0**k, np.float32) for k in range(3)]
    averagers = own_cluster.attach([[array] for array in arrays])
    average(averagers)
    arrays[0][:] = 1000
    own_cluster.signal(0, signal.SIGSTOP)
    with pytest.raises(zwerm.Timeout):
        averagers[0].step(timeout=0.2)
    others = start(averagers[1:], timeout=None, scheduled_time=time.time() + 2)
    own_cluster.signal(0, signal.SIGCONT)
    assert [result.members for result in outcomes(others)] == [["n1", "n2"]] * 2
    assert (arrays[0][0], averagers[0].round) == (1000, 1)


def test_an_agent_that_has_just_restarted_knows_who_else_is_in_a_run(own_cluster):
    own_cluster.attach([[np.ones(2)]])
    own_cluster.signal(3, signal.SIGTERM)
    until(lambda: not own_cluster.socket(3).exists())
    # The only other member's agent is slow to answer.
    for node in range(3):
        own_cluster.signal(node, signal.SIGSTOP)
    up = [own_cluster.program, "local", "up", "--dir", own_cluster.folder]
    with subprocess.Popen(up):
        until(own_cluster.socket(3).exists)
        for node in range(3):
            threading.Timer(1, own_cluster.signal, (node, signal.SIGCONT)).start()
        controls = start(own_cluster.attach([[np.ones(2)], [np.ones(2)]], nodes=[3, 3]))
    until(lambda: controls[0].done() or controls[0].waiting_for == ["n0"])
    assert not controls[0].done()


def test_a_killed_trainer_is_noticed_though_its_forked_child_lives(cluster):
    arrays = [np.full(5, 2.0**k, np.float32) for k in range(2)]
    averagers = cluster.attach([[array] for array in arrays])
    script = cluster.script(
        2,
        """
        averager = zwerm.Averager([np.ones(5, np.float32)], RUN)
        averager.step(wait=False, require_trigger=True)
        if os.fork():
            print("forked")
        sys.stdin.read()
        os._exit(0)
        """,
    )
    assert script.stdout.readline() == "forked\n"
    controls = start(averagers)
    reach(controls, "awaiting_trigger")
    script.kill()
    assert_whole(arrays, outcomes(controls))


def test_a_long_wait_names_the_trainer_that_has_not_stepped(cluster):
    _, averagers = members(cluster, 10)
    start(averagers[:3])

    def findings():
        return [f for f in cluster.zwerm("why")["findings"] if f["run"] == cluster.run]

    [finding] = until(findings)
    assert (finding["kind"], finding["nodes"]) == ("long_wait", ["n3"])
    assert "the trainer has not stepped" in finding["text"]
    averagers[3].step(timeout=LIMIT)
    until(lambda: not findings())


def test_a_restarted_agent_takes_a_new_member_into_the_run(own_cluster):
    _, averagers = members(own_cluster, 10)
    average(averagers)
    own_cluster.signal(1, signal.SIGKILL)
    until(lambda: own_cluster.zwerm("nodes")["nodes"][1]["state"] == "down")
    own_cluster.zwerm("local", "up", "--dir", own_cluster.folder)
    [averagers[1]] = own_cluster.attach([[np.zeros(10, np.float32)]], nodes=[1])
    assert [(len(result.members), result.round) for result in average(averagers)] == [
        (4, 2)
    ] * 4
