"""Layer normalisation, with a team of threads for each row."""

import math

from ..arrays import Array, ArrayModule
from ..ops.normalization import layer_norm
from ..spec import Spec
from .channel_sums import sum_channels
from .launch import read, servable
from .rows import launch_rows

_SOURCE = read("normalization")


def _as_rows(x: Array, first_axis: int) -> Array:
    return x.reshape(-1, math.prod(x.shape[first_axis:]))


@layer_norm.fast("gpu", when=servable)
def forward(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    begin_norm_axis: int,
    epsilon: float,
    xp: ArrayModule,
    out: Array,
) -> None:
    launch_rows(_SOURCE, "layer_norm", xp, _as_rows(x, begin_norm_axis), scale, bias, out, epsilon)


@layer_norm.fast_backward("gpu", when=servable)
def backward(
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    dy: Array,
    *,
    begin_norm_axis: int,
    epsilon: float,
    xp: ArrayModule,
    out: tuple[Array, Array, Array],
) -> None:
    dx, dscale, dbias = out
    rows, terms = (
        _as_rows(x, begin_norm_axis),
        None if dscale is None else xp.empty(x.shape, x.dtype),
    )
    launch_rows(_SOURCE, "layer_norm_grad", xp, rows, scale, dy, dx, terms, epsilon)
    if dscale is not None:
        sum_channels(terms, 1, dscale, xp)
    if dbias is not None:
        sum_channels(dy, 1, dbias, xp)
