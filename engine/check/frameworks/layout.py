"""The checker works on dense real arrays. A function gets them laid out as its caller's are."""

import math
from collections.abc import Sequence

import numpy as np

from ....kernels.arrays import Array, module_of

Strides = tuple[int, ...]
"""In elements."""


def as_pairs(array: Array) -> Array:
    """Complex numbers as a last axis of real and imaginary parts. Other arrays stay."""
    is_complex = array.dtype.kind == "c"
    return module_of(array).stack([array.real, array.imag], -1) if is_complex else array


def as_complex(pairs: Array) -> Array:
    array = module_of(pairs).empty_like(pairs[..., 0], dtype=np.result_type(pairs.dtype, 1j))
    array.real[...], array.imag[...] = pairs[..., 0], pairs[..., 1]
    return array


def conjugated(pairs: Array) -> Array:
    return pairs * module_of(pairs).asarray([1, -1], pairs.dtype)


def dense_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Sequence[int], strides: Strides) -> int:
    """How many elements lie from the first in memory to the last, gaps included."""
    return 1 + sum(max(0, length - 1) * abs(stride) for length, stride in zip(shape, strides))


def may_overlap(shape: Sequence[int], strides: Strides) -> bool:
    reach = 1
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape) if n > 1):
        if stride < reach:
            return True
        reach += (length - 1) * stride
    return False


def with_strides(array: Array, strides: Strides) -> Array:
    """A copy whose gaps hold zeros, so that a kernel that reads them is wrong repeatably."""
    xp = module_of(array)
    memory = xp.zeros(extent(array.shape, strides), array.dtype)
    steps = [abs(stride) * array.itemsize for stride in strides]
    view = xp.lib.stride_tricks.as_strided(memory, array.shape, steps)
    view = view[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    view[...] = array
    return view
