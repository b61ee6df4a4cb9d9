"""``zwerm train save`` and ``train list --all``: a run's model and its loss history."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness import until
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    flat,
    model,
    together,
    toy_trainers,
)
from zwerm._training.export import has_frozen_base
from zwerm._training.model import Model

TOKENS = torch.arange(24).view(2, 12)


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def train_to_the_end(cluster, nets, **options):
    def optimizer(node):
        trained = [p for p in nets[node].parameters() if p.requires_grad]
        inner = torch.optim.AdamW(trained, lr=0.05)
        return cluster.optimizer(node, inner, model=nets[node], **options)

    optimizers = [optimizer(node) for node in range(len(nets))]

    def train(node):
        with optimizers[node]:
            for _ in range(5):
                nets[node](TOKENS + node, labels=TOKENS + node).loss.backward()
                optimizers[node].step()
                optimizers[node].zero_grad()

    together(train, range(len(nets)))


def logits(net):
    return net.eval()(TOKENS).logits


@pytest.mark.parametrize("kind", ["tied", "bf16", "partly frozen"])
def test_from_pretrained_loads_the_model_of_a_run_that_has_ended(
    cluster, tmp_path, kind
):
    nets = [llama(tie_word_embeddings=kind == "tied") for _ in range(2)]
    for net in nets:
        net.to(torch.bfloat16 if kind == "bf16" else torch.float32)
        net.model.layers[0].requires_grad_(kind != "partly frozen")
    before = logits(nets[0])
    train_to_the_end(cluster, nets, mode="diloco", sync_every=2)
    saved = cluster.zwerm("train", "save", cluster.run, tmp_path / "model")
    assert saved["round"] == 3
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values()), report
    assert loaded.dtype == nets[0].dtype
    torch.testing.assert_close(
        loaded.state_dict(), nets[1].state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(logits(loaded), before)


def test_lora_is_saved_as_an_adapter_without_its_base(cluster, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def adapted():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2))

    nets = [adapted() for _ in range(2)]
    train_to_the_end(cluster, nets)
    cluster.zwerm("train", "save", cluster.run, tmp_path / "model")
    assert all(
        "lora" in name for name in load_file(tmp_path / "model/model.safetensors")
    )
    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        loaded = loader.from_pretrained(tmp_path / "model")
        assert torch.equal(logits(loaded), logits(nets[0]))
    assert not torch.equal(logits(nets[0]), logits(llama()))


def test_an_adapter_that_is_computed_is_still_kept(cluster, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    net = peft.get_peft_model(llama(), config)
    with pytest.warns(RuntimeWarning, match="weights alone"):
        train_to_the_end(cluster, [net], min_members=1)
    assert cluster.zwerm("train", "save", cluster.run, tmp_path)["round"] == 5
    [(name, value)] = load_file(tmp_path / "model.safetensors").items()
    assert torch.equal(value, net.state_dict()[name])


@pytest.mark.parametrize(
    ("trained", "frozen", "is_base"),
    [
        (1, 2**28, False),
        (1, 2**28 + 1, True),
        (2**26, 2**29, False),
        (2**26, 2**29 + 1, True),
    ],
)
def test_frozen_weights_are_a_base_beyond_both_limits(trained, frozen, is_base):
    net = torch.nn.ParameterList([torch.empty(trained), torch.empty(0)])
    net[1] = torch.nn.Parameter(torch.empty(frozen, device="meta"), requires_grad=False)
    assert has_frozen_base(Model({"": net}, torch.optim.SGD([net[0]]), {})) == is_base


@pytest.mark.quick
def test_a_live_run_gives_its_shared_model_and_goes_on(cluster, tmp_path):
    members = toy_trainers(cluster, 2, inner=adam, mode="diloco", sync_every=20)
    with Background(members) as training:
        number = training.round_of(members)
        saved = cluster.zwerm("train", "save", cluster.run, tmp_path)
        training.round_of(members)
    assert saved["round"] >= number
    assert saved["files"] == ["model.safetensors"]
    loaded = model(9)
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    weights = flat(loaded)
    assert torch.equal(weights, members[0].rounds[saved["round"]][1][: len(weights)])


def test_a_model_is_saved_on_a_node_and_replaces_another_only_if_asked(
    cluster, tmp_path
):
    with (member := ToyTrainer(cluster, 0, min_members=1)).optimizer:
        member.train_to(2)
    save = ["train", "save", cluster.run, "models/a b", "--node", "n3"]
    saved = cluster.zwerm(*save)
    weights = load_file(f"{saved['dir']}/model.safetensors")
    torch.testing.assert_close(weights, dict(member.net.state_dict()), rtol=0, atol=0)
    assert "holds a model already" in cluster.text(*save, status=1)
    cluster.zwerm(*save, "--yes")
    outside = cluster.text(*save[:3], tmp_path, *save[4:], status=4)
    assert "outside the data roots" in outside

    cluster.zwerm(*save[:3], tmp_path, via=2)
    assert "--yes" in cluster.text(*save[:3], tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_what_cannot_be_saved_says_why(cluster, tmp_path):
    save = ["train", "save", cluster.run, tmp_path / "model"]
    assert "no node that is up keeps a checkpoint" in cluster.text(*save, status=1)
    ToyTrainer(cluster, 0, mode="gossip")
    until(cluster.members)
    assert "no shared model" in cluster.text(*save, status=1)
    assert not (tmp_path / "model").exists()


def test_a_run_that_has_ended_keeps_its_loss_history_through_restarts(own_cluster):
    class Falling(ToyTrainer):
        def step(self, size):
            self.steps += 1
            self.optimizer.step(samples=size, loss=1 + 1 / self.steps)

    members = [Falling(own_cluster, k, mode="local", sync_every=5) for k in range(2)]
    together(lambda m: (m.train_to(20, pause=0.03), m.optimizer.close()), members)
    until(lambda: not own_cluster.training()["runs"])
    for node in range(4):
        own_cluster.kill(node, 15)
    own_cluster.revive()
    [run] = own_cluster.zwerm("train", "list", "--all")["runs"]
    assert (run["state"], run["round"], run["members"]) == ("ended", 20, [])
    losses = [point["loss"] for point in run["history"] if point["loss"]]
    assert 1 < run["loss"] == losses[-1] < 1.02 < losses[0]
    text = own_cluster.text("train", "list", "--all")
    assert "ended" in text
    assert "final" in text
