"""Working memory that a thread keeps between steps, because fresh pages cost a fault each."""

import math
import threading

import numpy as np

from ..arrays import Array

SHARED = -1
"""The part for what all threads read, beside their own parts from 0 up."""
_CACHE_LINE = 64
_kept = threading.local()


def scratch(like: Array, *shapes: tuple[int, ...], part: int = 0) -> list[Array]:
    """Dirty arrays of `like`'s type, each on a cache line, until this thread asks again.

    A thread that prepares jobs for others asks once for each `part`.
    """
    blocks = vars(_kept)
    sizes = [math.prod(shape) * like.itemsize for shape in shapes]
    needed = sum(sizes) + _CACHE_LINE * len(sizes)
    if len(blocks.get(name := str(part), ())) < needed:
        block = np.empty(needed + _CACHE_LINE, np.uint8)
        blocks[name] = block[-block.ctypes.data % _CACHE_LINE :]
    arrays, start = [], 0
    for shape, size in zip(shapes, sizes):
        arrays.append(np.ndarray(shape, like.dtype, blocks[name], start))
        start += size + -size % _CACHE_LINE
    return arrays
