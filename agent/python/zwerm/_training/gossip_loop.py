"""Drives a member's steps and rounds in gossip mode. All ranks call every method.

Start at ``GossipLoop.step``. A round goes through ``sync`` and ``_mix``.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from zwerm._connection import Message
from zwerm._interrupts import interrupts_deferred
from zwerm._sharing.buffer_pool import BufferPool
from zwerm._sharing.instruction import Instruction
from zwerm._sharing.session import SharingSession
from zwerm._step_spec import StepSpec
from zwerm._training.buffers import MixedBuffers
from zwerm._training.components import Components
from zwerm._training.layout import layout
from zwerm._training.modes.base import GradientConsumer
from zwerm._training.modes.gossip import Gossip
from zwerm._training.options import Cadence
from zwerm._training.outage import NO_PROGRESS_SECONDS, Outage
from zwerm._training.replica import Replica
from zwerm._training.reporter import Reporter
from zwerm._training.round_timer import RoundTimer
from zwerm._training.rounds import Round, RoundMetadata
from zwerm.errors import AgentUnavailable, Cancelled


class GossipLoop:
    """Steps alone, and mixes the parameters with the neighbours' in each round.

    Making one joins the run. ``Optimizer`` calls the same methods on ``AllReduceLoop``.
    """

    def __init__(
        self,
        components: Components,
        buffers: MixedBuffers,
        path: str,
        request: Message,
        cadence: Cadence,
        timeout: float | None,
    ) -> None:
        self.replica = Replica(components, "gossip", Gossip(components), buffers)
        self.callbacks: list[Callable[[int], object]] = []
        self._ranks = components.ranks
        self._parameters = components.parameters
        self._timer = RoundTimer(cadence)
        self._reporter = Reporter()
        self._timeout = timeout
        self._members: int = request["min_members"] or 1

        def open_session() -> str:
            model = components.model
            buffer_pool = BufferPool(
                layout(model, model.names, buffers.exchanged(), widens=False)
            )
            buffer_pool.pin_for(components.parameters)
            self._session = SharingSession(
                path, {**request, "trains": True}, buffer_pool
            )
            return self._session.name

        self.name = self._ranks.from_leader(open_session)

    def check_start(self) -> bool:
        """Returns true: a joiner adopts a neighbour's weights in its first round."""
        return True

    def restore(self, saved: Any) -> None:
        with interrupts_deferred():
            self.replica.restore(saved)
        if self._ranks.is_leader:
            self._timer.restore(saved.get("zwerm", {}))
            self._session.rounds = max(self._session.rounds, self.replica.round)

    def save_timer(self, into: dict[str, Any], with_local: bool) -> None:
        if self._ranks.is_leader:
            into.update(self._timer.save(with_local))

    def record_not_finite(self) -> None:
        """No-op: gossip has no round metadata in which to tell the others."""

    def report(self, loss: float | None) -> None:
        if self._ranks.is_leader:
            self._report(0, loss)

    def close(self) -> None:
        if self._ranks.is_leader:
            self._session.close()

    def step(
        self,
        samples: float,
        loss: float | None,
        consume_gradients: GradientConsumer | None,
    ) -> None:
        """Counts a step, uses its gradients, and has a round if one is due."""

        def count_step() -> bool:
            self._timer.count_step(samples, consume_gradients is not None)
            reply = self._report(samples, loss)
            self._members = max(1, reply.get("members", self._members))
            return reply.get("requested") or self._timer.is_due(self._members)

        is_due = self._ranks.from_leader(count_step)
        if consume_gradients:
            with interrupts_deferred():
                consume_gradients(samples, is_due)
        if is_due:
            self.sync()
        self._timer.mark_compute_start()

    def sync(self) -> None:
        """Has a round. If an operator cancels it, the work is kept for the next one."""
        try:
            with ExitStack() as stack:
                if self._ranks.is_leader:
                    stack.enter_context(self._session.step())
                self._mix(StepSpec.within(self._timeout))
        except Cancelled:
            self._timer.restart(keep=True)
            return
        self._timer.restart(keep=False)
        for callback in self.callbacks:
            callback(self.replica.round)

    def _mix(self, spec: StepSpec) -> None:
        """Follows the agent's instructions until the neighbours' update is applied."""
        is_leader = self._ranks.is_leader
        outage = Outage()

        def ask_agent() -> tuple[Instruction, float]:
            return self._next_instruction(spec, outage), self._timer.samples

        while True:
            instruction, samples = self._ranks.from_leader(ask_agent)
            if instruction.kind == "take":
                break
            if instruction.kind == "load":
                self._stage(instruction)
        used = (edge["member"] for edge in instruction.edges if edge["state"] == "used")
        metadata = dict.fromkeys(sorted([self.name, *used]), RoundMetadata())
        metadata[self.name] = RoundMetadata(samples=samples)
        sums = (
            self._session.buffer_pool.sums if is_leader and instruction.has_sum else []
        )
        with interrupts_deferred():
            number = max(self.replica.round + 1, instruction.round)
            self.replica.apply_means(Round(number, str(number), metadata), sums)
            if is_leader:
                self._session.confirm_applied(instruction)

    def _stage(self, load: Instruction) -> None:
        """Copies the parameters and buffers into the slot that the agent names."""
        if self._ranks.is_leader:
            buffer_pool = self._session.buffer_pool
            buffer_pool.pin_for(self._parameters)
            self.replica.set_staging(buffer_pool.take_slot(load.slot, load.held_slots))
        self.replica.stage()
        if self._ranks.is_leader:
            self._session.confirm_loaded(load, None)

    def _next_instruction(self, spec: StepSpec, outage: Outage) -> Instruction:
        """Returns the next instruction, or ``wait`` during a short agent outage."""
        try:
            instruction = self._session.next_instruction(spec)
        except AgentUnavailable as error:
            outage.record(error)
            is_too_long = (
                spec.deadline is None and outage.seconds() > NO_PROGRESS_SECONDS
            )
            if spec.is_overdue() or is_too_long:
                raise
            return Instruction("wait")
        outage.error = None
        return instruction

    def _report(self, samples: float, loss: float | None) -> Message:
        return self._reporter.report(self._session.report, samples, loss) or {}
