"""``zwerm.attach`` on the trainers of transformers, TRL and Lightning."""

import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file

from attach.regression import (
    BATCH,
    RATE,
    assert_distinct,
    assert_learned,
    assert_near,
    assert_on_schedule,
    by_one_process,
)
from harness import LIMIT, golden, until
from harness.forks import Forks, Script, await_file, command, results

transformers = Script("attach.transformers_scripts")
lightning = Script("attach.lightning_scripts")
BOTH = pytest.mark.parametrize("library", [transformers, lightning], ids=repr)
STOCK = Path(__file__).with_name("stock_trainer.py")
TWO = {"min_members": 2}
MODES = ["gradients", "local", "diloco", "gossip"]


@pytest.fixture
def forks(cluster, tmp_path):
    with Forks(cluster, tmp_path) as forks:
        yield forks


def schedule(library, steps):
    """The learning rate at each step."""
    if library is transformers:
        return lambda step: RATE * (1 - step / steps)
    return lambda step: RATE * 0.9**step


def accumulating(library, batches):
    if library is transformers:
        return {"gradient_accumulation_steps": batches}
    return {"accumulate_grad_batches": batches}


def saving(library, every):
    if library is transformers:
        return {"save_strategy": "steps", "save_steps": every}
    return {"save_every": every}


def checkpoint(library, folder, step):
    name = f"checkpoint-{step}" if library is transformers else f"step={step}.ckpt"
    return str(folder / "out" / name)


def saved_weights(library, path):
    if library is transformers:
        tensors = load_file(f"{path}/model.safetensors")
    else:
        tensors = torch.load(path)["state_dict"]
    names = [f"net.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]
    return torch.cat([tensors[name].flatten() for name in names]).tolist()


def records(trace, since_round):
    return list(itertools.chain(*trace.batches[trace.rounds[since_round][1] :]))


def test_importing_zwerm_imports_no_torch():
    source = "import sys, zwerm; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_stock_script_on_three_nodes_outlives_a_kill_as_one_process_would_train(
    forks, cluster
):
    """A member that gained nothing from the others would end as ``single`` does."""

    def alone(node, batch_size):
        lines = STOCK.read_text().splitlines(keepends=True)
        stock = [line for line in lines if "zwerm" not in line]
        assert len(lines) - len(stock) == 2
        path = forks.folder(0).with_name(f"stock-{batch_size}.py")
        path.write_text("".join(stock))
        return forks.start(node, command, words=[path, batch_size])

    def start(node):
        return forks.start(node, command, words=[STOCK, 8])

    def rounds():
        return max(member["round"] for member in cluster.members().values())

    single, reference = (r["loss"] for r in results([alone(3, 8), alone(3, 3 * 8)]))
    *survivors, victim = (start(node) for node in range(3))
    until(lambda: len(cluster.members()) == 3 and rounds() >= 8)
    victim.kill()
    last = rounds()
    until(lambda: rounds() >= last + 2)
    restarted = start(2)
    losses = [names["loss"] for names in results([*survivors, restarted])]

    print(f"one process {reference}, with one member's batch {single}, run {losses}")
    assert 10 < restarted.output().count("'loss'") <= 300 - 8 * 5
    assert max(losses) < 1.03 * reference < single / 1.03
    assert len(set(losses)) == 1


@pytest.mark.quick
@BOTH
def test_gradients_mode_is_one_process_on_all_the_batches(forks, cluster, library):
    """Micro-batches are not steps, and the mean is what is clipped."""
    settings = {"max_steps": 8, **accumulating(library, 3)}
    traces = forks.run(2, library.regression, attach=TWO, **settings)
    expected = by_one_process(traces, 3, schedule(library, 8))
    for trace in traces:
        assert_near(trace.weights, expected)
        assert (trace.step, len(trace.batches)) == (8, 24)
        assert trace.rounds[8] == (["n0", "n1"], 24)
        assert trace.total_samples == 2 * 24 * BATCH


@BOTH
def test_steps_that_share_a_round_are_one_step_of_the_schedule(forks, library):
    """It takes more epochs than the trainer has planned."""
    length = {"max_steps": 6} if library is transformers else {"max_epochs": 1}
    steps = 6 if library is transformers else 10
    attach = {**TWO, "sync_every": 3}
    traces = forks.run(2, library.regression, attach=attach, data="few", **length)
    assert (traces[0].step, len(traces[0].batches)) == (steps, 3 * steps)
    assert_near(traces[0].weights, by_one_process(traces, 3, schedule(library, steps)))


