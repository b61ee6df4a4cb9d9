"""The averager: one member of one run."""

import math
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, overload

from zwerm import _arguments
from zwerm._buffers import Buffers
from zwerm._connection import Agent, Connection, Message, find_socket
from zwerm._tensors import collect
from zwerm.control import Result, StepControl, Terms
from zwerm.errors import Cancelled, Error, InvalidArgument, StepFailed, Timeout

if TYPE_CHECKING:
    from typing import Self

_MAX_GATHER = 16 << 10


class Averager:
    """Averages ``tensors`` in place with the other members of ``run``.

    ``tensors`` is a list or dict of numpy arrays or torch tensors, or a torch module.
    Integer tensors stay as they are. A group starts on reaching ``target_group_size``,
    or with none, when every attached member has stepped; it never has fewer members
    than ``min_group_size``. ``agent`` is the path of the agent's socket.

    The member stays attached until ``close()``, or the end of this object or process.
    """

    def __init__(
        self,
        tensors: Any,
        run: str,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        codec: str = "none",
        *,
        agent: "str | os.PathLike[str] | None" = None,
    ) -> None:
        if target_group_size is not None:
            target_group_size = _arguments.size("target_group_size", target_group_size)
        if not isinstance(run, str) or not isinstance(codec, str):
            raise InvalidArgument(
                f"run ({run!r}) and codec ({codec!r}) must be strings"
            )
        request: Message = {
            "type": "attach",
            "run": run,
            "target_group_size": target_group_size,
            "min_group_size": _arguments.size("min_group_size", min_group_size),
            "codec": codec,
        }
        buffers = Buffers(collect(tensors))
        self._agent = Agent(find_socket(agent))
        self._attachment = Connection(self._agent.path)
        request["tensors"] = buffers.placements
        reply = self._attachment.ask(
            request, fds=[arena.fd for arena in buffers.arenas]
        )
        buffers.find_means(reply["offsets"])

        self.run = run
        self.name: str = reply["name"]
        """The node's name, or ``n0#2`` for that node's second member of the run."""
        self._member: str = reply["member"]
        self._buffers: Buffers | None = buffers
        self._last: StepControl | None = None
        self._pid = os.getpid()

    @overload
    def step(
        self,
        weight: float = ...,
        timeout: float | None = ...,
        gather: bytes = ...,
        allow_retries: bool = ...,
        scheduled_time: float | None = ...,
        *,
        wait: Literal[True] = ...,
        require_trigger: bool = ...,
    ) -> Result: ...
    @overload
    def step(
        self,
        weight: float = ...,
        timeout: float | None = ...,
        gather: bytes = ...,
        allow_retries: bool = ...,
        scheduled_time: float | None = ...,
        *,
        wait: Literal[False],
        require_trigger: bool = ...,
    ) -> StepControl: ...
    def step(
        self,
        weight: float = 1.0,
        timeout: float | None = None,
        gather: bytes = b"",
        allow_retries: bool = True,
        scheduled_time: float | None = None,
        *,
        wait: bool = True,
        require_trigger: bool = False,
    ) -> Result | StepControl:
        """Replaces the tensors with their weighted mean over a group, or raises.

        ``timeout`` is a hard deadline in seconds. With none, the step fails after ten
        minutes without progress. ``gather`` is handed to all members with the result.
        ``scheduled_time``, by ``time.time()``, is when a group may start without those
        that are late. With ``require_trigger``, the group forms but the tensors are not
        read until ``allow_allreduce()`` or an operator's trigger.

        Ctrl-C cancels the step. If that is too late, the mean is still written whole.
        """
        weight = _arguments.not_negative("weight", weight)
        terms = _terms(timeout, gather)
        if scheduled_time is not None:
            scheduled_time = _arguments.finite("scheduled_time", scheduled_time)
        buffers = self._usable_buffers()
        try:
            with terms.silence_is_timeout():
                self._settle_last()
                if not require_trigger:
                    buffers.copy_in()
                options = {
                    "weight": weight,
                    "timeout": terms.ends and terms.ends - time.monotonic(),
                    "scheduled_in": None
                    if scheduled_time is None
                    else scheduled_time - time.time(),
                    "allow_retries": bool(allow_retries),
                    "require_trigger": bool(require_trigger),
                    "gather": list(terms.gather),
                }
                request = {"type": "start", "member": self._member, "options": options}
                status = self._agent.ask(request, terms.answer_limit())["step"]
            control = StepControl(
                self._agent, status, terms, scheduled_time, buffers, self._attachment
            )
            self._last = control
            return control.result() if wait else control
        except KeyboardInterrupt:
            with suppress(Error):
                self._abandon(terms, buffers)
            raise

    @property
    def requested(self) -> bool:
        """Whether ``zwerm allreduce --run`` has asked for a step since the last one."""
        return bool(self._state()["requested"])

    @property
    def round(self) -> int:
        """The last round that this member committed, or 0."""
        return int(self._state()["round"])

    @property
    def behind(self) -> bool:
        """Whether it could not learn how a round ended, and has had none since."""
        return bool(self._state()["behind"])

    def close(self) -> None:
        """Leaves the run. A step that is under way is cancelled."""
        if self._attachment.is_open:
            with suppress(Error):
                self._attachment.ask({"type": "detach"}, limit=2)
        self._attachment.close()
        self._agent.close()
        self._buffers = self._last = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Averager {self.name} of run {self.run!r}>"

    def _state(self) -> Message:
        state: Message = self._agent.ask({"type": "member", "member": self._member})[
            "member"
        ]
        return state

    def _usable_buffers(self) -> Buffers:
        if os.getpid() != self._pid:
            raise Error(
                "this averager belongs to another process", "make one in each process"
            )
        if self._buffers is None:
            raise Error("this averager is closed")
        return self._buffers

    def _settle_last(self) -> None:
        """Takes a result that was left lying, since the others hold that mean."""
        if self._last is None:
            return
        if not self._last.done():
            raise Error(
                f"step {self._last.id} is still under way: take one at a time",
                "call result() or cancel() on it first",
            )
        with suppress(Cancelled, Timeout, StepFailed):
            self._last.result()
        self._last = None

    def _abandon(self, terms: Terms, buffers: Buffers) -> None:
        """Ends an interrupted step, even one whose start was not yet acknowledged."""
        status = self._state()["step"]
        if status and not (self._last and self._last.id == status["id"]):
            self._last = StepControl(self._agent, status, terms, None, buffers)
        if self._last and not self._last.cancel():
            self._last.result()


def _terms(timeout: float | None, gather: bytes) -> Terms:
    if not isinstance(gather, (bytes, bytearray, memoryview)):
        raise InvalidArgument(f"gather must be bytes, not a {type(gather).__name__}")
    gather = bytes(gather)
    if len(gather) > _MAX_GATHER:
        raise InvalidArgument(
            f"gather holds {len(gather)} bytes, and may hold {_MAX_GATHER}"
        )
    if timeout is None or timeout == math.inf:
        return Terms(None, None, gather)
    timeout = _arguments.not_negative("timeout", timeout)
    return Terms(time.time() + timeout, time.monotonic() + timeout, gather)
