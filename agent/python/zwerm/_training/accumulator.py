"""The mean of a round's gradients so far, each batch weighed by its samples.

It ends up in the trays. While a round of several steps lasts, it may be kept beside the
parameters instead, so that it crosses from a GPU once.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm import _gpu
from zwerm._training import cores
from zwerm._training.ranks import Ranks, is_sharded, local, whole
from zwerm._training.trays import wide

_MARGIN = 0.1
"""The share of a GPU's memory that must stay free at the script's peak."""


class Accumulator:
    """All ranks call every method. ``place`` is ``auto``, ``device`` or ``host``."""

    def __init__(self, parameters: list[Tensor], ranks: Ranks, place: str) -> None:
        self._parameters, self._ranks, self._place = parameters, ranks, place
        self._beside: list[Tensor | None] = []
        self._allocated: dict[torch.device, int] = {}
        """On each GPU, as the latest round with a sum there began."""
        self._peaks: dict[torch.device, int] = {}
        """Of each GPU, as that round ended."""
        self.samples = 0.0
        self.without = 0
        """A bit for each parameter that has had no gradient."""

    def add(self, trays: list[Tensor], samples: float, ends_round: bool) -> None:
        is_first = not self.samples
        if is_first and not ends_round and self._may_stay():
            self._allocated = self._read(torch.cuda.memory_allocated)
            self._beside = [self._allocate(p) for p in self._parameters]
        self.samples += samples
        share = samples / self.samples if samples else 0.0
        if self._beside:
            for parameter, mean in zip(self._parameters, self._beside, strict=True):
                if mean is not None:
                    _blend(local(mean), _own_part(parameter), is_first, share)
        else:
            for parameter, tray in zip_longest(self._parameters, trays):
                gradient = None if parameter.grad is None else whole(parameter.grad)
                if tray is not None:
                    _blend(tray, gradient, is_first, share)
            _gpu.wait(_gpu.devices_of(self._parameters))
        absent = (p.grad is None for p in self._parameters)
        without = sum(is_absent << index for index, is_absent in enumerate(absent))
        self.without = without if is_first else self.without & without

    def flush(self, trays: list[Tensor]) -> None:
        """Makes the trays hold the mean. More batches may still be added."""
        means = (mean if mean is None else whole(mean) for mean in self._beside)
        pairs = zip_longest(trays if self._beside else (), means)
        cores.copy_all((a, b) for a, b in pairs if a is not None and b is not None)

    def reset(self) -> None:
        if self._beside:
            self._peaks = self._read(torch.cuda.max_memory_allocated)
        self.samples, self._beside = 0.0, []

    def _read(self, gauge: Callable[[torch.device], int]) -> dict[torch.device, int]:
        return {device: gauge(device) for device in _gpu.devices_of(self._parameters)}

    def _may_stay(self) -> bool:
        if self._place != "auto":
            return self._place == "device"
        devices = _gpu.devices_of(self._parameters)
        if not devices:
            return False
        (short,) = self._ranks.add_up([not all(map(self._has_room, devices))])
        return not short

    def _has_room(self, device: torch.device) -> bool:
        """By the most that the script has needed, its latest backward pass included."""
        free, total = torch.cuda.mem_get_info(device)
        peak = torch.cuda.max_memory_allocated(device)
        if peak == self._peaks.get(device):
            # It covers the sum, but not what has come since, such as optimizer state.
            more = max(0, torch.cuda.memory_allocated(device) - self._allocated[device])
        else:
            here = (local(p) for p in self._parameters if p.device == device)
            more = sum(part.numel() * wide(part).itemsize for part in here)
        usable = free + torch.cuda.memory_reserved(device)
        return bool(usable - peak - more >= _MARGIN * total)

    def _allocate(self, parameter: Tensor) -> Tensor | None:
        """Ranks that replicate a parameter have the same gradient: one keeps it."""
        if not (self._ranks.speaks or is_sharded(parameter)):
            return None
        return torch.empty_like(parameter, dtype=wide(parameter))


def _own_part(parameter: Any) -> Tensor | None:
    """Of its gradient, sharded as the parameter is."""
    gradient = parameter.grad
    if gradient is not None and is_sharded(gradient):
        gradient = gradient.redistribute(placements=parameter.placements)
    return None if gradient is None else local(gradient)


def _blend(mean: Tensor, gradient: Tensor | None, is_first: bool, share: float) -> None:
    """A mean in main memory visits the gradient's GPU, a slice at a time."""
    if gradient is None:
        mean.zero_() if is_first else mean.mul_(1 - share)
    elif is_first:
        _gpu.start_copy(mean, gradient.to_dense())
    else:
        for kept, new in _gpu.slices(mean, gradient.to_dense()):
            there = kept.to(new.device, non_blocking=new.is_cuda)
            there.lerp_(new.to(there.dtype), share)
            if there is not kept:
                _gpu.start_copy(kept, there)
