"""Sums of large tensors, shared among threads."""

import numpy as np

from ..arrays import Array
from ..ops.arithmetic import add, add_two, rowwise_add
from ..spec import Spec
from .jit import compiled
from .threads import share, share_ufunc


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
def _sum_rows(dy: Array, width: int, start: int, stop: int) -> Array:
    total = np.zeros(width)
    for row in range(start, stop):
        dys = dy[row * width : (row + 1) * width]
        for i in range(width):
            total[i] += dys[i]
    return total


@rowwise_add.fast("cpu", when=lambda x, b: x.size > 0, overwrites="X")
def fused_rowwise_add(x: Array, b: Array, *, out: Array) -> None:
    share(_add_to_rows, x.size // b.size, x.size, x.ravel(), b.ravel(), out.ravel())


@rowwise_add.fast_backward("cpu", when=lambda b, dy: dy.size > 0)
def fused_rowwise_add_grad(b: Spec, dy: Array, *, wanted: tuple[bool, bool]) -> tuple[Array, Array]:
    if not wanted[1]:
        return dy, None
    width = b.shape[0]
    first, *others = share(_sum_rows, dy.size // width, dy.size, dy.ravel(), width)
    return dy, sum(others, first)
