"""Working memory that a thread keeps between steps, because fresh pages cost a fault each."""

import math
import threading

import numpy as np

from ..arrays import Array

_CACHE_LINE = 64
_kept = threading.local()


def scratch(like: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """Dirty arrays of `like`'s type, each on a cache line, until this thread asks again."""
    sizes = [math.prod(shape) * like.itemsize for shape in shapes]
    needed = sum(sizes) + _CACHE_LINE * len(sizes)
    if len(getattr(_kept, "block", ())) < needed:
        block = np.empty(needed + _CACHE_LINE, np.uint8)
        _kept.block = block[-block.ctypes.data % _CACHE_LINE :]
    arrays, start = [], 0
    for shape, size in zip(shapes, sizes):
        arrays.append(np.ndarray(shape, like.dtype, _kept.block, start))
        start += size + -size % _CACHE_LINE
    return arrays
