"""Ctrl-C and SIGTERM unwind a command in the same way, so that it can save and tidy up."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

_RETRY_SECONDS = 0.05


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends it before it kills a job."""


def handle_signals() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when the reader has gone
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    sys.unraisablehook = _repeat_lost_signal


@contextmanager
def pythons_signals() -> Iterator[None]:
    """As a script has them when it runs alone. Its forks would inherit our handlers too."""
    with ExitStack() as stack:
        if sys.unraisablehook is _repeat_lost_signal:
            stack.callback(handle_signals)
            sys.unraisablehook = sys.__unraisablehook__
            if hasattr(signal, "SIGPIPE"):
                signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            if signal.getsignal(signal.SIGTERM) is _terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        yield


def signal_of(interrupt: BaseException | None) -> signal.Signals:
    return signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _repeat_lost_signal(unraisable: Any) -> None:
    """Python drops an exception in a callback from C, and LLVM makes many while it compiles."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        retry = threading.Timer(
            _RETRY_SECONDS, signal.raise_signal, [signal_of(unraisable.exc_value)]
        )
        retry.daemon = True
        retry.start()
    else:
        sys.__unraisablehook__(unraisable)
