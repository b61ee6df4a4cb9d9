"""Whether the script is failing, so that its members count as lost, not as closed."""

import functools
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_blocks = threading.local()
"""Its ``error`` is what ends the ``with`` block that this thread is leaving."""
_has_exited_with_failure = _has_exited_on_signal = False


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


def is_block_cut_short() -> bool:
    """Whether an exception is on its way out, of a ``with`` block or a ``finally``.

    A ``SystemExit`` counts, since that is how a handler of SIGTERM ends a script.
    """
    return (getattr(_blocks, "error", None) or sys.exc_info()[1]) is not None


def is_script_cut_short() -> bool:
    """As ``is_script_failing``, but an end by Ctrl-C or another signal counts too."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    return is_script_failing() or was_interrupted or _has_exited_on_signal


def is_script_failing() -> bool:
    """For the end of the process. An interactive session outlives its errors."""
    has_failed = _is_failure(getattr(sys, "last_value", None))
    return (has_failed or _has_exited_with_failure) and not hasattr(sys, "ps1")


def _is_in_signal_handler() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))


@functools.cache
def watch_exit_status() -> None:
    """Wraps ``sys.exit``, since Python shows its status to no exit handler."""
    original = sys.exit

    @functools.wraps(original)
    def exit_noted(status: Any = None, /) -> NoReturn:
        global _has_exited_with_failure, _has_exited_on_signal
        if threading.current_thread() is threading.main_thread():
            _has_exited_with_failure = _is_failure(SystemExit(status))
            _has_exited_on_signal = _is_in_signal_handler()
        original(status)

    sys.exit = exit_noted
