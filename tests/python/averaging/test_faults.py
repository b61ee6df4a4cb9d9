"""A member that dies means a retry without it: never a hang or a mixed tensor."""

import asyncio
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zwerm
from averaging import churn
from averaging.steps import assert_whole, average, members, outcomes, reach, start
from harness import LIMIT, until


# One of the four is the run's matchmaker.
@pytest.mark.parametrize("victim", range(4))
def test_an_agent_killed_in_mid_exchange(own_cluster, victim, monkeypatch):
    arrays, averagers = members(own_cluster, 10_000_000, target_group_size=4)
    controls = start(averagers)
    until(lambda: controls[victim].began_allreduce)
    own_cluster.signal(victim, signal.SIGKILL)
    dead, untouched = controls.pop(victim), arrays.pop(victim)
    monkeypatch.setattr("zwerm._step_spec.RESTART_LIMIT_SECONDS", 0.1)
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
    reason = {
        signal.SIGKILL: "n3 was lost: its agent is not running",
        signal.SIGTERM: "n3 left: its agent was stopped",
        signal.SIGSTOP: "n3 was lost: it stopped answering",
    }[number]
    kind = "member_detached" if number == signal.SIGTERM else "member_lost"
    until(lambda: any(reason in text for text in own_cluster.events(kind)), reason)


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
    # The only other member's agent answers a second late.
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


