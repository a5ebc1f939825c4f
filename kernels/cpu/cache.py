"""numba's cache of compiled kernels, made so that nothing on disk can fail or falsify a run."""

import contextlib
import pickle
import zlib
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from ..concurrency import compiling

# numba watches a kernel's own file, but not those of the helpers that are compiled into it.
_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "formulas.py"]
_STAMP = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class KernelCache(FunctionCache):  # type: ignore[misc]
    """What cannot be read is compiled again, and what cannot be written is not kept."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.function = function
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            found = super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # or a damaged index would fail every save too
            found = None
        if found is None:
            compiling(self.function)
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


class _CheckedFiles:
    """Each entry carries a checksum and its own key.

    numba would run damaged machine code. And it writes its index first, so after a failed write
    the index can lead to the code of another signature or of an older source.
    """

    def __init__(self, files: Any) -> None:
        self.files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        self.files.save(key, (zlib.crc32(payload, _STAMP), payload))

    def load(self, key: Any) -> Any:
        checksum, payload = self.files.load(key) or (None, b"")
        if checksum != zlib.crc32(payload, _STAMP):
            return None
        saved_key, data = pickle.loads(payload)
        return data if saved_key == key else None
