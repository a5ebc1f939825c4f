"""Float32 sums that stay exact over millions of terms.

NumPy adds pairwise only along a dense last axis. Along any other it adds one term at a time, and
each is rounded to the precision of the growing total.
"""

import math

from .arrays import Array

Axes = int | tuple[int, ...]
SHORT = 128
"""A sum of up to this many terms needs no care."""


def sum_over(x: Array, axes: Axes, *, keepdims: bool = False) -> Array:
    along = _from_the_front(axes, x.ndim)
    is_pairwise = x.flags.c_contiguous and along == tuple(range(x.ndim - len(along), x.ndim))
    if is_pairwise or _count(x, along) <= SHORT:
        return x.sum(along, keepdims=keepdims)
    return x.sum(along, dtype="float64", keepdims=keepdims).astype(x.dtype, copy=False)


def mean_over(x: Array, axes: Axes, *, keepdims: bool = False) -> Array:
    return sum_over(x, axes, keepdims=keepdims) / _count(x, _from_the_front(axes, x.ndim))


def _from_the_front(axes: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(sorted(axis % ndim for axis in (axes if isinstance(axes, tuple) else (axes,))))


def _count(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(int(x.shape[axis]) for axis in axes)
