"""Fine-tune a Hugging Face model with LoRA, across machines that come and go.

It is an ordinary transformers.Trainer script. It teaches the model a made-up format of
delivery notes, so it needs no dataset. Start it on any number of machines, at any time:

    pip install transformers peft accelerate
    python finetune.py --seed $RANDOM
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


def notes(tokenizer: Any, seed: int, count: int) -> list[dict[str, list[int]]]:
    pick = random.Random(seed).choice
    texts = [
        f"ship | {pick(COLOURS)} {pick(GOODS)} | to {pick(TOWNS)} | by {pick(WAYS)} |"
        for _ in range(count)
    ]
    return [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]


class WithTheRun(transformers.TrainerCallback):
    """Ends by the run's round, which a joiner shares, not by this member's steps."""

    def __init__(self, optimizer: zwerm.Optimizer, rounds: int) -> None:
        self.optimizer, self.rounds = optimizer, rounds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = self.optimizer.round >= self.rounds

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.optimizer.report(loss=given["logs"].get("loss"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune with LoRA and DiLoCo.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--run", default="finetune")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="one for each member")
    parser.add_argument("--min-members", type=int)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    data = notes(tokenizer, 1 + args.seed, 4096)

    # The others wait for this member from here on, so the slow set-up comes first.
    inner = torch.optim.AdamW(model.parameters(), lr=5e-3)
    optimizer = zwerm.Optimizer(
        inner,
        args.run,
        mode="diloco",
        sync_every=4,
        outer_momentum=0.5,
        min_members=args.min_members,
    )
    # A schedule that goes by the run's round is at the right place in a joiner too.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: 1 - optimizer.round / args.rounds
    )
    optimizer.on_round(lambda number: print("round", number, *optimizer.members))

    with optimizer, tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=4,
            num_train_epochs=1000,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            seed=args.seed,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=data,
            optimizers=(optimizer, schedule),
            callbacks=[WithTheRun(optimizer, args.rounds)],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        loss = trainer.evaluate(notes(tokenizer, 0, 64))["eval_loss"]
    print(f"loss {loss:.4f}")


if __name__ == "__main__":
    main()
