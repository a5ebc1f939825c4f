"""Sums of large tensors, shared among threads."""

import functools

import numpy as np

from ..arrays import Array
from ..ops.arithmetic import add, add_two, rowwise_add, scale
from ..spec import Spec
from .elementwise import evaluate, repays
from .jit import compiled
from .rows import add_row, copy_row
from .threads import share, share_sum
from .traced import vectorise

_MOST_TERMS = 3
"""These are added in one pass. Each other count compiles a loop of its own."""

vectorise(scale)


def _sum(*terms: Array) -> list[Array]:
    return [functools.reduce(np.add, terms)]


@add_two.fast("cpu", when=repays, overwrites="X")
def shared_add_two(x: Array, y: Array, *, out: Array) -> None:
    evaluate(_sum, [x, y], [out])


@add.fast("cpu", when=lambda xs: len(xs) > 1 and repays(xs), overwrites="X")
def shared_add(xs: list[Array], *, out: Array) -> None:
    for first in range(1, len(xs), _MOST_TERMS):
        evaluate(_sum, [xs[0] if first == 1 else out, *xs[first : first + _MOST_TERMS]], [out])


@compiled
def _add_to_rows(x: Array, b: Array, y: Array, start: int, stop: int) -> None:
    """A loop that may read and write the same row is not vectorised, so it only updates."""
    width = len(b)
    for row in range(start, stop):
        xs, ys = x[row * width : (row + 1) * width], y[row * width : (row + 1) * width]
        if x.ctypes.data != y.ctypes.data:
            for i in range(width):
                ys[i] = xs[i]
        for i in range(width):
            ys[i] += b[i]


@compiled
def _sum_rows(dy: Array, sums: Array, start: int, stop: int) -> None:
    width = len(sums)
    wide = np.zeros(width)
    for row in range(start, stop):
        add_row(dy[row * width : (row + 1) * width], wide)
    copy_row(wide, sums)


@rowwise_add.fast("cpu", when=lambda x, b: x.size > 0, overwrites="X")
def fused_rowwise_add(x: Array, b: Array, *, out: Array) -> None:
    share(_add_to_rows, x.size // b.size, x.size, x.ravel(), b.ravel(), out.ravel())


@rowwise_add.fast_backward("cpu", when=lambda b, dy: dy.size > 0)
def fused_rowwise_add_grad(b: Spec, dy: Array, *, wanted: tuple[bool, bool]) -> tuple[Array, Array]:
    if not wanted[1]:
        return dy, None
    db = np.empty(b.shape, dy.dtype)
    share_sum(_sum_rows, dy.size // len(db), dy.size, dy.ravel(), db)
    return dy, db
