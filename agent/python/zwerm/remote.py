"""``zwerm.RemoteBlocks``: a served model's transformer blocks, as a torch module.

Each forward or backward pass is one request to the local agent, which routes it through
the model's servers. Tensors travel to and from the agent in memory files.
"""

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
from zwerm._shared_memory import memory_file
from zwerm.errors import InvalidArgument, Timeout

Activations = dict[int, Tensor]
"""One sequence's hidden states, by the number of the block that they enter."""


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
        """Runs the hidden states through the blocks, on the cluster's servers."""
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
        keep_inputs = torch.is_grad_enabled() and hidden_states.requires_grad
        result: Tensor = _RemoteFunction.apply(hidden_states, self, keep_inputs)
        return result

    def _run_blocks(
        self, start: int, end: int, rows: Sequence[Tensor], **options: bool
    ) -> list[Activations]:
        """Runs a forward or backward pass through blocks ``start`` to ``end``.

        ``rows`` has a tensor for each sequence. For a backward pass it has all inputs,
        followed by the gradients of all outputs.
        """
        request: Message = {
            "type": "pass",
            "model": self.model,
            "blocks": {"start": start, "end": end},
            "sequences": len(rows) // (2 if options["backward"] else 1),
            "tokens": len(rows[0]),
            **options,
        }
        # The file of float32 inputs. `_send_and_wait` appends the file of results.
        fds = [memory_file(4 * len(rows) * rows[0].numel())]
        try:
            for place, own in zip(self._view(fds[0], rows[0]), rows, strict=True):
                place.copy_(own)
            reply = self._send_and_wait(request, fds)
            activations = iter(self._view(fds[1], rows[0]))
            return [
                {block: next(activations) for block in blocks}
                for blocks in reply["planes"]
            ]
        finally:
            for fd in fds:
                os.close(fd)

    def _send_and_wait(self, request: Message, fds: list[int]) -> Message:
        """Sends the request, and waits for its reply, whose file is added to ``fds``.

        Closing the connection early cancels the pass.
        """
        connection = Connection(self._socket)
        began = time.monotonic()
        try:
            reply = connection.ask(request, fds=fds[:1], received_fds=fds)
            while reply["type"] == "waiting":
                waited = time.monotonic() - began
                if self.timeout is not None and waited >= self.timeout:
                    raise Timeout(f"waited {waited:.1f}s for {reply['text']}")
                reply = connection.ask({"type": "await"}, received_fds=fds)
            return reply
        finally:
            connection.close()

    @staticmethod
    def _view(fd: int, like: Tensor) -> Tensor:
        flat = torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.float32)
        return flat.view(-1, *like.shape)


class _RemoteFunction(torch.autograd.Function):
    """The autograd function of ``RemoteBlocks``.

    The forward pass saves each server's inputs here, and the backward pass sends them
    again. So servers keep no state between the two.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: RemoteBlocks, keep_inputs: bool) -> Tensor:
        start = blocks.start
        end = blocks.end
        saved = blocks._run_blocks(
            start, end, x.unbind(), backward=False, keep=keep_inputs
        )
        outputs = torch.stack([activations.pop(end) for activations in saved])
        ctx.blocks = blocks
        ctx.block_inputs = saved
        ctx.save_for_backward(x)
        return outputs.to(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        blocks = ctx.blocks
        (x,) = ctx.saved_tensors
        inputs = [{blocks.start: x[k], **own} for k, own in enumerate(ctx.block_inputs)]
        gradients = list(grad_output.unbind())
        # Sequences may have taken different routes. Each route is one batch.
        for starts in {tuple(own) for own in inputs}:
            same_route = [k for k, own in enumerate(inputs) if tuple(own) == starts]
            spans = zip(starts, [*starts[1:], blocks.end], strict=True)
            for start, end in reversed(list(spans)):
                rows = [inputs[k][start] for k in same_route] + [
                    gradients[k] for k in same_route
                ]
                saved = blocks._run_blocks(start, end, rows, backward=True)
                for k, activations in zip(same_route, saved, strict=True):
                    gradients[k] = activations[start]
        return torch.stack(gradients).to(x), None, None
