"""Sums of large tensors, shared among threads."""

import numpy as np

from ..arrays import Array
from ..ops.arithmetic import add, add_two, rowwise_add, scale
from ..spec import Spec
from .jit import compiled
from .rows import add_row, copy_row
from .threads import share, share_sum, share_ufunc
from .traced import vectorise

vectorise(scale)


@add_two.fast("cpu", overwrites="X")
def shared_add_two(x: Array, y: Array, *, out: Array) -> None:
    share_ufunc(np.add, x, y, out)


@add.fast("cpu", when=lambda xs: len(xs) > 1, overwrites="X")
def shared_add(xs: list[Array], *, out: Array) -> None:
    total = xs[0]
    for x in xs[1:]:
        share_ufunc(np.add, total, x, out)
        total = out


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
