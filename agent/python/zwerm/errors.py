"""The package's exceptions. After any of them, the member's tensors are unchanged."""


class Error(Exception):
    """The base of every error of this package."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(f"{message}\nhint: {hint}" if hint else message)


class InvalidArgument(Error, ValueError):
    """A value that was passed cannot be used."""


class AgentUnavailable(Error, ConnectionError):
    """No agent is at the socket, or the agent stopped answering or ended."""


class BadDataset(Error):
    """A dataset is missing or damaged. The message names the file and the offset."""


class Cancelled(Error):
    """The step was cancelled, by its trainer or by an operator."""


class Timeout(Error, TimeoutError):
    """The step's time ran out. The message says whom it was waiting for."""


class StepFailed(Error):
    """The step ended without a result."""

    kind: str = "other"
    """A word for the cause, such as ``lost`` or ``zero_weights``."""

    member: str | None = None
    """The member at fault, if there is one."""


class Mismatch(StepFailed):
    """The members' tensors differ in number, name, type or shape, or codec."""


class NotFinite(StepFailed):
    """A member's tensors hold NaN or infinity."""
