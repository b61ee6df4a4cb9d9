"""The step and its control: every row of the table in docs/averaging.md."""

import asyncio
import multiprocessing
import pickle
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zwerm
from averaging.steps import average, outcomes, reach, start
from harness import LIMIT, until


@pytest.fixture
def arrays():
    return [np.full(8, value, np.float32) for value in (0, 3, 6)]


@pytest.fixture
def trio(cluster, arrays):
    return cluster.attach([[array] for array in arrays])


@pytest.mark.quick
def test_a_step_goes_through_its_stages_and_reads_tensors_at_its_trigger(trio, arrays):
    first = trio[0].step(wait=False, require_trigger=True, gather=b"x")
    assert (first.stage, first.triggered, first.done()) == (
        "looking_for_group",
        False,
        False,
    )
    assert (first.deadline, first.get_timeout(), first.data_for_gather) == (
        None,
        None,
        b"x",
    )
    until(lambda: first.waiting_for == ["n1", "n2"])
    others = start(trio[1:])
    reach([first, *others], "awaiting_trigger")
    assert others[0].waiting_for == ["n0"]
    assert not others[0].began_allreduce

    arrays[0][:] = 9
    first.weight = 2
    first.allow_allreduce()
    arrays[0][:] = 1000
    first.allow_allreduce()
    until(first.done)
    assert arrays[0][0] == 1000, "only result() may write"
    assert first.result().members == ["n0", "n1", "n2"]
    assert arrays[0][0] == (2 * 9 + 3 + 6) / 4
    assert (first.stage, first.began_allreduce, first.cancel()) == (
        "finished",
        True,
        False,
    )
    with pytest.raises(zwerm.Error, match="finished"):
        first.weight = 1
    arrays[0][:] = 5
    first.result()
    assert arrays[0][0] == 5, "the mean is written once"


@pytest.mark.quick
@pytest.mark.parametrize("stage", ["looking_for_group", "awaiting_trigger"])
def test_groupmates_go_on_without_a_cancelled_member_and_wait_for_it_next_time(
    trio, arrays, stage
):
    leaving = trio[0].step(wait=False, require_trigger=True)
    others = start(trio[1:2] if stage == "looking_for_group" else trio[1:])
    reach([leaving], stage)
    assert leaving.cancel() and leaving.cancel() and not leaving.triggered
    others += start(trio[1 + len(others) :])
    with pytest.raises(zwerm.Cancelled):
        leaving.result()
    assert [result.members for result in outcomes(others)] == [["n1", "n2"]] * 2
    assert [array[0] for array in arrays] == [0, 4.5, 4.5]

    others = start(trio[1:])
    until(lambda: others[0].waiting_for == ["n0"])
    assert len(trio[0].step(timeout=LIMIT).members) == 3


def test_a_member_that_sat_out_is_taken_if_it_steps_with_the_others(trio):
    assert trio[0].step(wait=False).cancel()
    assert len(average(trio[::-1])[0].members) == 3


def test_without_retries_a_failed_attempt_ends_the_step(trio, arrays):
    controls = start(trio, require_trigger=True, allow_retries=False)
    reach(controls, "awaiting_trigger")
    controls[0].cancel()
    with pytest.raises(zwerm.StepFailed, match="n0 had its step cancelled"):
        controls[1].result()
    assert not controls[1].allow_retries
    assert arrays[1][0] == 3


def test_a_deadline_bounds_every_stage_and_says_who_was_awaited(trio, arrays):
    with pytest.raises(zwerm.Timeout, match="n1 and n2 to step"):
        trio[0].step(timeout=1.5)
    controls = start(
        trio, timeout=[2, LIMIT, LIMIT], require_trigger=[False, True, False]
    )
    assert 0 < controls[0].get_timeout() <= 2
    assert controls[0].deadline == pytest.approx(
        time.time() + controls[0].get_timeout(), abs=0.5
    )
    with pytest.raises(zwerm.Timeout, match="waiting for n1"):
        controls[0].result()
    assert (arrays[0][0], controls[0].get_timeout()) == (0, pytest.approx(0, abs=0.1))