def test_an_optimizer_that_accelerate_has_prepared_counts_no_micro_batches(forks):
    traces = forks.run(
        2,
        transformers.regression,
        attach=TWO,
        prepared=True,
        gradient_accumulation_steps=2,
        **saving(transformers, 6),
    )
    assert_near(
        traces[0].weights, by_one_process(traces, 2, schedule(transformers, 12))
    )
    saved = torch.load(checkpoint(transformers, forks.folder(0), 6) + "/optimizer.pt")
    assert saved["zwerm"]["round"] == 6


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        (transformers, {}),
        (transformers, {"train_sampling_strategy": "sequential"}),
        (transformers, {"data": "stream"}),
        (transformers, {"data": "streamed table"}),
        (lightning, {}),
        (lightning, {"data": "stream", "old_name": True}),
    ],
    ids=repr,
)
def test_the_same_command_trains_on_other_data_and_noise(forks, library, settings):
    attach = {"mode": "local", "sync_every": 3, "min_members": 3}
    traces = forks.run(3, library.regression, attach=attach, max_steps=15, **settings)
    assert_distinct(*(trace.batches for trace in traces))
    assert_distinct(*(trace.noise for trace in traces))
    # A loader is a batch or two ahead, so a place counts from the round after.
    assert_distinct(*(records(trace, since_round=2) for trace in traces))


def test_members_with_data_of_their_own_keep_all_of_it(forks):
    attach = {**TWO, "distinct_data": False}
    for trace in forks.run(2, transformers.regression, attach=attach, data="stream"):
        assert list(itertools.chain(*trace.batches)) == list(range(12 * BATCH))


@BOTH
@pytest.mark.parametrize("mode", MODES)
def test_a_restarted_member_takes_up_the_runs_place(forks, library, mode):
    """It resumes from a checkpoint of its own, which the run has long left behind."""
    attach = {**TWO, "mode": mode, "sync_every": 1 if mode == "gradients" else 2}
    if mode == "diloco":
        attach["outer_momentum"] = 0.3
    data = "stream" if mode == "local" else "records"
    settings = {"attach": attach, "data": data, "max_steps": 30, **saving(library, 4)}
    start = partial(forks.start, function=library.regression, **settings)
    # Gossip goes on without a neighbour, so the survivor is held until that is back.
    hold = {14: partial(await_file, forks.folder(1) / "back")}
    survivor = start(0, faults=hold if mode == "gossip" else {})
    assert start(1, faults={13: "kill"}).wait() == -SIGKILL
    stale = checkpoint(library, forks.folder(1), 4)
    restarted = start(1, resume=stale, faults={0: (forks.folder(1) / "back").touch})
    first, second = results([survivor, restarted])

    assert first.step == second.step == 30
    assert len(second.batches) <= 20
    for trace in (first, second):
        assert_on_schedule(trace, schedule(library, 30))
        assert_learned(trace)
    if mode != "gossip":
        assert second.rates[0][0] >= 12
        assert first.weights == second.weights
    killed = torch.load(forks.folder(1) / "killed.pt")
    assert_distinct(first.batches, killed, second.batches)
    assert_distinct(first.noise, second.noise)


@BOTH
def test_a_run_resumes_from_the_trainers_checkpoint_at_its_round(
    forks, cluster, library
):
    attach = {**TWO, "mode": "diloco", "sync_every": 2}
    settings = {"attach": attach, "max_steps": 12, **saving(library, 6)}
    before = forks.run(2, library.regression, **settings)
    cluster.run += "-resumed"
    path = checkpoint(library, forks.folder(0), 6)
    after = forks.run(2, library.regression, resume=path, **settings)
    for trace in after:
        assert (min(trace.rounds), trace.rates[0][0], len(trace.batches)) == (4, 6, 6)
        assert (trace.step, trace.total_samples) == (12, 2 * 12 * BATCH)
        assert_on_schedule(trace, schedule(library, 12))
    assert_distinct(*(trace.noise for trace in after))
    assert_distinct(*(trace.batches[:6] for trace in before + after))


def test_a_run_goes_on_from_a_checkpoint_that_was_made_without_zwerm(forks):
    [alone] = forks.run(1, transformers.regression, **saving(transformers, 8))
    path = checkpoint(transformers, forks.folder(0), 8)
    for trace in forks.run(2, transformers.regression, attach=TWO, resume=path):
        assert [step for step, _ in trace.rates] == [8, 9, 10, 11]
        assert trace.log[-2]["learning_rate"] == alone.log[-2]["learning_rate"]
        assert_distinct(
            itertools.chain(*alone.batches[:8]), records(trace, since_round=2)
        )
        assert_on_schedule(trace, schedule(transformers, 12))


def test_resuming_from_the_last_checkpoint_trains_no_further(forks, cluster):
    settings = {"attach": {"min_members": 1}, **saving(transformers, 12)}
    [before] = forks.run(1, transformers.regression, **settings)
    cluster.run += "-resumed"
    [after] = forks.run(1, transformers.regression, resume=True, **settings)
    assert (after.step, after.weights) == (12, before.weights)


