"""Whether the script is failing, so that its members count as lost, not as closed."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_blocks = threading.local()
"""Its ``error`` is what ends the ``with`` block that this thread is leaving."""
_has_exited_with_failure = False


def _is_failure(error: object) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception)


@contextmanager
def leaving_block(error: object) -> Iterator[None]:
    _blocks.error = error
    try:
        yield
    finally:
        _blocks.error = None


def is_block_failing() -> bool:
    return _is_failure(getattr(_blocks, "error", None))


def is_script_failing() -> bool:
    """For the end of the process. An interactive session outlives its errors."""
    has_failed = _is_failure(getattr(sys, "last_value", None))
    return (has_failed or _has_exited_with_failure) and not hasattr(sys, "ps1")


@functools.cache
def watch_exit_status() -> None:
    """Wraps ``sys.exit``, since Python shows its status to no exit handler."""
    original = sys.exit

    @functools.wraps(original)
    def exit_noted(status: Any = None, /) -> NoReturn:
        global _has_exited_with_failure
        if threading.current_thread() is threading.main_thread():
            _has_exited_with_failure = _is_failure(SystemExit(status))
        original(status)

    sys.exit = exit_noted
