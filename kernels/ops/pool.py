"""Pooling over image windows."""

import functools
import math
from typing import Literal

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require, tied
from ..windows import Margins, Pair, Sizes, Window


def _counts(x: Array, window: Window, xp: ArrayModule) -> Array:
    """How many values of the image each window covers."""
    return sum(window.taps(window.pad(xp.ones((1, 1, *window.image), x.dtype), 0, xp)))


@operator(
    outputs=[Slot("Out", grad_needs="value")],
    samples=[
        Sample((2, 3, 4, 6), ksize=[2, 2]),
        Sample(tied((2, 3, 5, 7)), ksize=[2, 2]),
        Sample(tied((1, 2, 6, 7)), ksize=[3, 3], strides=[2, 2], paddings=[1, 1]),
        Sample((1, 2, 7, 8), ksize=[3, 2], strides=[1, 3]),
        Sample((2, 3, 5, 7), ksize=[2, 2], pool_type="average"),
        Sample((1, 2, 6, 5), ksize=[3, 4], strides=[2, 1], paddings=[1, 2], pool_type="average"),
    ],
)
def pool2d(
    x: Array,
    *,
    ksize: Sizes,
    pool_type: Literal["max", "average"] = "max",
    strides: Sizes | None = None,
    paddings: Margins = (0, 0),
    xp: ArrayModule,
) -> Array:
    """Out = the maximum or the average of each window of X, which is NCHW.

    Strides default to ksize. Padding is not counted. Of tied maxima, the first gets the gradient.
    """
    window = Window(x.shape[2:], ksize, strides or ksize, paddings)
    if pool_type == "max":
        return functools.reduce(xp.maximum, window.taps(window.pad(x, -math.inf, xp)))
    return sum(window.taps(window.pad(x, 0, xp))) / _counts(x, window, xp)


@pool2d.shape
def pool2d_shape(x: Spec, *, ksize: Pair, strides: Pair | None, paddings: Pair) -> Spec:
    require(x.ndim == 4, f"X must have shape [batch, channels, height, width], not {x}")
    require(
        all(padding < size for padding, size in zip(paddings, ksize)),
        f"paddings {list(paddings)} must be below ksize {list(ksize)}, or a window would be empty",
    )
    window = Window(x.shape[2:], ksize, strides or ksize, paddings)
    window.require_fit()
    return x.with_row_shape(x.shape[1], *window.positions)


@pool2d.backward
def pool2d_grad(
    x: Array,
    y: Array,
    dy: Array,
    *,
    ksize: Pair,
    pool_type: str,
    strides: Pair | None,
    paddings: Pair,
    xp: ArrayModule,
) -> Array:
    window = Window(x.shape[2:], ksize, strides or ksize, paddings)
    dx = window.canvas(x, 0, xp)
    if pool_type == "average":
        share = dy / _counts(x, window, xp)
        for dtap in window.taps(dx):
            dtap += share
    else:
        unclaimed = dy
        # NaN equals nothing, so padding never takes the gradient.
        for tap, dtap in zip(window.taps(window.pad(x, math.nan, xp)), window.taps(dx)):
            wins = tap == y
            dtap += xp.where(wins, unclaimed, 0)
            unclaimed = xp.where(wins, 0, unclaimed)
    return window.interior(dx)
