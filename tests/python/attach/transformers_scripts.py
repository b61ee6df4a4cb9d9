"""Scripts with transformers' and TRL's trainers. Each runs in a process of its own."""

import os
import re
from functools import partial

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import zwerm
from attach.regression import (
    BATCH,
    CLIP,
    RATE,
    RECORDS,
    Records,
    Stream,
    Trace,
    flat,
    network,
)
from harness import EXAMPLES, LIMIT

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
WORDS = ["<pad>", "<eos>", *"abcdefghijklmnop"]


class Model(torch.nn.Module):
    def __init__(self, note):
        super().__init__()
        self.net, self._note = network(), note

    def forward(self, ids):
        return {"loss": self._note(self.net, ids)}


def make(note=None, data="records", given=False, **settings):
    model = Model(note)
    settings = {
        **QUIET,
        "max_steps": 12,
        "per_device_train_batch_size": BATCH,
        "learning_rate": RATE,
        "max_grad_norm": CLIP,
        "logging_steps": 4,
        **settings,
    }
    sgd = {"lr": RATE, "momentum": 0.9}
    optimizer = {"optimizer_cls_and_kwargs": (torch.optim.SGD, sgd)}
    if given:
        optimizer = {"optimizers": (torch.optim.SGD(model.parameters(), **sgd), None)}
    table = partial(datasets.Dataset.from_dict, {"ids": range(RECORDS)})
    dataset = {
        "records": Records,
        "few": partial(Records, 24),
        "stream": Stream,
        "streamed table": lambda: table().to_iterable_dataset(num_shards=4),
    }[data]()
    arguments = transformers.TrainingArguments("out", **settings)
    return transformers.Trainer(model, arguments, train_dataset=dataset, **optimizer)


def regression(
    attach=None, faults=None, resume=None, prepared=False, scaled=False, **settings
):
    trace = Trace()

    def note(net, ids):
        rate = trainer.optimizer.param_groups[0]["lr"]
        return trace.train(net, ids, trainer.state.global_step, rate, faults or {})

    trainer = make(note, given=prepared, **settings)
    accelerator = trainer.accelerator
    if prepared:
        trainer.optimizer = accelerator.prepare(trainer.optimizer)
    if scaled:
        # What fp16=True sets up on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256)
        accelerator.native_amp = True
        accelerator.state._mixed_precision = "fp16"
    if attach is not None:
        trace.attach(trainer, attach)
    trainer.train(resume_from_checkpoint=resume)
    trace.log = trainer.state.log_history
    return trace.end(trainer.model, trainer.state.global_step)


def interrupted(error):
    """The process goes on afterwards, so only the trainer can have left the run."""
    try:
        regression({"mode": "local", "min_members": 1}, {3: error})
    except type(error):
        print("raised", flush=True)
        os.read(os.pipe()[0], 1)


def refusal(change=None, attach=None, **settings):
    trainer = make(**settings)
    try:
        if change:
            change(trainer)
        zwerm.attach(trainer, **{"run": os.environ["RUN"], **(attach or {})})
    except zwerm.InvalidArgument as error:
        return str(error)


def refusals():
    def flag(name):
        return lambda trainer: setattr(trainer, name, True)

    return {
        "mode": refusal(attach={"mode": "dilco"}),
        "time": refusal(attach={"sync_every": "5 minutes"}),
        "keyword": refusal(attach={"min_member": 2}),
        "members": refusal(attach={"min_members": 0}),
        "outer": refusal(attach={"outer_lr": 0.5}),
        "vertex": refusal(attach={"mode": "gossip", "rank": -1}),
        "clipping": refusal(attach={"max_grad_norm": 1.0}),
        "twice": refusal(lambda trainer: zwerm.attach(trainer, "other")),
        "deepspeed": refusal(flag("is_deepspeed_enabled")),
        "fsdp": refusal(flag("is_fsdp_enabled")),
        "search": refusal(auto_find_batch_size=True),
    }


def twice():
    trace = Trace()
    trainer = make(lambda net, ids: trace.train(net, ids, 0, 0, {}))
    run = os.environ["RUN"]
    zwerm.attach(trainer, run, min_members=1)
    trainer.train()
    try:
        trainer.train()
    except zwerm.Error as error:
        refused = str(error)
    second = zwerm.attach(trainer, run + "-2", min_members=1)
    trainer.train()
    return refused, second.round, len(trace.batches), trainer.args.max_grad_norm


def language(words=WORDS):
    """Returns a model, its tokenizer, and texts of letters in alphabetical order."""
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: k for k, w in enumerate(words)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    letters = WORDS[2:] * 2
    texts = [" ".join(letters[k % 16 :][: 6 + k % 7]) for k in range(112)]
    return transformers.LlamaForCausalLM(config), tokenizer, texts


def save_language_model():
    """Saves a model that knows the words of the fine-tuning example's data."""
    source = (EXAMPLES / "finetune.py").read_text()
    lists = "".join(re.findall(r"^[A-Z]+ = \[.*", source, re.MULTILINE))
    words = ["ship", "|", "to", "by", *re.findall(r'"(\w+)"', lists)]
    model, tokenizer, _ = language([*WORDS[:2], *words])
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return os.path.abspath("model")


def sft(optimizer_first=False):
    model, tokenizer, texts = language()
    data = datasets.Dataset.from_dict({"text": texts})
    settings = trl.SFTConfig(
        "out",
        **QUIET,
        max_steps=30,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        bf16=False,
    )
    early = torch.optim.AdamW(model.parameters()) if optimizer_first else None
    trainer = trl.SFTTrainer(
        model,
        settings,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        optimizers=(early, None),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    try:
        optimizer = zwerm.attach(
            trainer, os.environ["RUN"], "diloco", 5, min_members=2, timeout=LIMIT
        )
    except zwerm.InvalidArgument as error:
        return str(error)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    return before, after, optimizer.round, optimizer.total_samples, flat(trainer.model)


def grpo():
    """Returns the prompts of each generation, and the run's samples."""
    model, tokenizer, texts = language()
    generations = []

    def reward(completions, number, **_):
        generations.append(number)
        return [float(text.count("a")) for text in completions]

    settings = trl.GRPOConfig(
        "out",
        **QUIET,
        max_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=3,
        bf16=False,
    )
    data = datasets.Dataset.from_dict({"prompt": texts, "number": range(len(texts))})
    trainer = trl.GRPOTrainer(
        model, reward, settings, train_dataset=data, processing_class=tokenizer
    )
    optimizer = zwerm.attach(trainer, os.environ["RUN"], min_members=2, timeout=LIMIT)
    trainer.train()
    return generations, optimizer.total_samples
