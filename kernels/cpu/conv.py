"""Convolution: which method serves which layer, and which image."""

import numpy as np

from ..arrays import Array
from ..ops.conv import conv2d
from ..spec import Spec
from ..windows import Pair, Window
from . import depthwise, pointwise, winograd
from .elementwise import evaluate, has_values, same
from .outliers import are_even
from .unfolded import Unfolded

_MOST_TAPS = 128
"""The depthwise kernels unroll them."""


def _is_depthwise(x: Array, filters: Array, groups: int) -> bool:
    return 1 < groups == x.shape[1] == len(filters) and filters[0].size <= _MOST_TAPS


def _for_winograd(images: Array, filters: Array, window: Window, groups: int) -> Array:
    """Whether it takes each of these images, or their gradients."""
    shape = filters.shape[1], len(filters), len(images)
    if winograd.applies(*shape, window, groups) and are_even(filters[None])[0]:
        return are_even(images)
    return np.zeros(len(images), bool)


@conv2d.fast("cpu", when=has_values)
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
    elif bias is None and pointwise.applies(filters, window, groups):
        pointwise.forward(x, filters, out)
    elif (taken := _for_winograd(x, filters, window, groups)).any():
        winograd.forward(x, filters, bias, out, np.flatnonzero(taken), paddings)
        if not taken.all():
            Unfolded(window, groups).forward(x[~taken], filters, bias, rest := out[~taken])
            out[~taken] = rest
    else:
        Unfolded(window, groups).forward(x, filters, bias, out)


@conv2d.fast_backward("cpu", when=has_values)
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
        return
    if pointwise.applies(filters, window, groups):
        pointwise.backward(x, filters, dy, dx, dfilters)
        return
    unfolded, taken = Unfolded(window, groups), _for_winograd(dy, filters, window, groups)
    if dfilters is not None:
        both = taken & are_even(x) if taken.any() else taken
        _filter_gradient(x, dy, dfilters, both, unfolded, paddings)
    if dx is not None:
        _image_gradient(dy, filters, dx, taken, unfolded, paddings)


def _filter_gradient(
    x: Array, dy: Array, dfilters: Array, taken: Array, unfolded: Unfolded, paddings: Pair
) -> None:
    if not taken.any():
        unfolded.filter_gradient(x, dy, dfilters)
        return
    winograd.filter_gradient(x, dy, dfilters, np.flatnonzero(taken), paddings)
    if not taken.all():
        unfolded.filter_gradient(x[~taken], dy[~taken], rest := np.empty_like(dfilters))
        dfilters += rest


def _image_gradient(
    dy: Array, filters: Array, dx: Array, taken: Array, unfolded: Unfolded, paddings: Pair
) -> None:
    if not taken.any():
        unfolded.image_gradient(dy, filters, dx)
        return
    winograd.image_gradient(dy, filters, dx, np.flatnonzero(taken), paddings)
    if not taken.all():
        unfolded.image_gradient(dy[~taken], filters, rest := dx[~taken])
        dx[~taken] = rest
