"""Pooling, a window at a time, without padded copies."""

import math

import numpy as np

from ..arrays import Array
from ..ops.pool import pool2d
from ..spec import Spec
from ..windows import Pair, Window
from .jit import compiled, inlined
from .max_pool import over_slabs
from .rows import clear
from .threads import share

Geometry = tuple[int, int, int, int, int, int]
"""The window's size, its strides and the paddings."""

_HALVING = (2, 2, 2, 2, 0, 0)  # so common that it gets code of its own, with the loops unrolled
_LEAST_CHANNELS, _MOST_TAPS = 8, 25  # for vectors, which unroll a window
_COST = 4  # elements moved in the time that one is pooled


@inlined
def _span(position: int, size: int, stride: int, padding: int, limit: int) -> tuple[Array, Array]:
    """Where a window starts on one axis, and how much of the image it covers."""
    first = position * stride - padding
    if padding == 0:
        return np.uintp(first), np.uintp(size)  # unsigned indices skip numba's wrap-around test
    return np.uintp(max(first, 0)), np.uintp(min(first + size, limit) - max(first, 0))


@inlined
def _pool(x: Array, y: Array, g: Geometry, average: bool) -> None:
    for plane in range(len(x)):
        for row in range(y.shape[1]):
            top, height = _span(row, g[0], g[2], g[4], x.shape[1])
            for column in range(y.shape[2]):
                left, width = _span(column, g[1], g[3], g[5], x.shape[2])
                best, total, is_nan = x[plane, top, left], 0.0, False
                for i in range(height):
                    for j in range(width):
                        value = x[plane, top + i, left + j]
                        best, total = value if value > best else best, total + value
                        is_nan |= value != value
                largest = x.dtype.type(np.nan) if is_nan else best
                y[plane, row, column] = total / (height * width) if average else largest


@inlined
def _unpool(x: Array, y: Array, dy: Array, dx: Array, g: Geometry, average: bool) -> None:
    for plane in range(len(x)):
        for row in range(y.shape[1]):
            top, height = _span(row, g[0], g[2], g[4], x.shape[1])
            for column in range(y.shape[2]):
                left, width = _span(column, g[1], g[3], g[5], x.shape[2])
                best, given = y[plane, row, column], dy[plane, row, column]
                # A branch on which value won would be mispredicted, so the losers are counted.
                searching, losers = np.uintp(1), np.uintp(0)
                for i in range(height):
                    for j in range(width):
                        if average:
                            dx[plane, top + i, left + j] += given / (height * width)
                        searching &= np.uintp(x[plane, top + i, left + j] != best)
                        losers += searching
                if not average and not searching:
                    dx[plane, top + losers // width, left + losers % width] += given


@compiled
def _forward(x: Array, y: Array, g: Geometry, average: bool, start: int, stop: int) -> None:
    x, y = x[start:stop], y[start:stop]
    if average:
        _pool(x, y, g, True)
    elif g == _HALVING:
        _pool(x, y, _HALVING, False)
    else:
        _pool(x, y, g, False)


@compiled
def _backward(
    x: Array, y: Array, dy: Array, dx: Array, g: Geometry, average: bool, start: int, stop: int
) -> None:
    x, y, dy, dx = x[start:stop], y[start:stop], dy[start:stop], dx[start:stop]
    clear(dx.reshape(-1))
    if g == _HALVING and not average:
        _unpool(x, y, dy, dx, _HALVING, False)
    else:
        _unpool(x, y, dy, dx, g, average)


def _over_planes(
    kernel: Array, arrays: list[Array], geometry: tuple[int, ...], pool_type: str
) -> None:
    planes = [x.ravel().reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in arrays]
    share(kernel, len(planes[0]), _COST * planes[0].size, *planes, geometry, pool_type == "average")


@pool2d.fast("cpu")
def fused_pool(
    x: Array, *, ksize: Pair, pool_type: str, strides: Pair | None, paddings: Pair, out: Array
) -> None:
    _over_planes(_forward, [x, out], (*ksize, *(strides or ksize), *paddings), pool_type)


@pool2d.fast_backward("cpu")
def fused_pool_grad(
    x: Array,
    y: Array,
    dy: Array,
    *,
    ksize: Pair,
    pool_type: str,
    strides: Pair | None,
    paddings: Pair,
    out: Array,
) -> None:
    _over_planes(_backward, [x, y, dy, out], (*ksize, *(strides or ksize), *paddings), pool_type)


def _overlap(x: Spec, *_others: Spec, ksize: Pair, pool_type: str, strides: Pair | None) -> bool:
    is_wide = x.size > 0 and x.shape[1] >= _LEAST_CHANNELS
    overlaps = math.prod(strides or ksize) < math.prod(ksize) <= _MOST_TAPS
    return pool_type == "max" and is_wide and overlaps


@pool2d.fast("cpu", when=_overlap)
def vector_pool(x: Array, *, ksize: Pair, strides: Pair, paddings: Pair, out: Array) -> None:
    over_slabs([x, out], Window(x.shape[2:], ksize, strides, paddings))


@pool2d.fast_backward("cpu", when=_overlap)
def vector_pool_grad(
    x: Array, y: Array, dy: Array, *, ksize: Pair, strides: Pair, paddings: Pair, out: Array
) -> None:
    over_slabs([x, y, dy, out], Window(x.shape[2:], ksize, strides, paddings))
