"""Helpers for kernels that move whole rows."""

import math

import numpy as np

from ..arrays import Array
from .jit import inlined


def as_rows(x: Array) -> Array:
    """A contiguous matrix with x's first axis."""
    return np.ascontiguousarray(x).reshape(len(x), math.prod(x.shape[1:]))


@inlined
def copy_row(source: Array, target: Array) -> None:
    for i in range(len(target)):  # numba's own slice assignment is several times slower
        target[i] = source[i]


@inlined
def add_row(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] += source[i]
