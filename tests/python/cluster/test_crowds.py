"""Under many requests or many members, nothing is lost and nobody is declared down."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP

import numpy as np
import pytest

import zwerm
from averaging.steps import average
from cluster import crowds
from harness import LIMIT, Cluster, peak_memory, until
from harness.waiting import stagger

# A request whose first bytes were lost waits out a limit of 10 s.
STALL = 10
FREEZE_SECONDS = 0.03


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("chain"), 2) as cluster:
        yield crowds.chain_of_two(cluster)


def assert_all_answered(tiny, answers):
    ((status, text),) = {(status, text) for status, text, _ in answers}
    assert status == 200
    tiny.check_ids([int(word[1:]) for word in text.split()])
    assert max(seconds for *_, seconds in answers) < STALL
    assert not tiny.cluster.events("failover")


def test_no_request_of_16_clients_is_lost_between_two_agents(chain):
    tiny, url = chain
    assert_all_answered(tiny, crowds.complete(url, 16, 1600))


def test_none_is_lost_to_an_agent_that_keeps_being_paused(chain):
    (tiny, url), done = chain, threading.Event()

    def stutter():
        while not done.wait(FREEZE_SECONDS):
            tiny.cluster.signal(1, SIGSTOP)
            time.sleep(FREEZE_SECONDS)
            tiny.cluster.signal(1, SIGCONT)

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        answers = crowds.complete(url, 1, 150)
    finally:
        done.set()
        thread.join()
    assert_all_answered(tiny, answers)


@pytest.mark.parametrize("values", [crowds.VALUES, 50_000])
def test_256_members_on_two_agents_finish_their_rounds(tmp_path, values):
    with Cluster(tmp_path, 2) as cluster:
        arrays, averagers = crowds.crowd(cluster, 256, values)
        for number in (1, 2, 3):
            results = crowds.one_round(averagers)
            assert {(r.round, len(r.members)) for r in results} == {(number, 256)}
        assert all((array == 127.5).all() for array in arrays)
        assert max(peak_memory(cluster.pid(node)) for node in (0, 1)) < 200e6
        assert not cluster.events("node_down")
        assert len(cluster.members()) == 256


def test_a_group_does_not_wait_for_a_member_that_died_before_its_first_step(tmp_path):
    with Cluster(tmp_path, settings=["averaging.assembly=1h"]) as cluster:
        arrays = [np.full(4, k, np.float32) for k in range(3)]
        averagers = cluster.attach([[a] for a in arrays], target_group_size=4)
        source = """
            member = zwerm.Averager([np.ones(4, np.float32)], RUN, target_group_size=4)
            print(flush=True)
            sys.stdin.read()
        """
        doomed = cluster.script(3, source)
        doomed.stdout.readline()
        doomed.kill()
        until(lambda: len(cluster.members()) == 3)
        results = average(averagers, timeout=None)
        assert results[0].members == ["n0", "n1", "n2"] and (arrays[0] == 1).all()


def test_a_first_group_waits_for_members_that_start_one_after_another(cluster):
    def join(run, rank):
        stagger(rank, gap=0.03)
        agent = cluster.socket(rank % 3)
        with zwerm.Averager([np.ones(4)], run, 4, agent=agent) as averager:
            return len(averager.step(timeout=LIMIT).members)

    # The run's name decides which node is its matchmaker.
    with ThreadPoolExecutor(4) as pool:
        for run in range(20):
            assert list(pool.map(join, [f"staggered{run}"] * 4, range(4))) == [4] * 4
