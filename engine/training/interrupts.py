"""Keeps Ctrl-C and SIGTERM out of work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def interrupts_held() -> Iterator[None]:
    """The first one that arrives within takes effect at the end."""
    arrived: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # where handlers run
    try:
        with ExitStack() as stack:
            for kind in (signal.SIGINT, signal.SIGTERM) if is_main else ():
                if callable(handler := signal.getsignal(kind)):
                    stack.callback(signal.signal, kind, handler)
                    signal.signal(kind, lambda number, _: arrived.append(number))
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])
