"""Pooling, a window at a time, without padded copies."""

import numpy as np

from ..arrays import Array
from ..ops.pool import pool2d
from ..windows import Pair
from .jit import compiled, inlined
from .threads import share

Geometry = tuple[int, int, int, int, int, int]
"""The window's size, its strides and the paddings."""

_HALVING = (2, 2, 2, 2, 0, 0)  # so common that it gets code of its own, with the loops unrolled
_COST = 4  # elements moved in the time that one is pooled


@inlined
def _span(position: int, size: int, stride: int, padding: int, limit: int) -> tuple[Array, Array]:
    """Where a window starts on one axis, and how much of the image it covers."""
    first = position * stride - padding
    if padding == 0:
        return np.uintp(first), np.uintp(size)  # unsigned indices skip numba's wrap-around test
    return np.uintp(max(first, 0)), np.uintp(min(first + size, limit) - max(first, 0))


@inlined
def _pool_plane(x: Array, y: Array, g: Geometry, average: bool) -> None:
    for row in range(y.shape[0]):
        top, height = _span(row, g[0], g[2], g[4], x.shape[0])
        for column in range(y.shape[1]):
            left, width = _span(column, g[1], g[3], g[5], x.shape[1])
            best, total, is_nan = x[top, left], 0.0, False
            for i in range(height):
                for j in range(width):
                    value = x[top + i, left + j]
                    best, total = value if value > best else best, total + value
                    is_nan |= value != value
            y[row, column] = (
                total / (height * width) if average else x.dtype.type(np.nan) if is_nan else best
            )


@inlined
def _unpool_plane(x: Array, y: Array, dy: Array, dx: Array, g: Geometry, average: bool) -> None:
    zero = x.dtype.type(0)
    dx.ravel()[:] = 0
    for row in range(y.shape[0]):
        top, height = _span(row, g[0], g[2], g[4], x.shape[0])
        for column in range(y.shape[1]):
            left, width = _span(column, g[1], g[3], g[5], x.shape[1])
            if average:
                part = dy[row, column] / (height * width)
                for i in range(height):
                    for j in range(width):
                        dx[top + i, left + j] += part
                continue
            best, unclaimed = y[row, column], dy[row, column]
            for i in range(height):
                for j in range(width):
                    wins = x[top + i, left + j] == best
                    dx[top + i, left + j] += unclaimed if wins else zero
                    unclaimed = zero if wins else unclaimed


@compiled
def _forward(x: Array, y: Array, g: Geometry, average: bool, start: int, stop: int) -> None:
    for plane in range(start, stop):
        if average:
            _pool_plane(x[plane], y[plane], g, True)
        elif g == _HALVING:
            _pool_plane(x[plane], y[plane], _HALVING, False)
        else:
            _pool_plane(x[plane], y[plane], g, False)


@compiled
def _backward(
    x: Array, y: Array, dy: Array, dx: Array, g: Geometry, average: bool, start: int, stop: int
) -> None:
    for plane in range(start, stop):
        if g == _HALVING and not average:
            _unpool_plane(x[plane], y[plane], dy[plane], dx[plane], _HALVING, False)
        else:
            _unpool_plane(x[plane], y[plane], dy[plane], dx[plane], g, average)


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