# The package hears nothing of a fork by a C library, so that child keeps the socket.
@pytest.mark.quick
@pytest.mark.parametrize("fork", ["os.fork", "__import__('ctypes').PyDLL(None).fork"])
def test_a_killed_trainer_is_noticed_though_its_forked_child_lives(cluster, fork):
    arrays = [np.full(5, 2.0**k, np.float32) for k in range(2)]
    averagers = cluster.attach([[array] for array in arrays])
    script = cluster.script(
        2,
        f"""
        averager = zwerm.Averager([np.ones(5, np.float32)], RUN)
        averager.step(wait=False, require_trigger=True)
        if {fork}():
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


@pytest.mark.parametrize("stepped", [False, True])
def test_a_frozen_trainer_is_left_out_and_comes_back(cluster, stepped):
    arrays = [np.full(5, 2.0**k, np.float32) for k in range(2)]
    averagers = cluster.attach([[array] for array in arrays])
    script = cluster.script(
        2,
        f"""
        averager = zwerm.Averager([np.full(5, 4, np.float32)], RUN)
        early = {stepped} and averager.step(wait=False, require_trigger=True)
        print("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)
        control = early or averager.step(wait=False)
        control.allow_allreduce()
        print(*control.result().members)
        """,
    )
    assert script.stdout.readline() == "stopping\n"
    results = average(averagers)
    assert results[0].members == ["n0", "n1"]
    assert_whole(arrays, results)
    assert [f["nodes"] for f in cluster.findings("trainer_frozen")] == [["n2"]]
    script.send_signal(signal.SIGCONT)
    until(lambda: [step["waiting_for"] for step in cluster.steps()] == [["n0", "n1"]])
    average(averagers)
    assert script.stdout.readline() == "n0 n1 n2\n"


def test_a_trainer_that_is_only_busy_is_waited_for(cluster):
    averagers = cluster.attach([[np.zeros(5)], [np.zeros(5)]])
    script = cluster.script(
        2,
        """
        import ctypes
        averager = zwerm.Averager([np.zeros(5)], RUN)
        print("attached")
        # Busy beyond the failure detector's limit, holding the interpreter's lock.
        ctypes.PyDLL(None).sleep(7)
        averager.step()
        """,
    )
    assert script.stdout.readline() == "attached\n"
    assert average(averagers)[0].members == ["n0", "n1", "n2"]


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
    # Otherwise it would attach to the new agent by itself, and be waited for.
    averagers[1].close()
    own_cluster.zwerm("local", "up", "--dir", own_cluster.folder)
    [averagers[1]] = own_cluster.attach([[np.zeros(10, np.float32)]], nodes=[1])
    assert [(len(result.members), result.round) for result in average(averagers)] == [
        (4, 2)
    ] * 4


@pytest.mark.quick
@pytest.mark.parametrize("wait", ["result", "await"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_waiting_step_carries_on_when_its_agent_is_restarted(
    own_cluster, number, wait
):
    arrays, averagers = members(own_cluster, 100_000, min_group_size=4)
    [first, *_] = average(averagers)
    arrays[3][:] = 7.75
    control = averagers[3].step(wait=False, weight=3, gather=b"still here")

    def restart():
        own_cluster.kill(3, number)
        own_cluster.revive()
        average(averagers[:3])

    async def awaited():
        return await control

    with ThreadPoolExecutor() as pool:
        others = pool.submit(restart)
        result = control.result() if wait == "result" else asyncio.run(awaited())
        others.result()
    assert (result.round, result.gathered["n3"]) == (2, b"still here")
    assert result.parents == dict.fromkeys(first.members, first.id)
    assert all((array == 5.75).all() for array in arrays)


def test_an_idle_member_keeps_its_name_and_round_when_its_agent_is_restarted(
    own_cluster,
):
    averagers = own_cluster.attach([[np.ones(2)]] * 3, nodes=[0, 1, 1])
    average(averagers)
    own_cluster.kill(1)
    own_cluster.revive()
    until(lambda: [m["round"] for m in own_cluster.members().values()] == [1, 1, 1])
    assert [result.round for result in average(averagers)] == [2] * 3
    assert [averager.name for averager in averagers] == ["n0", "n1", "n1#2"]


def test_a_step_cancelled_while_its_agent_is_away_does_not_start_again(own_cluster):
    [averager] = own_cluster.attach([[np.ones(2)]], nodes=[3])
    control = averager.step(wait=False)
    own_cluster.kill(3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(control.result)
        until(waiting.running)
        assert control.cancel()
        assert isinstance(waiting.exception(LIMIT), zwerm.Cancelled)
    own_cluster.revive()
    until(own_cluster.members)
    assert not own_cluster.steps()


def test_what_an_operator_did_to_a_step_outlasts_its_agent(own_cluster):
    arrays = [np.full(2, 2.0**k) for k in range(3)]
    averagers = own_cluster.attach([[array] for array in arrays], nodes=[0, 3, 3])
    changed, cancelled = start(averagers[1:], require_trigger=True)
    own_cluster.zwerm("step", "set", changed.id, "--weight", "3")
    own_cluster.zwerm("step", "trigger", changed.id)
    own_cluster.zwerm("step", "cancel", cancelled.id, "--yes")
    own_cluster.kill(3)
    own_cluster.revive()
    with pytest.raises(zwerm.Cancelled):
        cancelled.result()
    averagers[2].close()
    until(lambda: list(own_cluster.members()) == ["n0", "n3"])
    [other] = start(averagers[:1])
    assert changed.result().weight == other.result().weight == 4
    assert [array[0] for array in arrays] == [1.75, 1.75, 4]


def test_a_trainer_that_polls_outlives_a_graceful_restart(own_cluster):
    [averager] = own_cluster.attach([[np.ones(2)]], nodes=[3])
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(
            lambda: (own_cluster.kill(3, signal.SIGTERM), own_cluster.revive())
        )
        while not restart.done():
            assert not averager.requested
        restart.result()
    assert averager.round == 0
    assert list(own_cluster.members()) == ["n3"]


def test_a_control_can_be_cancelled_after_its_averager_is_closed(cluster):
    [averager] = cluster.attach([[np.ones(2)]])
    control = averager.step(wait=False)
    averager.close()
    assert control.cancel()
    with pytest.raises(zwerm.Cancelled):
        control.result()


def test_a_step_that_may_have_been_committed_is_not_repeated(own_cluster):
    arrays, averagers = members(own_cluster, 10)
    controls = start(averagers[3:]) + start(averagers[:3])
    assert controls[1].result().members == ["n0", "n1", "n2", "n3"]
    own_cluster.kill(3)
    own_cluster.revive()
    with pytest.raises(zwerm.AgentUnavailable, match="may have committed"):
        controls[0].result()
    assert (arrays[3] == 8).all()
    assert averagers[3].behind
    outcomes(controls[2:])
    average(averagers, weight=[1, 1, 1, 0])
    assert (arrays[3] == 3.75).all()
    assert not averagers[3].behind


def test_rounds_with_churn_leave_no_descriptors_or_shared_memory_behind(own_cluster):
    early, late = churn.run(own_cluster, warm_up=100, rounds=400)
    assert late.shared == early.shared > 0
    assert late.descriptors <= early.descriptors + churn.IDLE_LANES
