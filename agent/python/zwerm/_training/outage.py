"""Paces the retries while the agent cannot be reached, and times that outage."""

import time
import warnings

from zwerm.errors import AgentUnavailable

NO_PROGRESS_SECONDS = 600.0
"""If the user gave no timeout, this many seconds without progress are an error."""

_RETRY_SECONDS = 0.05
_WARN_AFTER_SECONDS = 5.0


class Outage:
    """Consecutive failed requests. The caller clears ``error`` after a success."""

    def __init__(self) -> None:
        self.error: AgentUnavailable | None = None
        self._since = 0.0
        self._has_warned = False

    def record(self, error: AgentUnavailable) -> None:
        """Records a failed request and pauses. Warns once if the outage lasts."""
        if self.error is None:
            self._since = time.monotonic()
        self.error = error
        if self.seconds() > _WARN_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"waiting for an agent: {error}", RuntimeWarning, stacklevel=2
            )
        time.sleep(_RETRY_SECONDS)

    def seconds(self) -> float:
        """Returns how long the current outage has lasted, or 0."""
        return 0.0 if self.error is None else time.monotonic() - self._since
