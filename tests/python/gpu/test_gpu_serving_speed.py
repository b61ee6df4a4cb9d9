"""Decode, prefill and batches, beside transformers and the memory's bandwidth."""

import pytest
import torch

from gpu.device import DEVICE, IS_GPU, SERVER
from gpu.measuring import llama, median, seconds
from harness import Cluster
from serving import speeds
from serving.models import Tiny, largest_gap

PROMPT, LONG_PROMPT, TOKENS = (32, 2048, 64) if IS_GPU else (8, 300, 8)
BATCHES = [8, 32]


def read_rate():
    """Of the device's memory, in bytes a second."""
    values = torch.ones(1 << (29 if IS_GPU else 24), device=DEVICE)
    return values.nbytes / seconds(values.sum)


def rates(entrant, prompts):
    short = [prompt[:PROMPT] for prompt in prompts]
    found = {
        "decode": median(lambda: speeds.decode(entrant, short[0], TOKENS)),
        f"prefill of {LONG_PROMPT}": median(
            lambda: speeds.prefill(entrant, prompts[0])
        ),
    }
    for size in BATCHES:
        found[f"batch of {size}"] = median(
            lambda size=size: speeds.together(entrant, short[:size], TOKENS)
        )
    return found


@pytest.mark.parametrize("size", ["1b", "8b"])
def test_speed(tmp_path, figure, size):
    model = llama(size).requires_grad_(False)
    words, embedding = model.config.vocab_size, model.model.embed_tokens.weight
    prompts = torch.randint(words, (max(BATCHES), LONG_PROMPT)).tolist()
    # cuDNN plans anew for every length, which would make transformers far slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    theirs = rates(speeds.Transformers(model), prompts)
    spread = float(model(torch.tensor(prompts[:1], device=DEVICE)[:, :8]).logits.std())
    # A token reads every weight, but only one row of the embedding.
    matrices = {*model.parameters()} - {embedding} | {model.lm_head.weight}
    weights, bandwidth = sum(each.numel() for each in matrices), read_rate()
    if IS_GPU:
        # The server needs that room. The model returns for the comparisons.
        model.cpu()
        torch.cuda.empty_cache()

    answers = []
    with Cluster(tmp_path, 1) as cluster:
        tiny = Tiny(cluster, size, model, words=words)
        for dtype, name, width in [("auto", "bf16", 2), ("int8", "int8", 1)]:
            with tiny:
                tiny.start("n0", "--dtype", dtype, *SERVER)
                answers.append(tiny.decode(prompts[0][:300], 12))
                with tiny.endpoint() as url:
                    ours = rates(speeds.Endpoint(url), prompts)
                assert not cluster.findings("fast_path_off")
            for what, rate in ours.items():
                peer = "transformers, bf16", theirs[what]
                figure(f"{name}, {what}", "tokens/s", rate, *peer)
            limit = "memory bandwidth", bandwidth / (width * weights)
            figure(f"{name}, decode", "tokens/s", ours["decode"], *limit)
    model.to(DEVICE)
    for (answer, tops), share in zip(answers, (0.4, 0.8), strict=True):
        assert largest_gap(model, prompts[0][:300], answer, tops) < share * spread
