"""A background thread that reattaches a member after its agent restarts.

If the member reattached only at its next step, the others would not wait for it.
"""

import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

from zwerm.errors import Error

_POLL_SECONDS = 0.2


class Reattachable(Protocol):
    """What the thread needs of a member."""

    closed: bool

    def try_to_reattach(self) -> None: ...


def keep_attached(member: Reattachable) -> None:
    """Starts the thread, which runs until ``member`` is closed or garbage-collected."""
    reference = weakref.ref(member)
    threading.Thread(
        target=_watch_agent, args=[reference], name="zwerm", daemon=True
    ).start()


def _watch_agent(reference: "weakref.ref[Reattachable]") -> None:
    while (member := reference()) and not member.closed:
        with suppress(Error):
            member.try_to_reattach()
        del member
        time.sleep(_POLL_SECONDS)
