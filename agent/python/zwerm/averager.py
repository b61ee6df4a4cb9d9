"""``zwerm.Averager``: all-reduces tensors with the other members of a run.

Start at ``Averager.step``. It copies the tensors to shared memory and starts a step on
the agent. A ``StepControl`` then waits for the mean, and writes it into the tensors.
"""

import os
import threading
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, overload

from zwerm import _arguments, _failure
from zwerm._buffers import AveragingBuffers
from zwerm._connection import Message, find_socket
from zwerm._member import Member
from zwerm._step_spec import StepSpec
from zwerm.control import Result, StepControl
from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self

_MAX_GATHER_BYTES = 16 << 10
_INTERRUPT_SECONDS = 1.0
"""How long Ctrl-C waits for the agent to say whether the cancel came in time."""


class Averager:
    """Averages ``tensors`` in place with the other members of ``run``.

    ``tensors`` is a list or dict of numpy arrays or torch tensors, or a torch module.
    Integer tensors stay as they are. A group starts on reaching ``target_group_size``,
    or with none, when every attached member has stepped; it never has fewer members
    than ``min_group_size``. ``agent`` is the path of the agent's socket.

    ``codec`` is ``none``, ``fp16``, ``bf16`` or ``int8``. A ``client`` accepts no
    connections and reduces nothing. An ``auxiliary`` has ``None`` for tensors, and each
    of its steps reduces for one group. ``bandwidth``, such as ``"200Mbit"``, stands in
    for the measurement of this node's link.

    The member stays attached until ``close()``, or the end of this object or process.
    If its agent is restarted, it attaches again by itself.
    """

    def __init__(
        self,
        tensors: Any,
        run: str | None = None,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        codec: str = "none",
        *,
        agent: "str | os.PathLike[str] | None" = None,
        client: bool = False,
        auxiliary: bool = False,
        bandwidth: str | None = None,
    ) -> None:
        if target_group_size is not None:
            target_group_size = _arguments.positive_int(
                "target_group_size", target_group_size
            )
        run = _arguments.run_name(run)
        _arguments.check_names(run, codec, bandwidth)
        if auxiliary and (client or tensors is not None):
            raise InvalidArgument(
                "an auxiliary member only reduces: "
                "its tensors must be None, and it cannot be a client"
            )
        request: Message = {
            "run": run,
            "target_group_size": target_group_size,
            "min_group_size": _arguments.positive_int("min_group_size", min_group_size),
            "codec": codec,
            "role": "auxiliary" if auxiliary else "client" if client else "full",
            "bandwidth": bandwidth,
        }
        self._member: Member | None = Member(
            find_socket(agent), request, AveragingBuffers([] if auxiliary else tensors)
        )
        self.run = run
        self.name = self._member.name
        """The node's name, or ``n0#2`` for that node's second member of the run."""
        self._last: StepControl | None = None
        self._starting = threading.Lock()

    @overload
    def step(
        self,
        weight: float = ...,
        timeout: float | str | timedelta | None = ...,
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
        timeout: float | str | timedelta | None = ...,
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
        timeout: float | str | timedelta | None = None,
        gather: bytes = b"",
        allow_retries: bool = True,
        scheduled_time: float | None = None,
        *,
        wait: bool = True,
        require_trigger: bool = False,
    ) -> Result | StepControl:
        """Replaces the tensors with their weighted mean over a group, or raises.

        ``timeout`` is a hard deadline, in seconds or such as ``"5m"``. With none, the
        step fails after ten minutes without progress. ``gather`` is handed to all
        members with the result. ``scheduled_time``, by ``time.time()``, is when a group
        may start without those that are late. With ``require_trigger``, the group forms
        but the tensors are not read until ``allow_allreduce()`` or an operator's
        trigger.

        Ctrl-C cancels the step. If that is too late, the mean is still written whole.
        """
        weight = _arguments.not_negative("weight", weight)
        spec = _step_spec(timeout, gather)
        if scheduled_time is not None:
            scheduled_time = _arguments.finite("scheduled_time", scheduled_time)
        member = self._open_member()
        options: Message = {
            "weight": weight,
            "allow_retries": bool(allow_retries),
            "require_trigger": bool(require_trigger),
        }
        was_requested = False
        try:
            with self._starting, spec.silence_is_timeout():
                self._finish_last_step(member, spec)
                if not require_trigger:
                    member.buffers.copy_in()
                member.number_next_step()
                was_requested = True
                status = spec.start(member, options, scheduled_time)
                self.name = member.name
                control = StepControl(
                    member.agent, status, spec, scheduled_time, member
                )
                self._last = control
            return control.result() if wait else control
        except KeyboardInterrupt:
            if was_requested:
                self._interrupt(member, spec)
            raise
        except BaseException:
            # The caller gets an error, so the agent must not continue the step.
            if was_requested and not (self._last and self._last._has_ended()):
                self._last = None
                member.abandon()
            elif was_requested and self._last and self._last._holds_mean():
                # The caller never got the control, and so cannot take the mean.
                self._last = None
                member.behind = True
            raise

    @property
    def requested(self) -> bool:
        """Whether ``zwerm allreduce --run`` has asked for a step since the last one."""
        return bool(self._open_member().state()["requested"])

    @property
    def round(self) -> int:
        """The last round that this member committed, or 0."""
        return int(self._open_member().state()["round"])

    @property
    def behind(self) -> bool:
        """Whether the others may hold the mean of a round that this member missed."""
        member = self._open_member()
        state = member.state()
        missed = self._last is None and state["round"] > member.round
        return bool(
            state["behind"] or state["missed_rounds"] or member.behind or missed
        )

    def close(self) -> None:
        """Leaves the run. A step that is under way is cancelled."""
        if self._member:
            self._member.close()
        self._member = None
        self._last = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        with _failure.leaving_block(error):
            self.close()

    def __repr__(self) -> str:
        return f"<Averager {self.name} of run {self.run!r}>"

    def _open_member(self) -> Member:
        """Returns the member. Raises if it is closed, or belongs to another process."""
        if self._member is None:
            raise Error("this averager is closed")
        if os.getpid() != self._member.pid:
            raise Error("this averager belongs to another process", "make one in each")
        return self._member

    def _finish_last_step(self, member: Member, spec: StepSpec) -> None:
        """Makes sure that no earlier step still uses the buffers."""
        if self._last:
            self._last._release_buffers(spec.answer_limit())
            self._last = None
        member.await_abandoned_step(spec.answer_limit())

    def _interrupt(self, member: Member, spec: StepSpec) -> None:
        """Cancels the step, or takes its mean if that is too late."""
        member.abandon()
        last, self._last = self._last, None
        if last and last._has_ended():
            with suppress(Error):
                last.result()
            return
        with suppress(Error):
            if status := member.await_abandoned_step(_INTERRUPT_SECONDS):
                StepControl(member.agent, status, spec, None, member).result()


def _step_spec(timeout: float | str | timedelta | None, gather: bytes) -> StepSpec:
    if not isinstance(gather, (bytes, bytearray, memoryview)):
        raise InvalidArgument(f"gather must be bytes, not a {type(gather).__name__}")
    gather = bytes(gather)
    if len(gather) > _MAX_GATHER_BYTES:
        raise InvalidArgument(
            f"gather holds {len(gather)} bytes, and may hold {_MAX_GATHER_BYTES}"
        )
    return StepSpec.within(_arguments.timeout(timeout), gather)