@BOTH
def test_all_keep_and_save_the_runs_final_model(forks, library):
    """The last steps are no whole period, so only closing shares them."""
    attach = {**TWO, "mode": "diloco", "sync_every": 4}
    settings = {"attach": attach, "max_steps": 10, **saving(library, 5)}
    traces = forks.run(2, library.regression, **settings)
    for node, trace in enumerate(traces):
        path = checkpoint(library, forks.folder(node), 10)
        assert saved_weights(library, path) == trace.weights
    assert traces[0].weights == traces[1].weights
    assert traces[0].total_samples == 2 * 10 * BATCH


def test_a_slow_member_saves_and_logs_by_the_runs_steps(forks):
    """Rounds carry it past steps, and its logged loss is the mean of its own."""
    settings = {"max_steps": 24, "logging_steps": 8, **saving(transformers, 8)}
    fast, slow = results(
        [
            forks.start(
                node,
                transformers.regression,
                attach={**TWO, "mode": "local", "sync_every": every},
                **settings,
            )
            for node, every in enumerate([6, 2])
        ]
    )
    assert (len(fast.batches), len(slow.batches), slow.step) == (24, 8, 24)
    assert_on_schedule(slow, schedule(transformers, 24))
    saved = {path.name for path in (forks.folder(1) / "out").iterdir()}
    assert saved == {f"checkpoint-{step}" for step in (12, 18, 24)}
    losses = slow.losses
    means = [sum(part) / len(part) for part in (losses[:4], losses[4:6], losses[6:])]
    logged = [entry["loss"] for entry in slow.log if "loss" in entry]
    assert logged == pytest.approx(means, rel=1e-3)
    assert slow.log[-1]["train_loss"] == pytest.approx(sum(losses) / 8, rel=1e-3)


@BOTH
def test_the_console_gets_the_loss_of_a_whole_step(forks, cluster, library):
    forks.start(
        0,
        library.regression,
        attach={"min_members": 1, "mode": "local"},
        faults=dict.fromkeys(range(100_000), "constant"),
        max_steps=100_000,
        **accumulating(library, 5),
    )
    shown = until(lambda: [r["loss"] for r in cluster.training()["runs"] if r["loss"]])
    assert shown == [pytest.approx(2.5)]


@BOTH
def test_an_overflow_under_a_gradient_scaler_holds_up_no_round(forks, library):
    start = partial(
        forks.start, function=library.regression, attach=TWO, scaled=True, max_steps=20
    )
    one, other = results([start(0, faults={3: "overflow"}), start(1)])
    assert len(one.batches) == len(other.batches) == one.step == 20
    assert one.total_samples == (2 * 20 - 1) * BATCH
    assert one.weights == other.weights
    assert_on_schedule(one, schedule(library, 20))
    assert_learned(one, by=0.8)


def test_gradients_that_are_never_finite_end_the_training(forks):
    faults = dict.fromkeys(range(1000), "overflow")
    attach = {"mode": "local", "min_members": 1}
    fork = forks.start(0, transformers.regression, attach=attach, faults=faults)
    assert fork.wait() == 1
    assert "n0 has had no finite gradients for 100 steps" in fork.output()


@BOTH
def test_the_ranks_of_ddp_are_one_member(forks, library):
    settings = {"attach": TWO, "max_steps": 8, **accumulating(library, 2)}
    ranks = forks.start_ranks(0, 2, library.regression, **settings)
    traces = results([*ranks, forks.start(1, library.regression, **settings)])
    expected = by_one_process(traces, 2, schedule(library, 8))
    for trace in traces:
        assert_near(trace.weights, expected)
        assert trace.rounds[8][0] == ["n0", "n1"]
        assert trace.total_samples == 3 * 16 * BATCH
    assert_distinct(*(trace.batches for trace in traces))


@BOTH
@pytest.mark.parametrize(
    ("error", "event"),
    [(RuntimeError(), "its trainer is gone"), (KeyboardInterrupt(), "was closed")],
    ids=["exception", "interrupt"],
)
def test_an_error_leaves_as_a_with_block_does(forks, cluster, library, error, event):
    fork = forks.start(0, library.interrupted, error=error)
    until(lambda: "raised" in fork.output())
    [text] = until(
        lambda: [t for t in cluster.events("member_detached") if cluster.run in t]
    )
    assert event in text
    assert fork.process.is_alive()


def test_a_trainer_that_has_left_trains_again_only_when_attached_again(forks):
    [(refused, rounds, batches, clipping)] = forks.run(1, transformers.twice)
    assert "call zwerm.attach again" in refused
    assert (rounds, batches, clipping) == (12, 24, 0.2)


