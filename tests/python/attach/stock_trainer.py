"""A Trainer script with two lines added. Its argument is the batch size.

The language is a random Markov chain with thousands of transitions, so the held-out
loss depends on how many distinct samples have been trained on.
"""

import os
import sys

import torch
import transformers

import zwerm

VOCABULARY, LENGTH = 128, 16
transformers.set_seed(0)
transitions = (3 * torch.randn(VOCABULARY, VOCABULARY)).softmax(1)
columns = [torch.randint(VOCABULARY, (8000, 1))]
while len(columns) < LENGTH:
    columns.append(transitions[columns[-1][:, 0]].multinomial(1))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.cat(columns, 1)]

config = transformers.GPT2Config(
    vocab_size=VOCABULARY,
    n_positions=LENGTH,
    n_embd=64,
    n_layer=1,
    n_head=2,
    tie_word_embeddings=False,
)
settings = transformers.TrainingArguments(
    os.path.abspath("out"),
    max_steps=300,
    per_device_train_batch_size=int(sys.argv[1]),
    per_device_eval_batch_size=400,
    learning_rate=5e-3,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=True,
    report_to=[],
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), settings, train_dataset=texts[800:]
)
zwerm.attach(trainer, os.environ["RUN"], "diloco", 5, outer_momentum=0.5)
trainer.train()
loss = trainer.evaluate(texts[:800])["eval_loss"]
