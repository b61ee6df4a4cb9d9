"""Lets the processes of one member, such as its DDP or FSDP2 ranks, act as one.

Start at ``Ranks.from_leader``: the first rank decides or asks the agent, and all ranks
get the answer. ``copy_from_leader`` and ``add_from_leader`` do the same for tensors.

Those and ``sum_over_ranks`` are collectives: all ranks must call them, in the same
order. Without a process group there is one rank, and nothing is sent.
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
from zwerm._training import cpu_parallel
from zwerm.errors import InvalidArgument

T = TypeVar("T")

_GLOO_THREAD = "pt_gloo_runloop"
_GLOO_IDLE_WAIT_SECONDS = 2.0


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a ``DTensor``, as under FSDP2."""
    return hasattr(tensor, "to_local")


def local_shard(tensor: Any) -> Tensor:
    """Returns the values that this rank holds."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def unsharded(tensor: Any) -> Tensor:
    """Returns the full tensor. For a sharded one this is a collective."""
    tensor = tensor.detach()
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def _await_idle_gloo() -> None:
    """Waits at exit until Gloo's threads are idle.

    Those threads free a collective's tensors after the collective has returned. Doing
    so while Python exits aborts the process. torchrun then kills the other ranks, even
    a rank that is saving the model.
    """
    until = time.monotonic() + _GLOO_IDLE_WAIT_SECONDS
    while time.monotonic() < until:
        time.sleep(0.002)
        # Any thread may end as it is looked at.
        with suppress(FileNotFoundError, ProcessLookupError):
            threads = Path("/proc/self/task").glob("*/stat")
            if not any(f"({_GLOO_THREAD}) R" in each.read_text() for each in threads):
                return


class Ranks:
    """The process group of one member. Its first rank is the leader."""

    def __init__(self, group: Any, parameters: list[Tensor]) -> None:
        if group is None and any(map(is_sharded, parameters)):
            raise InvalidArgument(
                "the parameters are sharded, and there is no process_group",
                "pass process_group=torch.distributed.group.WORLD",
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidArgument(f"process_group is {group!r}, not a ProcessGroup")
        self._group = group
        self.is_leader = group is None or dist.get_rank(group) == 0
        """The leader talks to the agent, and holds the host copies of the state."""
        self._first_parameter = parameters[0]
        backends = "" if group is None else dist.get_backend_config(group)
        self._has_nccl = "nccl" in backends
        self._has_only_nccl = self._has_nccl and "cpu" not in backends
        if group is not None:
            self._leader_rank = dist.get_global_rank(group, 0)
        if "gloo" in backends:
            atexit.unregister(_await_idle_gloo)
            atexit.register(_await_idle_gloo)

    def _device(self, carries_parameters: bool) -> torch.device:
        """Returns the device for a collective.

        It is chosen for each call, since the script may move the model, and need not
        call ``torch.cuda.set_device``.
        """
        prefers_gpu = (
            self._has_nccl and carries_parameters and self._first_parameter.is_cuda
        )
        if not (prefers_gpu or self._has_only_nccl):
            return torch.device("cpu")
        if self._first_parameter.is_cuda:
            return self._first_parameter.device
        # The model has not been moved yet. This is the GPU that launchers give a rank.
        by_launcher = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        chosen = torch.device("cuda", torch.cuda.current_device() or by_launcher)
        return getattr(self._group, "bound_device_id", None) or chosen

    def from_leader(self, call: Callable[[], T]) -> T:
        """Runs ``call`` on the leader, and gives all ranks its result or its error."""
        if self._group is None:
            return call()
        returned: Any = None
        error_here = None
        if self.is_leader:
            try:
                returned = call()
            except Exception as raised:  # noqa: BLE001
                error_here = raised
        message: list[Any] = [returned, error_here]
        device = self._device(carries_parameters=False)
        dist.broadcast_object_list(message, self._leader_rank, self._group, device)
        result: T
        result, error = message
        if error is not None:
            # The leader raises its original, which has the traceback.
            raise error_here or error
        return result

    @property
    def is_alone(self) -> bool:
        return self._group is None

    @property
    def is_dissolved(self) -> bool:
        """Whether the script has destroyed the process group."""
        return self._group is not None and not dist.is_initialized()

    def sum_over_ranks(self, numbers: list[float]) -> list[float]:
        """Sums each number over all ranks."""
        if self._group is None:
            return numbers
        device = self._device(carries_parameters=False)
        sums = torch.tensor(numbers, dtype=torch.float64, device=device)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def copy_from_leader(
        self, targets: Sequence[Any], values: Iterable[Tensor]
    ) -> None:
        """Copies the leader's ``values`` into every rank's shard of ``targets``."""
        pairs = zip_longest(targets, values)
        if self._group is None:
            cpu_parallel.copy_all(pairs)
            return
        for target, value in pairs:
            local_shard(target).copy_(self._scatter(target, value, target.dtype))
        _gpu.wait(_gpu.devices_of(targets))

    def add_from_leader(
        self,
        targets: Sequence[Any],
        values: Iterable[Tensor],
        remainders: Sequence[Tensor | None],
    ) -> None:
        """Adds the leader's ``values`` to ``targets``, in at least single precision.

        The rounding error of a 16-bit target is kept in its remainder, which is shaped
        like this rank's shard, and is added the next time.
        """
        for target, value, remainder in zip_longest(targets, values, remainders):
            dtype = torch.promote_types(target.dtype, torch.float32)
            part = self._scatter(target, value, dtype)
            if remainder is None:
                for shard, update in _gpu.chunks(local_shard(target), part):
                    shard.add_(update.to(shard.device, non_blocking=shard.is_cuda))
                continue
            for shard, update, error in _gpu.chunks(
                local_shard(target), part, remainder
            ):
                update = update.to(shard.device, non_blocking=shard.is_cuda)
                exact = torch.add(update, error.to(shard.device)).add_(shard)
                shard.copy_(exact)
                error.copy_(exact.sub_(shard).to(error.dtype))
        _gpu.wait(_gpu.devices_of(targets))

    def _scatter(
        self, target: Any, values: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns this rank's shard of the leader's ``values``."""
        if self._group is not None:
            device = self._device(carries_parameters=True)
            full = torch.empty(target.shape, dtype=dtype, device=device)
            if self.is_leader and values is not None:
                if full.is_cuda:
                    _gpu.start_copy(full, values)
                else:
                    full.copy_(values)
            dist.broadcast(full, self._leader_rank, self._group)
            values = full
        assert values is not None
        if is_sharded(target):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, target.device_mesh, target.placements)
        return local_shard(values)