def test_at_its_scheduled_time_a_group_starts_without_the_late(trio):
    controls = start(trio[:2])
    until(lambda: controls[0].waiting_for == ["n2"])
    with pytest.warns(RuntimeWarning, match="past the step's deadline"):
        controls[0].scheduled_time = time.time() + 2 * LIMIT
    when = time.time() + 0.7
    controls[0].scheduled_time = when
    assert controls[1].result().members == ["n0", "n1"]
    assert time.time() >= when == controls[0].scheduled_time


def test_a_full_group_does_not_wait_for_its_scheduled_time(trio):
    results = average(trio, timeout=None, scheduled_time=time.time() + 3600)
    assert len(results[0].members) == 3


def test_a_second_step_is_refused_until_the_first_ones_mean_is_taken(trio, arrays):
    first = trio[0].step(wait=False)
    with pytest.raises(zwerm.Error, match="still under way"):
        trio[0].step()
    average(trio[1:])
    until(first.done)
    with pytest.raises(zwerm.Error, match="not yet in the tensors"):
        trio[0].step(timeout=0.1)
    assert arrays[0][0] == 0
    first.result()
    assert arrays[0][0] == arrays[1][0] != 0
    assert len(average(trio)[0].members) == 3


def test_cancelling_a_blocked_run_releases_nobody(cluster, trio):
    for blocker in range(6):
        controls = start(trio, require_trigger=[k == blocker % 3 for k in range(3)])
        reach(controls, "awaiting_trigger")
        cluster.zwerm("step", "cancel", "--run", cluster.run, "--yes")
        assert all(isinstance(end, zwerm.Cancelled) for end in outcomes(controls))


def test_members_left_over_from_a_full_group_form_their_own(cluster):
    tensors = [[np.ones(2)] for _ in range(5)]
    averagers = cluster.attach(tensors, nodes=[0, 1, 2, 3, 0], target_group_size=3)
    results = average(averagers, timeout=8)
    assert sorted(len(result.members) for result in results) == [2, 2, 3, 3, 3]


def test_controls_can_be_awaited_together_in_one_thread(trio, arrays):
    async def main():
        controls = start(trio, require_trigger=True)
        waiting = asyncio.gather(*controls)
        await asyncio.sleep(0)
        for control in controls:
            pickle.loads(pickle.dumps(control)).allow_allreduce()
        return await waiting

    assert [len(result.members) for result in asyncio.run(main())] == [3] * 3
    assert [array[0] for array in arrays] == [3] * 3


def test_one_thread_cancels_while_another_waits(trio):
    control = trio[0].step(wait=False)
    waiter = threading.get_ident()

    def is_awaiting_a_reply():
        stack = traceback.walk_stack(sys._current_frames()[waiter])
        return {"result", "ask"} <= {frame.f_code.co_name for frame, _ in stack}

    def cancel():
        try:
            until(is_awaiting_a_reply)
        finally:
            control.cancel()

    with ThreadPoolExecutor(1) as pool:
        cancelling = pool.submit(cancel)
        with pytest.raises(zwerm.Cancelled):
            control.result()
        cancelling.result()


def steer(control):
    control.weight = 4
    control.allow_allreduce()
    assert len(control.result().members) == 3


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_steers_the_step(trio, arrays, method):
    controls = start(trio, require_trigger=[True, False, False])
    child = multiprocessing.get_context(method).Process(
        target=steer, args=(controls[0],)
    )
    child.start()
    controls[0].result()
    child.join(LIMIT)
    assert (child.exitcode, arrays[0][0]) == (0, 1.5)


@pytest.mark.quick
def test_an_operator_sees_changes_and_triggers_a_step(cluster, trio, arrays):
    controls = start(trio, require_trigger=True)
    reach(controls, "awaiting_trigger")
    wanted = [(c.id, f"n{k}", "awaiting_trigger") for k, c in enumerate(controls)]
    until(lambda: [(s["id"], s["node"], s["stage"]) for s in cluster.steps()] == wanted)
    cluster.zwerm(
        "step", "set", controls[2].id, "--weight", "0", "--scheduled-in", "20s"
    )
    assert controls[2].weight == 0
    assert controls[2].scheduled_time == pytest.approx(time.time() + 20, abs=10)

    cluster.zwerm("step", "trigger", "--run", cluster.run)
    assert controls[0].triggered
    until(lambda: [step["wait"]["kind"] for step in cluster.steps()] == ["trainer"] * 3)
    arrays[0][:] = 1

    async def results():
        return await asyncio.gather(*controls)

    asyncio.run(results())
    assert [array[0] for array in arrays] == [2] * 3
    until(lambda: not cluster.steps())


