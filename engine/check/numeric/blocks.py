"""Float64 arrays that lie end to end in one block of host memory, and so are a vector too."""

import ctypes
import itertools
import os
from collections.abc import Collection, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....kernels.arrays import Array

_LEAST_SIZE = 1 << 18
"""Fewer elements than this are not worth a block."""
_LEAST_BYTES_TO_TRIM = 1 << 24


def copied(arrays: Sequence[Array | None], but: Collection[int] = ()) -> list[Array]:
    """Copies, except at the positions in `but`. Unlike many, one block goes back to the system."""
    results: list[Array] = list(arrays)
    pending = sorted({k for k, x in enumerate(results) if x is not None}.difference(but))
    sizes = {k: results[k].size for k in pending if _is_double(results[k])}
    if sum(sizes.values()) < _LEAST_SIZE:
        sizes = {}
    block, start = np.empty(sum(sizes.values())), 0
    for k in pending:
        x = results[k]
        if k in sizes:
            results[k] = place = block[start : start + x.size].reshape(x.shape)
            place[...], start = x, start + x.size
        else:
            results[k] = x.copy()
    return results


def joined(arrays: Sequence[Array]) -> Array | None:
    """A read-only view of all their elements, if they lie so."""
    filled = [array for array in arrays if array.size]
    if not (filled and all(_is_double(array) and array.flags.c_contiguous for array in filled)):
        return None
    for a, b in itertools.pairwise(filled):
        if a.base is None or a.base is not b.base or a.ctypes.data + a.nbytes != b.ctypes.data:
            return None
    size = sum(array.size for array in filled)
    return as_strided(filled[0].reshape(-1), (size,), (filled[0].itemsize,), writeable=False)


def return_freed_memory(after: Sequence[Array | None]) -> None:
    """After work on large arrays. glibc keeps freed memory in holes that the next may not fit."""
    if sum(x.nbytes for x in after if isinstance(x, np.ndarray)) >= _LEAST_BYTES_TO_TRIM:
        trim_heap()


def trim_heap() -> None:
    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_double(array: object) -> bool:
    return type(array) is np.ndarray and array.dtype == np.float64
