"""Accumulates gradients over a round's steps, as a mean weighted by samples.

The mean ends up in the staging buffers. During a round of several steps it may be kept
on the parameters' device instead, so that it is copied from the GPU only once.

``Accumulator.add`` takes each batch's gradients, and ``flush`` precedes the round.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm import _gpu
from zwerm._training import cpu_parallel
from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.ranks import Ranks, is_sharded, local_shard, unsharded

_FREE_FRACTION = 0.1
"""The share of a GPU's memory that must stay free at the script's peak."""


class Accumulator:
    """The running mean of the gradients. All ranks call every method.

    ``place`` is the optimizer's ``accumulate_on``: ``auto``, ``device`` or ``host``.
    """

    def __init__(self, parameters: list[Tensor], ranks: Ranks, place: str) -> None:
        self._parameters = parameters
        self._ranks = ranks
        self._place = place
        self._on_device: list[Tensor | None] = []
        """The mean for each parameter. Empty if the mean is in the staging buffers."""
        self._allocated: dict[torch.device, int] = {}
        """Each GPU's allocated bytes just before the mean was last allocated on it."""
        self._peaks: dict[torch.device, int] = {}
        """Each GPU's peak bytes at the end of that mean's round."""
        self.samples = 0.0
        self.without_gradient = 0
        """A bit mask of the parameters that have had no gradient in this round."""

    def add(self, staging: list[Tensor], samples: float, ends_round: bool) -> None:
        """Adds the parameters' current gradients, weighted by ``samples``."""
        is_first = not self.samples
        if is_first and not ends_round and self._should_use_device():
            self._allocated = self._read_gpus(torch.cuda.memory_allocated)
            self._on_device = [self._allocate(p) for p in self._parameters]
        self.samples += samples
        share = samples / self.samples if samples else 0.0
        if self._on_device:
            for parameter, mean in zip(self._parameters, self._on_device, strict=True):
                if mean is not None:
                    _blend(
                        local_shard(mean), _gradient_shard(parameter), is_first, share
                    )
        else:
            for parameter, staged in zip_longest(self._parameters, staging):
                gradient = None if parameter.grad is None else unsharded(parameter.grad)
                if staged is not None:
                    _blend(staged, gradient, is_first, share)
            _gpu.wait(_gpu.devices_of(self._parameters))
        absent = (p.grad is None for p in self._parameters)
        without_gradient = sum(
            is_absent << index for index, is_absent in enumerate(absent)
        )
        self.without_gradient = (
            without_gradient if is_first else self.without_gradient & without_gradient
        )

    def flush(self, staging: list[Tensor]) -> None:
        """Copies the mean to the staging buffers. More batches may still be added."""
        means = (mean if mean is None else unsharded(mean) for mean in self._on_device)
        pairs = zip_longest(staging if self._on_device else (), means)
        cpu_parallel.copy_all(
            (staged, mean)
            for staged, mean in pairs
            if staged is not None and mean is not None
        )

    def reset(self) -> None:
        if self._on_device:
            self._peaks = self._read_gpus(torch.cuda.max_memory_allocated)
        self.samples = 0.0
        self._on_device = []

    def _read_gpus(
        self, gauge: Callable[[torch.device], int]
    ) -> dict[torch.device, int]:
        return {device: gauge(device) for device in _gpu.devices_of(self._parameters)}

    def _should_use_device(self) -> bool:
        if self._place != "auto":
            return self._place == "device"
        devices = _gpu.devices_of(self._parameters)
        if not devices:
            return False
        (ranks_without_room,) = self._ranks.sum_over_ranks(
            [not all(map(self._has_room, devices))]
        )
        return not ranks_without_room

    def _has_room(self, device: torch.device) -> bool:
        """Returns whether the mean fits on the GPU, on top of the script's peak."""
        free, total = torch.cuda.mem_get_info(device)
        peak = torch.cuda.max_memory_allocated(device)
        if peak == self._peaks.get(device):
            # The peak includes the mean, but not later allocations such as optimizer
            # state.
            extra = max(
                0, torch.cuda.memory_allocated(device) - self._allocated[device]
            )
        else:
            shards = (local_shard(p) for p in self._parameters if p.device == device)
            extra = sum(
                shard.numel() * accumulation_dtype(shard).itemsize for shard in shards
            )
        usable = free + torch.cuda.memory_reserved(device)
        return bool(usable - peak - extra >= _FREE_FRACTION * total)

    def _allocate(self, parameter: Tensor) -> Tensor | None:
        """Allocates a parameter's mean. If it is not sharded, only the leader does."""
        if not (self._ranks.is_leader or is_sharded(parameter)):
            return None
        return torch.empty_like(parameter, dtype=accumulation_dtype(parameter))


def _gradient_shard(parameter: Any) -> Tensor | None:
    """Returns this rank's shard of the gradient, sharded as the parameter is."""
    gradient = parameter.grad
    if gradient is not None and is_sharded(gradient):
        gradient = gradient.redistribute(placements=parameter.placements)
    return None if gradient is None else local_shard(gradient)


def _blend(mean: Tensor, gradient: Tensor | None, is_first: bool, share: float) -> None:
    """Moves ``mean`` towards ``gradient`` by the fraction ``share``.

    A mean in host memory is updated on the gradient's GPU, a chunk at a time.
    """
    if gradient is None:
        if is_first:
            mean.zero_()
        else:
            mean.mul_(1 - share)
    elif is_first:
        _gpu.start_copy(mean, gradient.to_dense())
    else:
        for kept, new in _gpu.chunks(mean, gradient.to_dense()):
            mean_on_device = kept.to(new.device, non_blocking=new.is_cuda)
            mean_on_device.lerp_(new.to(mean_on_device.dtype), share)
            if mean_on_device is not kept:
                _gpu.start_copy(kept, mean_on_device)
