"""Lossy codecs: the same bits on every member, a stated error, and nothing clipped."""

import numpy as np
import pytest
import torch

import zwerm
from averaging.steps import average, outcomes, start

CODECS = ["fp16", "bf16", "int8"]
ERROR = {"fp16": 2 * 2**-11, "bf16": 2 * 2**-8, "int8": 2 / 254}
"""Two roundings, as a fraction of the largest value nearby."""


def noise(scale=1.0, size=300_001):
    generator = np.random.default_rng(0)
    return [
        (scale * generator.uniform(-1, 1, size)).astype(np.float32) for _ in range(4)
    ]


@pytest.mark.quick
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize("nodes", [[0, 1, 2, 3], [0, 0, 1, 2]])
def test_all_members_hold_the_same_bits_near_the_mean(cluster, codec, scale, nodes):
    arrays, weights = noise(scale), [1, 2, 0, 5]
    mean = np.average(arrays, axis=0, weights=weights)
    average(cluster.attach([[a] for a in arrays], nodes, codec=codec), weight=weights)
    assert len({array.tobytes() for array in arrays}) == 1
    assert ERROR[codec] / 20 < abs(arrays[0] - mean).max() / scale < ERROR[codec]


@pytest.mark.parametrize("codec", CODECS)
def test_every_type_goes_through_every_codec(cluster, codec):
    types = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
    given = [
        [torch.from_numpy(a).to(t).clone() for t in types] for a in noise(size=40_003)
    ]
    means = [torch.stack(same).double().mean(0) for same in zip(*given, strict=True)]
    average(cluster.attach(given, codec=codec))
    for index, mean in enumerate(means):
        assert all(torch.equal(own[index], given[0][index]) for own in given)
        assert (given[0][index] - mean).abs().max() < ERROR[codec] + 2**-7


@pytest.mark.parametrize(("codec", "ratio"), [("fp16", 2), ("bf16", 2), ("int8", 3.9)])
def test_a_codec_moves_fewer_bytes(cluster, codec, ratio):
    arrays = noise()
    average(cluster.attach([[array] for array in arrays], codec=codec))
    steps = cluster.zwerm("step", "list", "--all", "--run", cluster.run)["steps"]
    assert all(step["bytes_moved"] == step["bytes_expected"] for step in steps)
    moved = sum(step["bytes_moved"] for step in steps)
    assert 12 * arrays[0].nbytes / moved == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("dtype", "extreme"),
    [(np.float32, 3.4e38), (np.float64, -1e300), (np.float32, 1e6)],
)
def test_a_value_beyond_the_range_is_not_clipped(cluster, codec, dtype, extreme):
    arrays = [array.astype(dtype) for array in noise()]
    arrays[1][200_000] = extreme
    average(cluster.attach([[array] for array in arrays], codec=codec))
    assert len({array.tobytes() for array in arrays}) == 1
    assert arrays[0][200_000] == pytest.approx(extreme / 4, rel=ERROR[codec])


@pytest.mark.quick
@pytest.mark.parametrize("codec", CODECS)
def test_nan_is_still_named(cluster, codec):
    arrays = noise()
    arrays[2][77] = np.nan
    results = outcomes(start(cluster.attach([{"w": a} for a in arrays], codec=codec)))
    assert "n2 has NaN in its tensor w, element 77" in str(results.pop(2))
    assert [result.members for result in results] == [["n0", "n1", "n3"]] * 3


def test_the_errors_of_int8_do_not_add_up_over_rounds_or_failed_attempts(cluster):
    given = noise(size=100_000)
    arrays, total = [array.copy() for array in given], 0
    averagers = cluster.attach([[a] for a in arrays], codec="int8", min_group_size=4)
    for turn in range(50):
        for array, values in zip(arrays, given, strict=True):
            array[:] = values
        if turn % 5 == 0:
            arrays[3][-1] = np.nan
            assert all(
                isinstance(o, zwerm.NotFinite) for o in outcomes(start(averagers))
            )
            arrays[3][-1] = given[3][-1]
        average(averagers)
        total += arrays[0].astype(np.float64)
    # Without feedback, each of the 50 rounds would add the same error.
    assert abs(total - 50 * np.mean(given, axis=0)).max() < 1.2 * ERROR["int8"]


@pytest.mark.parametrize("assisted", [False, True])
def test_a_small_tensor_is_not_drowned_by_its_neighbour(cluster, assisted):
    given = [{"a": np.full(16, 500.0), "b": np.full(64, 0.5)} for _ in range(2)]
    helpers = cluster.attach([None], nodes=[3], auxiliary=True) if assisted else []
    average(cluster.attach(given, codec="int8", client=assisted) + helpers)
    np.testing.assert_allclose(given[0]["b"], 0.5, rtol=1e-6)


def test_members_must_agree_on_the_codec(cluster):
    averagers = cluster.attach([[np.ones(3)]] * 2, codec="int8")
    [odd] = cluster.attach([[np.ones(3)]], nodes=[2])
    with pytest.raises(zwerm.Mismatch, match="its codec is none, n0 and n1 have int8"):
        odd.step()
    with pytest.warns(RuntimeWarning, match="n2 cannot join"):
        assert average(averagers)[0].members == ["n0", "n1"]
