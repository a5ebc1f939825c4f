"""Machine code on disk. A cache that is full, read-only or damaged costs only time."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_SLOTS = 1024
"""Each source has one file that it may take, so the folder is bounded."""


def cached(source: str, compile_it: Callable[[], bytes]) -> bytes:
    """`source` must say all that the code depends on."""
    key = hashlib.sha256(source.encode()).digest()
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = Path(home, "paddle-netop", f"{int.from_bytes(key) % _SLOTS}.o")
    with contextlib.suppress(OSError, RuntimeError):  # there may be no home
        content = path.expanduser().read_bytes()
        if content == _sealed(key, code := content[len(key) :]):
            return code
    code = compile_it()
    with contextlib.suppress(OSError, RuntimeError):
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        path.expanduser().write_bytes(_sealed(key, code))
    return code


def _sealed(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest() + code
