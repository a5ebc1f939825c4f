"""Layer and RMS normalisation, with a team of threads for each row."""

import functools
import math

from ..arrays import Array, ArrayModule
from ..ops.normalization import layer_norm, rms_norm
from .channel_sums import sum_channels
from .launch import read, servable
from .rows import launch_rows

_LAYER, _RMS = (f"constexpr bool CENTRED = {flag};\n" + read("normalization") for flag in (1, 0))


def _as_rows(x: Array, first_axis: int) -> Array:
    return x.reshape(-1, math.prod(x.shape[first_axis:]))


def _forward(
    source: str,
    x: Array,
    scale: Array | None,
    bias: Array | None = None,
    *,
    begin_norm_axis: int,
    epsilon: float,
    xp: ArrayModule,
    out: Array,
) -> None:
    launch_rows(source, "layer_norm", xp, _as_rows(x, begin_norm_axis), scale, bias, out, epsilon)


def _backward(
    source: str,
    x: Array,
    scale: Array | None,
    *others: Array,
    begin_norm_axis: int,
    epsilon: float,
    xp: ArrayModule,
    out: tuple[Array, ...],
) -> None:
    (dx, dscale, dbias, *_), dy = (*out, None), others[-1]
    terms = None if dscale is None else xp.empty(x.shape, x.dtype)
    rows = _as_rows(x, begin_norm_axis)
    launch_rows(source, "layer_norm_grad", xp, rows, scale, dy, dx, terms, epsilon)
    if dscale is not None:
        sum_channels(terms, 1, dscale, xp)
    if dbias is not None:
        sum_channels(dy, 1, dbias, xp)


for declared, source in (layer_norm, _LAYER), (rms_norm, _RMS):
    declared.fast("gpu", when=servable)(functools.partial(_forward, source))
    declared.fast_backward("gpu", when=servable)(functools.partial(_backward, source))
