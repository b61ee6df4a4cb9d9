"""The ranks of one machine, which are one member. Without a process group there is one.

Every method is a collective: all ranks call it, in the same order.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from zwerm.errors import InvalidArgument

T = TypeVar("T")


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
        self._device = torch.device("cpu")
        if group is not None:
            self._speaker = dist.get_global_rank(group, 0)
            backend = str(dist.get_backend(group))
            if "nccl" in backend and (parameters[0].is_cuda or "gloo" not in backend):
                self._device = torch.device("cuda", torch.cuda.current_device())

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
        dist.broadcast_object_list(box, self._speaker, self._group)
        if box[1] is not None:
            raise error_here or box[1]
        result: T = box[0]
        return result

    def add_up(self, numbers: list[float]) -> list[float]:
        if self._group is None:
            return numbers
        sums = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def write(self, target: Any, values: Tensor | None) -> None:
        """Gives every rank's ``target`` its part of the first rank's ``values``."""
        local(target).copy_(self._part(target, values, target.dtype))

    def add(self, target: Any, values: Tensor | None) -> None:
        """As ``write``, but adds them. They have single precision at least."""
        part = self._part(
            target, values, torch.promote_types(target.dtype, torch.float32)
        )
        local(target).add_(part.to(local(target).device))

    def _part(self, target: Any, values: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self._group is not None:
            full = torch.empty(target.shape, dtype=dtype, device=self._device)
            if self.speaks and values is not None:
                full.copy_(values)
            dist.broadcast(full, self._speaker, self._group)
            values = full
        assert values is not None
        if is_sharded(target):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, target.device_mesh, target.placements)
        return local(values)
