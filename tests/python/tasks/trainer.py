"""A trainer to launch. A file in its working folder gives it a fault, once."""

import ctypes
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import zwerm


def is_ordered(fault):
    """A fault of a member with several ranks hits the last rank."""
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    if not (is_last and Path(fault).exists()):
        return False
    Path(fault).unlink()
    return True


def wait_for_data():
    while True:
        time.sleep(0.05)


def decode_image():
    """This call keeps the interpreter's lock, and would return on any signal."""
    ctypes.PyDLL(None).pause()
    print("the native call was interrupted")


def next_batch():
    if is_ordered("raise"):
        raise ValueError(f"bad batch for {os.environ.get('TOKEN')}")
    if is_ordered("hang"):
        wait_for_data()
    if is_ordered("native"):
        decode_image()
    time.sleep(0.05)
    return torch.randn(8, 4)


def load():
    time.sleep(0.03)


def predict():
    time.sleep(0.12)


torch.set_num_threads(1)
torch.manual_seed(0)
group = None
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    group = dist.group.WORLD
model = torch.nn.Linear(4, 1)
optimizer = zwerm.Optimizer(
    torch.optim.SGD(model.parameters(), lr=0.01),
    mode=os.environ.get("MODE", "gradients"),
    min_members=int(os.environ.get("MEMBERS", "0")) or None,
    process_group=group,
)
print("joined at round", optimizer.round)
while True:
    loss = model(next_batch()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step(samples=8, loss=loss)
    print("round", optimizer.round, *sorted(optimizer.members))
    # The file has the round after which to evaluate, and the seconds that it takes.
    if Path("evaluate").exists():
        after, seconds = Path("evaluate").read_text().split()
        if optimizer.round == int(after):
            print("evaluating")
            end = time.monotonic() + float(seconds)
            while time.monotonic() < end:
                load()
                predict()
            print("evaluated")
