"""Bad input gets an error that names the cause, and changes no tensor."""

import numpy as np
import pytest
import torch

import zwerm
from averaging.steps import average, outcomes, start
from harness import LIMIT

pytestmark = pytest.mark.quick


def filled(count, size=40_000):
    return [np.full(size, k, np.float32) for k in range(count)]


def test_the_odd_one_out_is_refused_and_the_rest_are_told_and_go_on(cluster):
    arrays, odd = filled(3), np.full((200, 200), 9, np.float32)
    averagers = cluster.attach([[np.ones(2), array] for array in [*arrays, odd]])
    difference = (
        r"n3 cannot .* tensor 1 is f32\[200, 200\], n0, n1 and n2 have f32\[40000\]"
    )
    with pytest.raises(zwerm.Mismatch, match=difference):
        averagers[3].step(timeout=LIMIT)
    with pytest.warns(RuntimeWarning, match=difference):
        average(averagers[:3])
    assert len(average(averagers[:3])[0].members) == 3
    assert (odd == 9).all() and (arrays[0] == 1).all()


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"w": np.ones(4, np.float16)}, ["f16[4]", "f32[4]"]),
        ({"v": np.ones(4, np.float32)}, ["tensor v", "tensor w"]),
        ({"w": np.ones(4, np.float32), "x": np.ones(1)}, ["tensor x"]),
    ],
)
def test_two_that_differ_are_both_told_how(cluster, theirs, words):
    ours = {"w": np.zeros(4, np.float32)}
    for error in outcomes(start(cluster.attach([ours, theirs]))):
        assert isinstance(error, zwerm.Mismatch)
        assert all(word in str(error) for word in [*words, "n0", "n1"]), error
    assert not ours["w"].any()


def test_a_refusal_that_leaves_too_few_ends_the_wait_of_the_rest(cluster):
    members = [[np.ones(3)], [np.ones(3)], [np.ones(4)]]
    for error in outcomes(start(cluster.attach(members, min_group_size=3))):
        assert isinstance(error, zwerm.Mismatch) and error.member == "n2"


@pytest.mark.parametrize("size", [10, 40_000])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_member_that_is_not_finite_is_named_and_left_out(cluster, value, word, size):
    arrays = filled(3, size)
    arrays[1][-1] = value
    first, error, last = outcomes(
        start(cluster.attach([{"w": array} for array in arrays]))
    )
    assert isinstance(error, zwerm.NotFinite)
    assert f"n1 has {word} in its tensor w, element {size - 1}" in str(error)
    assert first.members == last.members == ["n0", "n2"]
    assert (arrays[0] == 1).all() and (arrays[1][:-1] == 1).all()
    findings = cluster.zwerm("why")["findings"]
    assert [f["nodes"] for f in findings if f["run"] == cluster.run] == [["n1"]]


def test_nan_that_leaves_too_few_fails_all(cluster):
    arrays = filled(2)
    arrays[1][0] = np.nan
    errors = outcomes(start(cluster.attach([[array] for array in arrays])))
    assert all(
        isinstance(error, zwerm.NotFinite) and error.member == "n1" for error in errors
    )
    assert not arrays[0].any()


def test_all_weights_zero_is_no_mean(cluster):
    arrays = filled(3)
    for error in outcomes(
        start(cluster.attach([[array] for array in arrays]), weight=0)
    ):
        assert isinstance(error, zwerm.StepFailed) and "all weights are 0" in str(error)
    assert [array[0] for array in arrays] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight": -1}, "weight is -1, and must not be negative"),
        ({"weight": float("nan")}, "weight is nan"),
        ({"weight": "3"}, "weight is '3'"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": "soon"}, "a time is written like"),
        ({"scheduled_time": float("inf")}, "scheduled_time is inf"),
        ({"gather": "text"}, "gather must be bytes"),
        ({"gather": bytes(20_000)}, "may hold 16384"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_argument_starts_no_step(cluster, options, words):
    [averager] = cluster.attach([filled(1)], min_group_size=1)
    with pytest.raises(zwerm.InvalidArgument, match=words):
        averager.step(**options)
    assert averager.step().round == 1


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        ([np.arange(3)], {}, "no floating-point values"),
        ([], {}, "no floating-point values"),
        ([[1.0]], {}, "tensor 0 is a list"),
        ({"z": np.ones(1, complex)}, {}, "tensor z is complex128"),
        ([np.frombuffer(bytes(8))], {}, "read-only"),
        ([torch.ones(1).expand(5)], {}, "broadcast"),
        ([torch.ones(2).to_sparse()], {}, "sparse"),
        (filled(1), {"codec": "zip"}, 'no codec "zip"'),
        (
            filled(1),
            {"target_group_size": 2, "min_group_size": 3},
            "target_group_size is 2",
        ),
        (filled(1), {"min_group_size": 0}, "min_group_size is 0"),
        (filled(1), {"run": "a\x1b[2J"}, "not a run name"),
    ],
)
def test_what_cannot_be_averaged_is_refused_at_once(cluster, tensors, options, words):
    with pytest.raises(zwerm.InvalidArgument, match=words):
        zwerm.Averager(tensors, **{"run": "r", "agent": cluster.socket(0), **options})


def test_a_model_converted_after_attaching_is_noticed(cluster):
    model = torch.nn.Linear(2, 2)
    [averager] = cluster.attach([model])
    model.half()
    with pytest.raises(zwerm.InvalidArgument, match=r"is now torch\.float16"):
        averager.step()


def test_no_agent_at_the_socket(tmp_path, monkeypatch):
    monkeypatch.setenv("ZWERM_AGENT", str(tmp_path / "none.sock"))
    with pytest.raises(zwerm.AgentUnavailable, match=r"no agent at .*none\.sock"):
        zwerm.Averager(filled(1), "r")


def test_a_closed_averager_leaves_its_run(cluster):
    averagers = cluster.attach([[array] for array in filled(3)])
    averagers[0].close()
    with pytest.raises(zwerm.Error, match="closed"):
        averagers[0].step()
    assert average(averagers[1:])[0].members == ["n1", "n2"]


def test_a_package_of_another_version_is_refused_clearly(cluster, monkeypatch):
    monkeypatch.setattr("zwerm._connection.PROTOCOL", 1)
    with pytest.raises(ValueError, match=r"speaks protocol 2, not 1\n.*release"):
        cluster.attach([[np.zeros(1)]])
