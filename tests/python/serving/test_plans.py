"""``zwerm serve plan``, on the reference cases."""

import json
import random
import subprocess

import pytest

from harness import LIMIT, program
from serving.models import CASES, cases


def plan(path="-", text=None, status=0):
    done = subprocess.run(
        [program(), "--json", "serve", "plan", path],
        input=text,
        capture_output=True,
        text=True,
        timeout=LIMIT,
        check=False,
    )
    assert done.returncode == status, done.stdout
    return [json.loads(line) for line in done.stdout.splitlines()]


def bottleneck(case, starts):
    capacities = [0] * case["blocks"]
    for server, start in zip(case["servers"], starts, strict=True):
        for block in range(start, start + server["num_blocks"]):
            capacities[block] += server["throughput"]
    return min(capacities)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "field", "count"),
    [
        ("choose", "best_start", 150),
        ("rebalance", "should_move", 150),
        ("rebalance_disjoint", "should_move", 9),
    ],
)
def test_petals_rule_is_followed_in_every_case(name, field, count):
    expected = [{field: case[field], "schema": 1} for case in cases(name)]
    assert len(expected) == count
    assert plan(CASES / f"{name}.jsonl") == expected


def test_the_planner_reaches_the_optimum_in_every_case():
    answers = plan(CASES / "optimum.jsonl")
    assert len(answers) == 150
    for case, answer in zip(cases("optimum"), answers, strict=True):
        found = bottleneck(case, answer["starts"])
        assert found == answer["bottleneck"] == case["optimum"], case


@pytest.mark.parametrize("seed", range(3))
def test_200_servers_come_close_to_the_bound(seed):
    rng = random.Random(seed)
    servers = [
        {"num_blocks": rng.randint(2, 40), "throughput": rng.uniform(1, 1000)}
        for _ in range(200)
    ]
    case = {"blocks": 126, "servers": servers}
    (answer,) = plan(text=json.dumps(case))
    bound = sum(s["num_blocks"] * s["throughput"] for s in servers) / 126
    assert bottleneck(case, answer["starts"]) >= 0.97 * bound


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ('{"num_blocks": 2, "throughput": -1}', "line 2: server 1: its throughput"),
        ('{"num_blocks": 2, "throughput": NaN}', "line 2"),
        ('{"num_blocks": 9, "throughput": 1}', "beyond the model's 4 blocks"),
        ('{"start": 0, "end": 2, "throughput": 1}', "give exactly one of"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_answered(server, words):
    good = json.dumps(cases("choose")[0])
    text = f'{good}\n{{"blocks": 4, "servers": [{server}]}}\n'
    (only,) = plan(text=text, status=2)
    assert words in only["error"]["message"]


def test_a_newcomer_goes_into_a_hole_that_it_cannot_close_and_a_slip_is_no_note():
    servers = [
        {"start": 0, "end": 10, "throughput": 5},
        {"num_blocks": 10, "throughput": 5},
    ]
    text = json.dumps([{"blocks": 30, "servers": servers, "note": "mine"}])
    assert plan(text=text)[0]["starts"] == [0, 10]
    (refused,) = plan(text=text.replace('"end"', '"stat": "offline", "end"'), status=2)
    assert 'no key "stat"' in refused["error"]["message"]
