"""The ranks of one machine, which are one member. Without a process group there is one.

Every method is a collective: all ranks call it, in the same order.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from zwerm import _gpu
from zwerm._training import cores
from zwerm.errors import InvalidArgument

T = TypeVar("T")

_GLOO_THREAD = "pt_gloo_runloop"
_GLOO_LIMIT = 2.0


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """The values that this rank holds."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """In the unsharded layout."""
    tensor = tensor.detach()
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def _await_idle_gloo() -> None:
    """Gloo's threads free a collective's tensors after it has returned. One that does
    so while Python ends aborts the process, and torchrun then kills the other ranks,
    even one that is saving the model."""
    until = time.monotonic() + _GLOO_LIMIT
    while time.monotonic() < until:
        time.sleep(0.002)
        # Any thread may end as it is looked at.
        with suppress(FileNotFoundError, ProcessLookupError):
            threads = Path("/proc/self/task").glob("*/stat")
            if not any(f"({_GLOO_THREAD}) R" in each.read_text() for each in threads):
                return


class Ranks:
    def __init__(self, group: Any, parameters: list[Tensor]) -> None:
        if group is None and any(map(is_sharded, parameters)):
            raise InvalidArgument(
                "the parameters are sharded, and there is no process_group",
                "pass process_group=torch.distributed.group.WORLD",
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidArgument(f"process_group is {group!r}, not a ProcessGroup")
        self._group = group
        self.speaks = group is None or dist.get_rank(group) == 0
        """This rank talks to the agent, and holds what there is only one of."""
        self._first = parameters[0]
        backends = "" if group is None else dist.get_backend_config(group)
        self._has_nccl = "nccl" in backends
        self._has_only_nccl = self._has_nccl and "cpu" not in backends
        if group is not None:
            self._speaker = dist.get_global_rank(group, 0)
        if "gloo" in backends:
            atexit.unregister(_await_idle_gloo)
            atexit.register(_await_idle_gloo)

    def _device(self, carries_parameters: bool) -> torch.device:
        """For a collective. A model may be moved, and a script need not set its GPU."""
        prefers_gpu = self._has_nccl and carries_parameters and self._first.is_cuda
        if not (prefers_gpu or self._has_only_nccl):
            return torch.device("cpu")
        if self._first.is_cuda:
            return self._first.device
        # The model has not been moved yet. This is the GPU that launchers give a rank.
        by_launcher = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        chosen = torch.device("cuda", torch.cuda.current_device() or by_launcher)
        return getattr(self._group, "bound_device_id", None) or chosen

    def ask(self, call: Callable[[], T]) -> T:
        """Calls it on the first rank, and gives all ranks its result or its error."""
        if self._group is None:
            return call()
        box: list[Any] = [None, None]
        if self.speaks:
            try:
                box[0] = call()
            except Exception as error:  # noqa: BLE001
                box[1] = error
        error_here = box[1]
        device = self._device(carries_parameters=False)
        dist.broadcast_object_list(box, self._speaker, self._group, device)
        if box[1] is not None:
            raise error_here or box[1]
        result: T = box[0]
        return result

    @property
    def is_alone(self) -> bool:
        return self._group is None

    @property
    def is_dissolved(self) -> bool:
        return self._group is not None and not dist.is_initialized()

    def add_up(self, numbers: list[float]) -> list[float]:
        if self._group is None:
            return numbers
        device = self._device(carries_parameters=False)
        sums = torch.tensor(numbers, dtype=torch.float64, device=device)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def write(self, targets: Sequence[Any], values: Iterable[Tensor]) -> None:
        """Gives every rank's ``targets`` their parts of the first rank's ``values``."""
        pairs = zip_longest(targets, values)
        if self._group is None:
            cores.copy_all(pairs)
            return
        for target, value in pairs:
            local(target).copy_(self._part(target, value, target.dtype))
        _gpu.wait(_gpu.devices_of(targets))

    def add(
        self,
        targets: Sequence[Any],
        values: Iterable[Tensor],
        remainders: Sequence[Tensor | None],
    ) -> None:
        """As ``write``, but adds them. They have single precision at least.

        What a narrower target cannot hold of the sum is kept in its remainder, which is
        shaped like this rank's part, and is added the next time.
        """
        for target, value, remainder in zip_longest(targets, values, remainders):
            dtype = torch.promote_types(target.dtype, torch.float32)
            part = self._part(target, value, dtype)
            kept = [] if remainder is None else [remainder]
            for own, new, *rest in _gpu.slices(local(target), part, *kept):
                new = new.to(own.device, non_blocking=own.is_cuda)
                if rest:
                    exact = torch.add(new, rest[0].to(own.device)).add_(own)
                    own.copy_(exact)
                    rest[0].copy_(exact.sub_(own).to(rest[0].dtype))
                else:
                    own.add_(new)
        _gpu.wait(_gpu.devices_of(targets))

    def _part(self, target: Any, values: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self._group is not None:
            device = self._device(carries_parameters=True)
            full = torch.empty(target.shape, dtype=dtype, device=device)
            if self.speaks and values is not None:
                if full.is_cuda:
                    _gpu.start_copy(full, values)
                else:
                    full.copy_(values)
            dist.broadcast(full, self._speaker, self._group)
            values = full
        assert values is not None
        if is_sharded(target):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, target.device_mesh, target.placements)
        return local(values)
