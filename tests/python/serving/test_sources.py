"""A model in a folder, and what is said when it cannot be served."""

import pytest

from harness import Cluster
from serving.models import Served, Tiny, amend, build, spell, write


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, 'the architecture "mamba" is not supported'),
        ({"quantization_config": {}}, "quantized already"),
        ({"rope_scaling": {"type": "longrope"}}, '"longrope" is not supported'),
        ({"intermediate_size": 64}, "config.json implies [64, 48]"),
        ({"num_hidden_layers": 7}, "no tensor layers.6."),
    ],
)
def test_a_model_that_cannot_be_computed_is_refused(cluster, change, words):
    tiny = Tiny(cluster)
    amend(tiny.folder / "config.json", change)
    assert words in tiny.refusal()


def test_a_file_that_is_cut_off_is_named(cluster):
    tiny = Tiny(cluster)
    file = tiny.folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "model.safetensors: it is cut off" in tiny.refusal()


def test_a_model_that_does_not_fit_says_what_it_needs(cluster):
    tiny = Tiny(cluster)
    assert "it does not fit" in tiny.refusal("--blocks", 6, "--memory", "1MB")
    assert "has only 6 blocks" in tiny.refusal("--span", "4:7")
    assert "outside the data roots" in Served(cluster, "/etc").refusal(status=4)


def test_a_prompt_beyond_the_context_is_refused(cluster):
    with Tiny(cluster, "short", build(max_position_embeddings=40)) as tiny:
        tiny.start("n1")
        message = tiny.raw(spell(range(40)), 1).error(2)
        assert "has 40 tokens, and the model's context is 40" in message
        last = tiny.raw(spell(range(30)), 100).end()[-1]
        assert (last["finish"], last["usage"]["completion_tokens"]) == ("length", 10)


def test_no_libtorch_is_named(tmp_path):
    program = tmp_path / "worker"
    with Cluster(tmp_path, 2, [f"worker.program={program}"]) as cluster:
        tiny = Tiny(cluster)
        assert "n1 has no worker" in tiny.refusal()
        program.write_text("#!/bin/sh\necho libtorch_cpu.so: not found >&2; exit 127")
        program.chmod(0o755)
        assert "libtorch_cpu.so: not found" in tiny.refusal()
        assert "libtorch_cpu.so: not found" in tiny.refusal("--devices", "cpu")


def test_a_node_with_other_weights_can_neither_serve_nor_be_the_head(cluster):
    other = build()
    other.model.layers[1].mlp.up_proj.weight[3, 4] += 1e-3
    for node, model in enumerate([build(), other, build()]):
        write(model, cluster.folder / f"data/n{node}/own")
    with Served(cluster, "{node}/own") as model:
        model.start("n0", "--span", "0:3")
        assert "not those of n0" in model.refusal("--span", "3:6")
        model.start("n2", "--span", "3:6")
        assert model.raw("w1", 3).routes() == ["n0 n2"]
        assert "n1 has other weights" in model.raw("w1", 3, via=1).error()
    with Served(cluster, "{node}/own") as model:
        model.start("n0,n1,n2", "--blocks", 3, status=1)
        model.await_spans((0, 3), (3, 6))
        assert model.raw("w1", 3).routes() == ["n0 n2"]
