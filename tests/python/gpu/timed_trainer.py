"""A member with a model of 1B parameters, which times its rounds.

timed_trainer.py MODE
"""

import json
import os
import sys

import torch

import zwerm
from gpu.device import IS_GPU
from gpu.measuring import llama, seconds
from zwerm._training.digest import digest

parameters = list(llama("1b").parameters())
for parameter in parameters:
    parameter.grad = torch.rand_like(parameter)
said = {
    "parameters": sum(p.numel() for p in parameters),
    "digest_before": digest(parameters),
}
host = torch.empty(max(p.numel() for p in parameters), pin_memory=IS_GPU)


@torch.no_grad()
def there_and_back():
    """The least that a round must do: its values travel as f32."""
    for parameter in parameters:
        staged = host[: parameter.numel()].view(parameter.shape)
        staged.copy_(parameter, non_blocking=True)
        parameter.copy_(staged, non_blocking=True)


inner = torch.optim.SGD(parameters, lr=0.01)
with zwerm.Optimizer(
    inner, os.environ["RUN"], sys.argv[1], 1, timeout=120, checkpoint_every=False
) as optimizer:
    said["round"] = seconds(optimizer.step)
said["copies"] = seconds(there_and_back)
print(json.dumps(said | {"digest": digest(parameters)}))
