"""Detects whether the script is failing, so that its members are reported as lost.

A member of a failing script closes its socket without detaching, so the run does not
mistake a crash for a clean exit. ``is_block_failing`` checks the member's ``with``
block, and ``is_script_failing`` checks the process.
"""

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_current_block = threading.local()
"""Per thread: ``error`` is the exception that ends the ``with`` block being left."""
_has_exited_with_failure = False
_has_exited_on_signal = False
_exit_cause: str | None = None
"""The exception that was being handled at ``sys.exit``, or the message given to it."""
_MAX_DESCRIPTION = 4000


def _is_failure(error: object) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception)


@contextmanager
def leaving_block(error: object) -> Iterator[None]:
    """Records the exception, if any, that a member's ``__exit__`` was called with."""
    _current_block.error = error
    try:
        yield
    finally:
        _current_block.error = None


def is_block_failing() -> bool:
    """Returns whether an error ends the member's ``with`` block."""
    return _is_failure(getattr(_current_block, "error", None))


def is_block_cut_short() -> bool:
    """Returns whether any exception is leaving a ``with`` block or a ``finally``.

    A ``SystemExit`` counts, since that is how a handler of SIGTERM ends a script.
    """
    return (getattr(_current_block, "error", None) or sys.exc_info()[1]) is not None


def is_script_cut_short() -> bool:
    """Like ``is_script_failing``, but Ctrl-C and other signals count too."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    return is_script_failing() or was_interrupted or _has_exited_on_signal


def is_script_failing() -> bool:
    """Returns whether the process is exiting because of an error.

    An interactive session continues after its errors, so it never counts as failing.
    """
    has_failed = _is_failure(getattr(sys, "last_value", None))
    return (has_failed or _has_exited_with_failure) and not hasattr(sys, "ps1")


def describe() -> str | None:
    """Returns the exception that ends the block or the script, in one line."""
    for error in (
        getattr(_current_block, "error", None),
        None if hasattr(sys, "ps1") else getattr(sys, "last_value", None),
    ):
        if isinstance(error, Exception):
            return _one_line(error)
    return _exit_cause


def _one_line(error: BaseException) -> str:
    """Returns such as ``KeyError: 'text', in collate (data.py:12)``."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_DESCRIPTION]
    places = [
        (frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    libraries = ("/lib/python3", "-packages/", os.path.dirname(__file__))
    own = [
        (code, line)
        for code, line in places
        if not any(mark in code.co_filename for mark in libraries)
    ]
    for code, line in (own or places)[-1:]:
        text += f", in {code.co_name} ({os.path.basename(code.co_filename)}:{line})"
    # JSON between programs cannot carry a lone surrogate.
    return text.encode(errors="backslashreplace").decode()


def _is_in_signal_handler() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))


@functools.cache
def watch_exit_status() -> None:
    """Wraps ``sys.exit`` to record the status, which exit handlers cannot see."""
    original = sys.exit

    @functools.wraps(original)
    def record_and_exit(status: Any = None, /) -> NoReturn:
        global _has_exited_with_failure, _has_exited_on_signal, _exit_cause
        if threading.current_thread() is threading.main_thread():
            _has_exited_with_failure = _is_failure(SystemExit(status))
            _has_exited_on_signal = _is_in_signal_handler()
            message = SystemExit(status) if isinstance(status, str) else None
            cause = sys.exc_info()[1] or message
            _exit_cause = _one_line(cause) if cause and status else None
        original(status)

    sys.exit = record_and_exit