def test_what_cannot_work_is_refused_by_name(forks):
    started = [
        forks.start(0, library.refusals) for library in (transformers, lightning)
    ]
    said = {k: v for refusals in results(started) for k, v in refusals.items()}
    expected = {
        "mode": "mode is 'dilco'",
        "time": "sync_every is '5 minutes'",
        "keyword": "no argument 'min_member'",
        "members": "min_members is 0",
        "outer": "are for mode 'diloco'",
        "vertex": "rank is -1",
        "clipping": "uses the trainer's max_grad_norm",
        "twice": "attached already",
        "deepspeed": "does not support DeepSpeed",
        "fsdp": "does not support FSDP",
        "search": "does not support auto_find_batch_size",
        "spawn": "does not support ddp_spawn",
        "parallel": "does not support ModelParallelStrategy",
        "endless": "max_steps=",
        "module": "not a LightningModule",
    }
    for case, words in expected.items():
        assert words in (said[case] or ""), case


def test_trl_trains_lora(forks):
    one, other = forks.run(2, transformers.sft)
    before, after, rounds, samples, weights = one
    assert after < before / 2
    assert (rounds, samples) == (6, 2 * 30 * 8)
    assert weights == other[-1]


def test_an_optimizer_from_before_peft_is_refused_with_the_line_to_change(forks):
    [said] = forks.run(1, transformers.sft, optimizer_first=True)
    assert "lora_A" in said
    assert "optimizer_cls_and_kwargs=(torch.optim.AdamW" in said


def test_grpo_keeps_a_prompts_completions_on_one_member(forks):
    (one, samples), (other, _) = forks.run(2, transformers.grpo)
    for prompts in one + other:
        assert prompts == [prompts[0]] * 4 + [prompts[4]] * 4
    assert_distinct(*(set(prompts) for prompts in one[2:] + other[2:]))
    assert (len(one), samples) == (4, 2 * 4 * 8)


def test_a_lightning_joiner_takes_up_the_runs_epoch_and_its_scheduler(forks):
    attach = {**TWO, "mode": "local", "sync_every": 3}
    settings = {"attach": attach, "data": "few", "interval": "epoch", "max_epochs": 5}
    start = partial(forks.start, function=lightning.regression, **settings)
    survivor = start(0)
    assert start(1, faults={25: "kill"}).wait() == -SIGKILL
    first, second = results([survivor, start(1)])
    assert (first.step, second.step, second.rates[0][0]) == (50, 50, 24)
    for trace in (first, second):
        assert trace.epochs == [step // 10 for step, _ in trace.rates]
        assert_on_schedule(trace, lambda step: RATE * 0.9 ** (step // 10))


@pytest.mark.parametrize("mode", ["gradients", "local"])
def test_lightning_with_two_optimizers(forks, mode):
    attach = {**TWO, "mode": mode, "sync_every": 1 if mode == "gradients" else 2}
    settings = {"attach": attach, "interval": None, "data": "few", "max_epochs": 3}
    start = partial(forks.start, function=lightning.regression, **settings)
    survivor = start(0)
    assert start(1, faults={2 * 12: "kill"}).wait() == -SIGKILL
    first, second = results([survivor, start(1)])
    assert (first.step, second.step, len(first.batches)) == (60, 60, 60)
    assert first.weights == second.weights
    assert_learned(first)
    # Alone, the second optimizer's forward pass comes after the first one's step.
    pairs = zip(first.losses[2::2], first.losses[3::2], strict=True)
    assert {before != after for before, after in pairs} == {mode == "local"}


def test_the_released_example_runs_unchanged(forks, cluster):
    [folder] = forks.run(1, transformers.save_language_model)
    words = [golden.FOLDER / "finetune-1.py", "--model", folder, "--run", cluster.run]
    started = [
        forks.start(k, command, words=[*words, "--seed", k, "--min-members", 2])
        for k in range(2)
    ]
    results(started)
    [ending] = {tuple(fork.output().splitlines()[-2:]) for fork in started}
    assert ending[0] == "round 12 n0 n1"
    assert float(ending[1].removeprefix("loss ")) < 2.5, "a guess scores 3.5"


def test_torchrun_runs_a_stock_script_as_one_member(cluster, tmp_path):
    script = tmp_path / "short.py"
    source = STOCK.read_text().replace("max_steps=300", "max_steps=10")
    source = source.replace("outer_momentum=0.5", "min_members=1")
    script.write_text(source.replace('"out"', repr(str(tmp_path))))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    job = cluster.spawn(
        0, *launch, *rendezvous, "--local-addr", "127.0.0.1", script, "8"
    )
    job.communicate(timeout=3 * LIMIT)
    assert job.returncode == 0
    saved = torch.load(tmp_path / "checkpoint-10/optimizer.pt")["zwerm"]
    assert saved["samples"] == 2 * 8 * 10
    assert sum(cluster.run in text for text in cluster.events("member_attached")) == 1
