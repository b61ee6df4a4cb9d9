"""A published model's weights, and the example that ships with the package."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from harness import LIMIT
from test_mean import within_one_ulp

EXAMPLE = Path(__file__).parents[2] / "agent/python/examples/digits.py"


def test_four_perturbed_copies_of_smollm2_become_one_file(own_cluster):
    try:
        weights = load_file(
            hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
        )
    except OSError as error:
        pytest.skip(
            f"SmolLM2-135M cannot be downloaded, so it was not averaged: {error}"
        )
    data = own_cluster.folder / "data"
    for k in range(4):
        torch.manual_seed(k)
        copy = {name: w + 0.02 * torch.randn_like(w) for name, w in weights.items()}
        save_file(
            copy, data / f"n{k}.safetensors", {"format": "pt", "note": "perturbed"}
        )

    own_cluster.zwerm(
        "allreduce", "--file", "{node}.safetensors", "--out", "mean/{node}"
    )

    outputs = [data / f"mean/n{k}" for k in range(4)]
    assert len({hashlib.sha256(path.read_bytes()).digest() for path in outputs}) == 1
    copies, mean = (
        [load_file(data / f"n{k}.safetensors") for k in range(4)],
        load_file(outputs[0]),
    )
    assert mean.keys() == weights.keys()
    for name, tensor in mean.items():
        assert (tensor.dtype, tensor.shape) == (
            weights[name].dtype,
            weights[name].shape,
        )
        assert within_one_ulp(
            tensor, sum(copy[name].double() for copy in copies) / 4
        ), name
    shutil.rmtree(data)


def test_the_example_learns_all_digits_from_shards_that_each_lack_most(cluster):
    assert EXAMPLE.read_text().count("# zwerm\n") <= 5
    scripts = [cluster.spawn(k, EXAMPLE, "--shard", str(k)) for k in range(4)]
    accuracies = {
        script.communicate(timeout=5 * LIMIT)[0].split()[-1] for script in scripts
    }
    assert len(accuracies) == 1
    assert float(accuracies.pop()) > 0.94
