"""The thread that attaches a member to its agent's successor between steps.

A member that came back only at its next step would not be waited for.
"""

import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

from zwerm.errors import Error

_LOOK_EVERY = 0.2


class Kept(Protocol):
    closed: bool

    def try_to_reattach(self) -> None: ...


def keep_attached(member: Kept) -> None:
    """Until it is closed or dropped: the thread does not keep it alive."""
    reference = weakref.ref(member)
    threading.Thread(target=_keep, args=[reference], name="zwerm", daemon=True).start()


def _keep(reference: "weakref.ref[Kept]") -> None:
    while (member := reference()) and not member.closed:
        with suppress(Error):
            member.try_to_reattach()
        del member
        time.sleep(_LOOK_EVERY)