def test_an_operator_cancels_only_on_saying_yes(cluster, trio):
    controls = start(trio, require_trigger=True)
    cancel = ["step", "cancel", "--run", cluster.run]
    assert "--yes" in cluster.zwerm(*cancel, status=2)["error"]["hint"]
    assert len(cluster.zwerm(*cancel, "--dry-run")["orders"]) == 3
    assert not any(control.done() for control in controls)
    cluster.zwerm(*cancel, "--yes")
    assert all(isinstance(outcome, zwerm.Cancelled) for outcome in outcomes(controls))

    again = start(trio[:2])
    cluster.zwerm("step", "cancel", controls[0].id, "--yes")
    assert not again[0].done(), "a late command hit the next step"
    assert len(trio[2].step(timeout=LIMIT).members) == 3


def test_an_operator_asks_a_run_to_average(cluster, trio):
    assert not trio[0].requested
    cluster.zwerm("allreduce", "--run", cluster.run)
    assert all(averager.requested for averager in trio)
    average(trio)
    assert (trio[0].requested, trio[0].round, trio[0].behind) == (False, 1, False)


@pytest.mark.quick
def test_ctrl_c_cancels_a_step_and_only_interrupts_a_result(cluster):
    script = cluster.script(
        0,
        """
        averager = zwerm.Averager([np.ones(3)], RUN)
        try:
            averager.step()
        except KeyboardInterrupt:
            control = averager.step(wait=False)
        try:
            print(control.id)
            control.result()
        except KeyboardInterrupt:
            print(control.stage)
        """,
    )
    first = until(cluster.steps)[0]["id"]
    script.send_signal(signal.SIGINT)
    assert script.stdout.readline().strip() not in ("", first)
    script.send_signal(signal.SIGINT)
    assert script.stdout.readline() == "looking_for_group\n"


def test_ctrl_c_never_splits_the_writing_back(cluster):
    script = cluster.script(
        0,
        """
        arrays = [np.zeros(3), np.zeros(3)]
        averager = zwerm.Averager(arrays, RUN)
        control, copy = averager.step(wait=False), np.copyto
        np.copyto = lambda *pair: (copy(*pair), os.kill(os.getpid(), signal.SIGINT))
        try:
            control.result()
        except KeyboardInterrupt:
            print(*(array[0] for array in arrays))
        """,
    )
    average(cluster.attach([[np.full(3, 4.0), np.full(3, 4.0)]], nodes=[1]))
    assert script.stdout.readline() == "2.0 2.0\n"


def test_ctrl_c_at_any_moment_leaves_both_with_the_mean_or_neither(cluster):
    script = cluster.script(
        0,
        """
        import contextlib, random, time
        POLL_INTERVAL = 0.001
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        ours, theirs = np.zeros(1000), np.zeros(1000)
        other = os.environ["ZWERM_AGENT"].replace("/n0/", "/n1/")
        a, b = zwerm.Averager([ours], RUN), zwerm.Averager([theirs], RUN, agent=other)
        seen = set()
        for _ in range(1000):
            ours[:], theirs[:] = 0, 2
            waiting = b.step(wait=False)
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * 1000 ** random.random())
                a.step()
                while True:
                    time.sleep(POLL_INTERVAL)
            except KeyboardInterrupt:
                pass
            if ours[0] or not waiting.cancel():
                # A cancel that came too late may yet be followed by a retry.
                while not (ours[0] or waiting.done() or waiting.cancel()):
                    pass
                with contextlib.suppress(zwerm.Cancelled):
                    waiting.result()
            seen.add((int(ours[0]), int(theirs[0])))
        print(sorted(seen))
        """,
    )
    assert script.stdout.readline() == "[(0, 2), (1, 1)]\n"
