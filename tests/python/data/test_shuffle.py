"""That orders are uniform, and fixed by their seed."""

from collections import Counter
from itertools import islice, pairwise, permutations

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare

from data.blocks import contents, data, payloads, peak, save, texts, write
from zwerm.data import Range, random_range

UNLIKELY = 1e-4
BINS = 16


def independence(order):
    """The lesser p-value: of where a record lands, and of which one follows it."""

    def p_value(first, second):
        return chi2_contingency(np.histogram2d(first, second, BINS)[0]).pvalue

    return min(p_value(np.arange(len(order)), order), p_value(order[:-1], order[1:]))


def test_a_fixed_stride_and_a_shuffle_by_parts_fail_the_test():
    count = 1 << 16
    assert independence(np.arange(count) * 40_503 % count) < UNLIKELY
    parts = np.random.default_rng(0).permuted(np.arange(count).reshape(4, -1), axis=1)
    assert independence(parts.ravel()) < UNLIKELY


@pytest.mark.parametrize("count", [1 << 16, 100_003])
def test_random_range_is_uniform(count):
    order = list(random_range(count, seed=1))
    assert sorted(order) == list(range(count))
    assert independence(order) > UNLIKELY


def test_every_order_of_a_few_is_as_likely():
    seen = Counter(tuple(random_range(4, seed=seed)) for seed in range(6000))
    assert (
        chisquare([seen[order] for order in permutations(range(4))]).pvalue > UNLIKELY
    )


def test_ranges_agree_with_pythons():
    for bounds in [(5, 2), (-3,), (0,), (1,), (10, -7, -3), (3, 40, 7)]:
        assert sorted(random_range(*bounds)) == sorted(range(*bounds))
        parts = [list(Range(*bounds).part(k, 3)) for k in range(3)]
        assert parts == [list(range(*bounds))[k::3] for k in range(3)]
    start = list(islice(random_range(2**53 + 1, seed=0), 1000))
    assert len(set(start)) == 1000 and 2**52 < max(start) <= 2**53


def test_a_shuffle_beyond_its_memory_is_uniform_and_the_same_on_any_threads(tmp_path):
    lines = texts(200_000, 400)
    source = write(tmp_path / "in", lines, 1 << 20)
    before, results = contents(source), []
    source.chmod(0o555)
    for threads, memory in [(1, 32), (2, 32), (7, 48), (2, 512)]:
        target = tmp_path / f"out-{threads}-{memory}"
        options = ["--seed", 5, "--threads", threads, "--memory", f"{memory}MiB"]
        assert peak("shuffle", source, target, *options) < memory << 20
        results.append(contents(target))
    assert all(result == results[0] for result in results)
    assert contents(source) == before
    number = {line: k for k, line in enumerate(lines)}
    order = [number[payload] for payload in payloads(target)]
    assert sorted(order) == list(range(len(lines)))
    assert independence(order) > UNLIKELY

    text = save(tmp_path / "in.jsonl", lines)
    (tmp_path / "scratch").mkdir()
    options = ["--seed", 5, "--memory", "32MiB", "--scratch", tmp_path / "scratch"]
    assert peak("shuffle", text, tmp_path / "out.jsonl", *options) < 32 << 20
    assert (tmp_path / "out.jsonl").read_bytes().splitlines() == payloads(target)
    assert contents(tmp_path / "scratch") == {}


def test_each_run_has_a_new_seed_which_it_prints(tmp_path):
    source = save(tmp_path / "in.jsonl", texts(50))
    seeds = [data("convert", source, tmp_path / name)["seed"] for name in "abc"]
    orders = [payloads(tmp_path / name) for name in "abc"]
    assert all(first != second for first, second in pairwise(orders))
    data("convert", source, tmp_path / "again", "--seed", seeds[0])
    assert contents(tmp_path / "again") == contents(tmp_path / "a")
