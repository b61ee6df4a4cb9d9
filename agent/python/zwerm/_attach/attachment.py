"""The handle that ``zwerm.attach`` returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from zwerm._attach.member import TrainerMember
from zwerm.errors import InvalidArgument

if TYPE_CHECKING:
    from typing import Self

Callback = TypeVar("Callback", bound=Callable[..., object])


class Attachment:
    """A proxy for the ``Optimizer``, which is made only when training begins.

    Until then the counts are 0, ``members`` is empty, and the optimizer's other
    attributes raise ``AttributeError``. From then on, all its public attributes work.
    """

    def __init__(self, member: TrainerMember) -> None:
        self._member = member
        self.run: str = member.options["run"]
        self.mode: str = member.options["mode"]

    @property
    def round(self) -> int:
        """The last round that the parameters include."""
        return self._member.optimizer.round if self._member.has_joined else 0

    @property
    def steps(self) -> int:
        """The run's step count, which the schedule follows."""
        return self._member.run_steps

    @property
    def total_samples(self) -> float:
        """The samples of all members in all rounds; in ``gossip``, this member's."""
        return self._member.optimizer.total_samples if self._member.has_joined else 0.0

    @property
    def members(self) -> list[str]:
        """The members of the last round."""
        return self._member.optimizer.members if self._member.has_joined else []

    def on_round(self, callback: Callback) -> Callback:
        """Registers a function to call after each round and each catch-up.

        The function is given the round's number if it takes an argument.
        """
        if not callable(callback):
            raise InvalidArgument(f"on_round takes a function, not {callback!r}")
        self._member.on_round(callback)
        return callback

    def close(self, **options: Any) -> None:
        """Leaves the run as ``Optimizer.close`` does, and so ends the training."""
        self._member.close(**options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not self._member.has_joined:
            raise AttributeError(f"there is no {name!r} until train() or fit() begins")
        return getattr(self._member.optimizer, name)

    def __enter__(self) -> "Self":
        return self

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: object
    ) -> None:
        self._member.leave(error)

    def __repr__(self) -> str:
        return f"<Attachment to run {self.run!r}, {self.mode}>"
