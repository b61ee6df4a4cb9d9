"""Fine-tune a Hugging Face model with LoRA, across machines that come and go.

It is an ordinary transformers.Trainer script with a call of zwerm.attach. It teaches
the model a made-up format of delivery notes, so it needs no dataset. Start the same
command on any number of machines, at any time:

    pip install transformers peft accelerate
    python finetune.py
"""

import argparse
import random
import tempfile
from typing import Any

import peft
import torch
import transformers

import zwerm

COLOURS = ["red", "green", "blue", "black", "white", "yellow", "grey", "brown"]
GOODS = ["lamp", "chair", "kettle", "clock", "rug", "desk", "mirror", "shelf"]
TOWNS = ["Oslo", "Lima", "Cairo", "Delhi", "Perth", "Quebec", "Lagos", "Seoul"]
WAYS = ["rail", "road", "sea", "air"]
SYNC_EVERY = 4


def notes(tokenizer: Any, seed: int, count: int) -> list[dict[str, list[int]]]:
    pick = random.Random(seed).choice
    texts = [
        f"ship | {pick(COLOURS)} {pick(GOODS)} | to {pick(TOWNS)} | by {pick(WAYS)} |"
        for _ in range(count)
    ]
    return [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune with LoRA and DiLoCo.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--run", default="finetune")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="may be the same on all")
    parser.add_argument("--min-members", type=int)
    parser.add_argument("--output", help="a folder to save the adapter in")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)

    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            max_steps=args.rounds * SYNC_EVERY,
            per_device_train_batch_size=4,
            learning_rate=5e-3,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            seed=args.seed,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=notes(tokenizer, 1, 4096),
        )
        trainer.remove_callback(transformers.PrinterCallback)

        optimizer = zwerm.attach(
            trainer,
            args.run,
            mode="diloco",
            sync_every=SYNC_EVERY,
            outer_momentum=0.5,
            min_members=args.min_members,
        )
        optimizer.on_round(lambda number: print("round", number, *optimizer.members))

        trainer.train()
        loss = trainer.evaluate(notes(tokenizer, 0, 64))["eval_loss"]
        if args.output:
            trainer.save_model(args.output)
    print(f"loss {loss:.4f}")


if __name__ == "__main__":
    main()
