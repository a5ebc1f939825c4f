"""Helpers for kernels that move whole rows."""

import math

import numpy as np

from ..arrays import Array
from .jit import compiled, inlined


def as_rows(x: Array) -> Array:
    """A contiguous matrix with x's first axis."""
    return np.ascontiguousarray(x).reshape(len(x), math.prod(x.shape[1:]))


def as_planes(x: Array) -> Array:
    """A contiguous [image, channel, pixel]."""
    return np.ascontiguousarray(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))


@inlined
def copy_row(source: Array, target: Array) -> None:
    for i in range(len(target)):  # numba's own slice assignment is several times slower
        target[i] = source[i]


@inlined
def clear(target: Array) -> None:
    for i in range(len(target)):
        target[i] = 0


@inlined
def add_row(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] += source[i]


@compiled
def total(values: Array) -> float:
    """Summed in float64."""
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result
