"""Standard streams that remember a failed write, as C's do.

Python's own lose the end of a short write, raise in the midst of whichever library prints, and
turn the exit status into 120 when their last flush fails.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class DescriptorStream(io.RawIOBase):
    """After a failure, it drops what it is given."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.failure: OSError | None = None

    def fileno(self) -> int:
        return self.number

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return os.write(self.number, data)
            except OSError as error:
                self.failure = error
        return len(data)


def guard_streams() -> None:
    sys.stdout, sys.stderr = _guarded(sys.stdout), _guarded(sys.stderr)


@contextmanager
def pythons_streams() -> Iterator[None]:
    """As a script has them when it runs alone."""
    own = {1: sys.__stdout__, 2: sys.__stderr__}
    stdout, stderr = (
        own.get(descriptor.number) if (descriptor := _descriptor_of(stream)) else stream
        for stream in (sys.stdout, sys.stderr)
    )
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        for stream in filter(None, [stdout, stderr]):
            with suppress(OSError, ValueError):
                stream.flush()


def failure_of(stream: TextIO) -> OSError | None:
    stream.flush()
    return descriptor.failure if (descriptor := _descriptor_of(stream)) else None


def _descriptor_of(stream: TextIO) -> DescriptorStream | None:
    raw = getattr(getattr(stream, "buffer", None), "raw", None)
    return raw if isinstance(raw, DescriptorStream) else None


def _guarded(stream: Any) -> Any:
    """A stream that was closed from the start is None. A terminal keeps Python's own."""
    if stream not in (sys.__stdout__, sys.__stderr__):
        return stream  # the program that calls us has its own
    if stream and stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    number, encoding = (stream.fileno(), stream.encoding) if stream else (-1, "utf-8")
    buffer = io.BufferedWriter(DescriptorStream(number))
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
