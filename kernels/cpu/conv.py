"""Convolution: which method serves which layer, and which image."""

from collections.abc import Callable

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
    else:
        _by_images(
            _for_winograd(x, filters, window, groups),
            lambda images: winograd.forward(x, filters, bias, out, images, paddings),
            lambda some, y: Unfolded(window, groups).forward(some, filters, bias, y),
            x,
            out,
        )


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
        _by_images(
            taken,
            lambda images: winograd.image_gradient(dy, filters, dx, images, paddings),
            lambda some, target: unfolded.image_gradient(some, filters, target),
            dy,
            dx,
        )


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


def _by_images(
    taken: Array,
    by_winograd: Callable[[Array], None],
    by_unfolding: Callable[[Array, Array], None],
    source: Array,
    target: Array,
) -> None:
    """Fills each image of `target` by its own method. Only a mixed batch is copied."""
    if not taken.any():
        by_unfolding(source, target)
        return
    by_winograd(np.flatnonzero(taken))
    if not taken.all():
        by_unfolding(source[~taken], rest := target[~taken])
        target[~taken] = rest
