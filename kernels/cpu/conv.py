"""Convolution, with the images shared among threads."""

from ..arrays import Array
from ..ops.conv import conv2d
from ..spec import Spec
from ..windows import Pair, Window
from . import winograd
from .im2col import Im2col
from .jit import compiled
from .outliers import is_even
from .product import FLOPS_PER_ELEMENT
from .rows import as_planes, total
from .threads import one_blas_thread, share, share_sum


def _method(
    x: Array, filters: Array, strides: Pair, paddings: Pair, dilations: Pair, groups: int
) -> Im2col | winograd.Winograd:
    window = Window(x.shape[2:], filters.shape[2:], strides, paddings, dilations)
    applies = winograd.applies(x.shape[1], len(filters), len(x), window, groups)
    if applies and is_even(filters[None]):
        return winograd.Winograd(x, filters, window)
    return Im2col(x, filters, window, groups)


@compiled
def _channel_sums(dy: Array, sums: Array, start: int, stop: int) -> None:
    for channel in range(len(sums)):
        wide = 0.0
        for n in range(start, stop):
            wide += total(dy[n, channel])
        sums[channel] = wide


def _work(y: Array, filters: Array) -> int:
    return int(y.size + y.size * filters[0].size // FLOPS_PER_ELEMENT)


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
    with one_blas_thread():
        method = _method(x, filters, strides, paddings, dilations, groups)
        share(method.forward, len(x), _work(out, filters), bias, out)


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
    if dx is not None or dfilters is not None:
        with one_blas_thread():
            method = _method(x, filters, strides, paddings, dilations, groups)
            parts = share(method.backward, len(x), _work(dy, filters), dy, dx, dfilters is not None)
        if dfilters is not None:
            dfilters[...] = sum(parts[1:], parts[0]).reshape(filters.shape)
    if dbias is not None:
        share_sum(_channel_sums, len(dy), dy.size, as_planes(dy), dbias)
