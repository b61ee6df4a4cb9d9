"""A served model's transformer blocks, as a torch module."""

import mmap
import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zwerm import _arguments
from zwerm._connection import Connection, Message, find_socket
from zwerm._memory import memory_file
from zwerm.errors import InvalidArgument, Timeout

Planes = dict[int, Tensor]
"""For one sequence: its rows at the start of some blocks."""


class RemoteBlocks(torch.nn.Module):
    """Blocks ``start`` up to ``end`` of a model that the cluster serves.

    It maps hidden states (batch, tokens, hidden size) to those after its last block,
    and passes gradients back to its input. The blocks' weights are frozen. Every
    sequence starts at position 0, so pad on the right.

    A lost server's part is done again on another. ``timeout`` limits each pass, in
    seconds or as a time such as ``"5m"``.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str]",
        start: int = 0,
        end: int | None = None,
        *,
        agent: "str | os.PathLike[str] | None" = None,
        timeout: float | str | timedelta | None = None,
    ) -> None:
        super().__init__()
        self.model = os.fspath(model).rstrip("/")
        self.timeout = _arguments.timeout(timeout)
        self._socket = find_socket(agent)
        connection = Connection(self._socket)
        shape = connection.ask({"type": "model", "model": self.model})["shape"]
        connection.close()
        self.hidden_size: int = shape["hidden"]
        self.context: int = shape["context"]
        self.start: int = start
        self.end: int = shape["blocks"] if end is None else end
        if not 0 <= self.start < self.end <= shape["blocks"]:
            raise InvalidArgument(
                f"{start}:{self.end} is no span of the {shape['blocks']} blocks"
                f" of {self.model}"
            )

    def __len__(self) -> int:
        return self.end - self.start

    def extra_repr(self) -> str:
        return f"{self.model!r}, {self.start}, {self.end}"

    def forward(self, hidden_states: Tensor) -> Tensor:
        shape = tuple(hidden_states.shape)
        if len(shape) != 3 or shape[2] != self.hidden_size:
            raise InvalidArgument(
                f"the hidden states are {shape}, and must be"
                f" (batch, tokens, {self.hidden_size})"
            )
        if not hidden_states.is_floating_point():
            raise InvalidArgument("the hidden states must be floating-point numbers")
        if not hidden_states.numel():
            return hidden_states.clone()
        keep = torch.is_grad_enabled() and hidden_states.requires_grad
        result: Tensor = _Through.apply(hidden_states, self, keep)
        return result

    def _pass(
        self, start: int, end: int, rows: Sequence[Tensor], **options: bool
    ) -> list[Planes]:
        """Going backward, ``rows`` has all inputs, and then their gradients."""
        request: Message = {
            "type": "pass",
            "model": self.model,
            "blocks": {"start": start, "end": end},
            "sequences": len(rows) // (2 if options["backward"] else 1),
            "tokens": len(rows[0]),
            **options,
        }
        fds = [memory_file(4 * len(rows) * rows[0].numel())]
        try:
            for place, own in zip(self._view(fds[0], rows[0]), rows, strict=True):
                place.copy_(own)
            reply = self._wait(request, fds)
            planes = iter(self._view(fds[1], rows[0]))
            return [{at: next(planes) for at in own} for own in reply["planes"]]
        finally:
            for fd in fds:
                os.close(fd)

    def _wait(self, request: Message, fds: list[int]) -> Message:
        """The reply's memory file is added to ``fds``. Leaving early ends the pass."""
        connection, began = Connection(self._socket), time.monotonic()
        try:
            reply = connection.ask(request, fds=fds[:1], passed=fds)
            while reply["type"] == "waiting":
                waited = time.monotonic() - began
                if self.timeout is not None and waited >= self.timeout:
                    raise Timeout(f"waited {waited:.1f}s for {reply['text']}")
                reply = connection.ask({"type": "await"}, passed=fds)
            return reply
        finally:
            connection.close()

    @staticmethod
    def _view(fd: int, like: Tensor) -> Tensor:
        flat = torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.float32)
        return flat.view(-1, *like.shape)


class _Through(torch.autograd.Function):
    """It keeps each hop's inputs, so that going back needs nothing of the servers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: RemoteBlocks, keep: bool) -> Tensor:
        start, end = blocks.start, blocks.end
        passed = blocks._pass(start, end, x.unbind(), backward=False, keep=keep)
        outputs = torch.stack([planes.pop(end) for planes in passed])
        ctx.blocks, ctx.passed = blocks, passed
        ctx.save_for_backward(x)
        return outputs.to(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        blocks, (x,) = ctx.blocks, ctx.saved_tensors
        inputs = [{blocks.start: x[k], **own} for k, own in enumerate(ctx.passed)]
        gradients = list(outer.unbind())
        for starts in {tuple(own) for own in inputs}:
            alike = [k for k, own in enumerate(inputs) if tuple(own) == starts]
            spans = zip(starts, [*starts[1:], blocks.end], strict=True)
            for start, end in reversed(list(spans)):
                rows = [inputs[k][start] for k in alike] + [gradients[k] for k in alike]
                passed = blocks._pass(start, end, rows, backward=True)
                for k, planes in zip(alike, passed, strict=True):
                    gradients[k] = planes[start]
        return torch.stack(gradients).to(x), None, None
