"""Tunes a few prompt vectors through a model that the cluster serves.

    zwerm serve start HuggingFaceTB/SmolLM2-135M-Instruct
    python prompt_tuning.py

Only the embeddings and the output layer run here. It is written for Llama and its kin.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import zwerm

OPPOSITES = {"hot": "cold", "big": "small", "fast": "slow", "early": "late"}
OPPOSITES |= {"dark": "light", "rich": "poor", "open": "closed", "wet": "dry"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--vectors", type=int, default=8)
    options = parser.parse_args()

    blocks = zwerm.RemoteBlocks(options.model)
    logging.set_verbosity_error()
    config = AutoConfig.from_pretrained(options.model, num_hidden_layers=0)
    ends = AutoModelForCausalLM.from_pretrained(
        options.model, config=config, dtype=torch.float32
    ).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    embed = ends.get_input_embeddings()

    def first_tokens(words: list[str]) -> torch.Tensor:
        ids = tokenizer([f" {word}" for word in words], add_special_tokens=False)
        return torch.tensor([own[0] for own in ids.input_ids])

    asked, wanted = first_tokens([*OPPOSITES]), first_tokens([*OPPOSITES.values()])
    torch.manual_seed(0)
    start = embed(torch.randint(embed.num_embeddings, (options.vectors,)))
    prompt = torch.nn.Parameter(start)
    optimizer = torch.optim.Adam([prompt], lr=0.01)
    for step in range(1, options.steps + 1):
        x = torch.cat([prompt.expand(len(asked), -1, -1), embed(asked)[:, None]], dim=1)
        logits = ends.lm_head(ends.model.norm(blocks(x)[:, -1]))
        loss = torch.nn.functional.cross_entropy(logits, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        right = int((logits.argmax(-1) == wanted).sum())
        print(f"step {step}: loss {loss.item():.3f}, {right} of {len(asked)} right")


if __name__ == "__main__":
    main()
