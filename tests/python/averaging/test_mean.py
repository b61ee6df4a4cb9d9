"""What ends up in the tensors."""

import numpy as np
import pytest
import torch

import zwerm
from averaging.steps import average, within_one_ulp

pytestmark = pytest.mark.quick


WEIGHTS = [1.0, 2.5, 0.25, 7.0]


@pytest.mark.parametrize("size", [1, 1000, 1_000_003])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64]
)
def test_all_get_the_same_bits_of_the_weighted_mean(cluster, dtype, size):
    # Of one sign for f64, where the reference itself would lose digits to cancellation.
    draw = torch.rand if dtype == torch.float64 else torch.randn
    tensors = [draw(size, dtype=torch.float64).to(dtype) for _ in WEIGHTS]
    total = sum(
        np.longdouble(w) * t.double().numpy()
        for w, t in zip(WEIGHTS, tensors, strict=True)
    )
    exact = torch.from_numpy((total / sum(WEIGHTS)).astype(np.float64))
    results = average(cluster.attach([[tensor] for tensor in tensors]), weight=WEIGHTS)
    assert all(result.members == ["n0", "n1", "n2", "n3"] for result in results)
    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    assert within_one_ulp(tensors[0], exact)


def test_every_kind_of_array_is_updated_in_place_and_integers_stay(cluster):
    def tensors(k):
        shared = zwerm.empty((300, 300), "float32")
        shared_torch = zwerm.empty(70_001, torch.bfloat16)
        shared[:], shared_torch[:] = k, k
        items = {
            "strided": np.full((200, 600), k, np.float32)[:, ::3],
            "big-endian": np.full(5, k, ">f8"),
            "odd halves": np.full(3, k, np.float16),
            "scalar": np.array(k, np.float32),
            "nothing": torch.zeros(0, 4),
            "transposed": torch.full((30, 7), float(k)).T,
            "parameter": torch.nn.Parameter(torch.full((9,), float(k))),
            "shared": shared,
            "shared torch": shared_torch,
            "counter": np.array([k]),
        }
        return items if k else dict(reversed(items.items()))

    members = [tensors(0), tensors(3)]
    average(cluster.attach(members))
    for k, member in zip([0, 3], members, strict=True):
        assert member.pop("counter") == k
        assert all((tensor == 1.5).all() for tensor in member.values())
    assert (members[1]["strided"].base[:, 1::3] == 3).all()


def test_a_transposed_view_is_averaged_by_position_not_by_memory(cluster):
    plain = np.arange(6, dtype=np.float32).reshape(2, 3)
    turned = np.asfortranarray(plain + 2)
    average(cluster.attach([[plain], [turned]]))
    assert plain.tolist() == turned.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_module_shares_its_parameters_and_float_buffers(cluster):
    def model(batches):
        net = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        )
        net[2].weight = net[0].weight
        for _ in range(batches):
            net(torch.randn(8, 4))
        return net

    a, b = model(1), model(3)
    expected = {
        k: (v.double() + b.state_dict()[k]) / 2 for k, v in a.state_dict().items()
    }
    average(cluster.attach([a, b]))
    for name, value in b.state_dict().items():
        assert (
            value == 3
            if "batches" in name
            else torch.equal(value, expected[name].float())
        )


def test_tensors_that_a_module_has_replaced_are_the_ones_averaged(cluster):
    models = [torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)]
    averagers = cluster.attach(models)
    models[0].running_mean = models[0].running_mean + 4
    models[1].bias = torch.nn.Parameter(torch.full((2,), 6.0))
    average(averagers)
    assert all(
        m.running_mean.tolist() + m.bias.tolist() == [2, 2, 3, 3] for m in models
    )


def test_weight_zero_receives_the_mean_whatever_it_holds(cluster):
    arrays = [np.full(50_000, value, np.float32) for value in (2, np.nan, 4)]
    average(cluster.attach([[array] for array in arrays]), weight=[1, 0, 1])
    assert all((array == 3).all() for array in arrays)


def test_members_of_one_agent_have_names_of_their_own_and_gather(cluster):
    arrays = [np.full(300_000, k, np.float32) for k in range(3)]
    averagers = cluster.attach([[array] for array in arrays], nodes=[0, 0, 1])
    for number in (1, 2):
        results = average(averagers, gather=[b"", bytes(range(256)), b"c" * 16384])
        gathered = {"n0": b"", "n0#2": bytes(range(256)), "n1": b"c" * 16384}
        assert all((r.gathered, r.round) == (gathered, number) for r in results)
    assert all((array == 1).all() for array in arrays)


def test_a_target_splits_a_run_into_groups(cluster):
    arrays = [np.full(4, 2.0**k) for k in range(4)]
    results = average(
        cluster.attach([[array] for array in arrays], target_group_size=2)
    )
    for array, result in zip(arrays, results, strict=True):
        assert len(result.members) == 2
        assert (array == sum(2.0 ** int(name[1]) for name in result.members) / 2).all()


def test_shared_arrays_are_read_where_they_lie(cluster):
    arrays = [zwerm.empty(1000), zwerm.empty(1000)]
    arrays[1][:] = 8
    averagers = cluster.attach([[array] for array in arrays])
    average(averagers)
    assert (arrays[0] == 4).all()
    assert not any(averagers[1]._member.buffers.arenas[1][:]), "the array was copied"
