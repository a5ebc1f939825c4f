"""Convolution: which method serves which layer."""

import functools
from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.conv import conv2d
from ..spec import Spec
from ..windows import Pair, Window
from . import deep_winograd, depthwise, direct, winograd
from .elementwise import evaluate, same
from .gemm import FLOPS_PER_ELEMENT, gemm, summed_gemm
from .im2col import Im2col
from .outliers import is_even
from .rows import as_planes, as_rows
from .threads import one_blas_thread, share
from .vector import NARROW

_MOST_TAPS = 128
"""The depthwise kernels unroll them."""
_LEAST_PIXELS = 16
"""In a 1×1 convolution they lie along the lanes."""
_LEAST_FILL = 0.85
"""Of the lanes, with filters or channels, for the direct method to beat im2col."""


def _is_depthwise(x: Array, filters: Array, groups: int) -> bool:
    return x.size > 0 and 1 < groups == x.shape[1] == len(filters) and filters[0].size <= _MOST_TAPS


def _is_pointwise(x: Array, window: Window, groups: int) -> bool:
    """Then each image is the matrix that the filters multiply."""
    is_plain = (*window.size, *window.strides, *window.paddings, groups) == (1, 1, 1, 1, 0, 0, 1)
    return is_plain and x.size > 0 and x[0, 0].size >= _LEAST_PIXELS


def _fills_lanes(x: Array, count: int, groups: int) -> bool:
    covered = count + -count % NARROW.columns(x.dtype)
    return groups == 1 and x.size > 0 and count >= _LEAST_FILL * covered


def _takes_winograd(x: Array, filters: Array, window: Window, groups: int) -> bool:
    return winograd.applies(x.shape[1], len(filters), len(x), window, groups) and is_even(
        filters[None]
    )


@one_blas_thread()
def _by_images(task: Any, y: Array, filters: Array, *arguments: Any) -> list[Array]:
    return share(task, len(y), y.size + y.size * filters[0].size // FLOPS_PER_ELEMENT, *arguments)


def _plus(x: Array, y: Array) -> list[Array]:
    return [x + y]


@conv2d.fast("cpu")
def blocked_conv(
    x: Array,
    filters: Array,
    bias: Array | None,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
    out: Array,
) -> None:
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    if _is_depthwise(x, filters, groups):
        depthwise.forward(x, filters, bias, out, window)
    elif _is_pointwise(x, window, groups):
        gemm(as_rows(filters), as_planes(x), as_planes(out))
        if bias is not None:
            evaluate(_plus, [out, bias[:, None, None]], [out])
    elif (deep := deep_winograd.method(x, filters, window, groups)) and deep.forward(bias, out):
        pass
    elif _takes_winograd(x, filters, window, groups):
        _by_images(winograd.Winograd(x, filters, window).forward, out, filters, bias, out)
    elif _fills_lanes(x, len(filters), groups):
        direct.forward(x, filters, bias, out, window)
    else:
        _by_images(Im2col(x, filters, window, groups).forward, out, filters, bias, out)


@conv2d.fast_backward("cpu")
def blocked_conv_grad(
    x: Array,
    filters: Array,
    bias: Spec | None,
    dy: Array,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
    out: tuple[Array, Array, Array],
) -> None:
    dx, dfilters, dbias = out
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    if dbias is not None:
        evaluate(same, [dy], [dbias.reshape(-1, 1, 1)])
    if dx is None and dfilters is None:
        return
    if _is_depthwise(x, filters, groups):
        depthwise.backward(x, filters, dy, dx, dfilters, window)
    elif _is_pointwise(x, window, groups):
        if dfilters is not None:
            summed_gemm(as_planes(dy), as_planes(x).mT, as_rows(dfilters))
        if dx is not None:
            gemm(as_rows(filters).T, as_planes(dy), as_planes(dx))
    elif (deep := deep_winograd.method(x, filters, window, groups)) and deep.backward(dy, *out[:2]):
        pass
    elif _takes_winograd(x, filters, window, groups):
        _gradients(winograd.Winograd(x, filters, window), filters, dy, dx, dfilters)
    else:
        if dfilters is not None and _fills_lanes(x, len(filters), groups):
            direct.filter_gradient(x, dy, dfilters, window)
            dfilters = None
        if dx is not None and _fills_lanes(x, x.shape[1], groups):
            direct.image_gradient(dy, filters, dx, window)
            dx = None
        if dx is not None or dfilters is not None:
            _gradients(Im2col(x, filters, window, groups), filters, dy, dx, dfilters)


def _gradients(
    method: Im2col | winograd.Winograd, filters: Array, dy: Array, dx: Array, dfilters: Array
) -> None:
    parts = _by_images(method.backward, dy, filters, dy, dx, dfilters is not None)
    if dfilters is not None:
        dfilters[...] = functools.reduce(np.add, parts).reshape(filters.shape)
