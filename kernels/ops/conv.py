"""Convolution, as a matrix product with the image's unfolded windows."""

import math

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require
from ..attributes import Positive
from ..sums import sum_over
from ..windows import Margins, Pair, Sizes, Window


def _columns(x: Array, window: Window, groups: int, xp: ArrayModule) -> Array:
    """im2col: [batch, group, channel and tap, position]."""
    taps = xp.stack(list(window.taps(window.pad(x, 0, xp))), 2)
    depth = x.shape[1] // groups * math.prod(window.size)
    return taps.reshape(len(x), groups, depth, math.prod(window.positions))


def by_group(filters: Array, groups: int) -> Array:
    """[group, filter, channel and tap]"""
    return filters.reshape(groups, len(filters) // groups, math.prod(filters.shape[1:]))


@operator(
    ["X", "Filter", Slot("Bias", optional=True, grad_needs="shape")],
    samples=[
        Sample((2, 4, 6, 7), (5, 4, 3, 3), (5,)),
        Sample((1, 2, 5, 6), (4, 2, 3, 3), paddings=[1, 1]),
        Sample((2, 4, 8, 9), (5, 4, 3, 2), (5,), strides=[2, 3], paddings=[0, 1]),
        Sample((3, 4, 5, 7), (6, 2, 2, 2), (6,), groups=2),
        Sample((2, 4, 7, 8), (4, 1, 3, 3), groups=4, dilations=[2, 1], paddings=[2, 0]),
        Sample((2, 3, 4, 5), (6, 3, 1, 1), strides=[2, 2]),
    ],
)
def conv2d(
    x: Array,
    filters: Array,
    bias: Array | None,
    *,
    strides: Sizes = (1, 1),
    paddings: Margins = (0, 0),
    dilations: Sizes = (1, 1),
    groups: Positive = 1,
    xp: ArrayModule,
) -> Array:
    """Out[n, f] = Bias[f] + Σ X[n, c] cross-correlated with Filter[f, c], for c in f's group.

    X is [batch, channels, height, width]; Filter is [filters, channels / groups, height, width].
    """
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    y = xp.matmul(by_group(filters, groups), _columns(x, window, groups, xp))
    y = y.reshape(len(x), len(filters), *window.positions)
    return y if bias is None else y + bias[:, None, None]


@conv2d.shape
def conv2d_shape(
    x: Spec,
    filters: Spec,
    bias: Spec | None,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
) -> Spec:
    require(x.ndim == filters.ndim == 4, f"X and Filter need four axes, not {x} and {filters}")
    count, depth = filters.shape[:2]
    require(count and depth, f"Filter {filters} is empty")
    require(
        x.shape[1] == depth * groups,
        f"X {x} has {x.shape[1]} channels, but Filter {filters} with groups={groups} "
        f"takes {depth * groups}",
    )
    require(count % groups == 0, f"{count} filters do not divide into {groups} groups")
    require(bias is None or bias.shape == (count,), f"Bias must have shape [{count}], not {bias}")
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    window.require_fit()
    return x.with_row_shape(count, *window.positions)


@conv2d.backward
def conv2d_grad(
    x: Array,
    filters: Array,
    bias: Spec | None,
    dy: Array,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
    wanted: tuple[bool, bool, bool],
    xp: ArrayModule,
) -> tuple[Array, Array, Array]:
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    grouped = dy.reshape(len(x), groups, len(filters) // groups, math.prod(window.positions))
    dx = dfilters = None
    if wanted[0]:
        dcolumns = xp.matmul(by_group(filters, groups).swapaxes(1, 2), grouped)
        dcolumns = dcolumns.reshape(*x.shape[:2], math.prod(window.size), *window.positions)
        padded = window.canvas(x, 0, xp)
        for index, tap in enumerate(window.taps(padded)):
            tap += dcolumns[:, :, index]
        dx = window.interior(padded)
    if wanted[1]:
        columns = _columns(x, window, groups, xp)
        dfilters = sum_over(xp.matmul(grouped, columns.swapaxes(2, 3)), 0).reshape(filters.shape)
    return dx, dfilters, sum_over(dy, (0, 2, 3)) if wanted[2] else None
