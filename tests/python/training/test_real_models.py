"""A published model's weights, and the examples that ship with the package."""

import hashlib
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from averaging.steps import within_one_ulp
from harness import EXAMPLES, LIMIT
from serving.models import DISTIL, published

FINETUNE = EXAMPLES / "finetune.py"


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


def test_fine_tuning_loses_little_to_a_kill_and_a_joiner(cluster, monkeypatch):
    model = published(DISTIL)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start(node, run):
        options = ["--model", model, "--run", run, "--min-members", "2"]
        return cluster.spawn(node, FINETUNE, *options)

    def ending(scripts):
        outputs = [s.communicate(timeout=10 * LIMIT)[0].splitlines() for s in scripts]
        (lines,) = {tuple(output[-2:]) for output in outputs}
        return lines[0].split(" ", 2)[2], float(lines[1].removeprefix("loss "))

    last_members, calm = ending([start(node, "calm") for node in range(2)])
    assert last_members == "n0 n1"

    survivor, victim = (start(node, "rough") for node in range(2))
    assert [victim.stdout.readline().split()[1] for _ in range(4)][-1] == "4"
    victim.kill()
    last_members, rough = ending([survivor, start(2, "rough")])
    assert last_members == "n0 n2"
    print(f"undisturbed {calm}, disturbed {rough}")
    assert calm < 1.5, "it began above 5"
    assert abs(rough / calm - 1) < 0.03
