"""Convolution: the whole batch unfolded by im2col, then one cuBLAS product for each result."""

import math
from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from ..ops.conv import conv2d
from ..spec import Shape, Spec
from ..windows import Pair, Window
from .channel_sums import sum_channels
from .launch import Kernels, cached, servable
from .windows import with_window


def _fits_cublas(x: Spec, filters: Spec, *others: Spec | None, paddings: Pair) -> bool:
    """cuBLAS takes a matrix's sides as C ints."""
    padded = (size + 2 * padding for size, padding in zip(x.shape[2:], paddings))
    return servable(x, filters, *others) and x.shape[0] * math.prod(padded) < 2**31


@cached
def _kernels(
    xp: ArrayModule, dtype: np.dtype[Any], image: Shape, filters: Shape, *steps: Pair
) -> Kernels:
    window = Window(image[1:], filters[2:], *steps)
    return with_window("conv", xp, dtype, window, CHANNELS=image[0], FILTERS=filters[0])


def _matrices(groups: int, rows: int, columns: int) -> Shape:
    """One group makes a plain matrix, which CuPy hands to cuBLAS transposed without a copy."""
    return (rows, columns) if groups == 1 else (groups, rows // groups, columns)


def _columns(kernels: Kernels, x: Array, filters: Array, groups: int, width: int) -> Array:
    depth = filters.size // len(filters)
    columns = kernels.xp.empty(_matrices(groups, groups * depth, width), x.dtype)
    kernels.each("im2col", x.shape[1] * width, columns, x, width)
    return columns


@conv2d.fast("gpu", when=_fits_cublas)
def forward(
    x: Array,
    filters: Array,
    bias: Array | None,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
    xp: ArrayModule,
    out: Array,
) -> None:
    kernels = _kernels(xp, x.dtype, x.shape[1:], filters.shape, strides, paddings, dilations)
    count, width = len(filters), out.size // len(filters)
    weights = filters.reshape(_matrices(groups, count, filters.size // count))
    products = xp.matmul(weights, _columns(kernels, x, filters, groups, width))
    kernels.each("from_products", out.size, out, products, bias, width)


@conv2d.fast_backward("gpu", when=_fits_cublas)
def backward(
    x: Array,
    filters: Array,
    bias: Spec | None,
    dy: Array,
    *,
    strides: Pair,
    paddings: Pair,
    dilations: Pair,
    groups: int,
    xp: ArrayModule,
    out: tuple[Array, Array, Array],
) -> None:
    dx, dfilters, dbias = out
    count, width = len(filters), dy.size // len(filters)
    if dbias is not None:
        sum_channels(dy, width // len(dy), dbias, xp)
    if dx is None and dfilters is None:
        return
    kernels = _kernels(xp, x.dtype, x.shape[1:], filters.shape, strides, paddings, dilations)
    weights_shape = _matrices(groups, count, filters.size // count)
    dproducts = xp.empty(_matrices(groups, count, width), dy.dtype)
    kernels.each("to_products", dy.size, dproducts, dy, width)
    if dx is not None:
        transposed = filters.reshape(weights_shape).swapaxes(-1, -2)
        kernels.each("col2im", dx.size, dx, xp.matmul(transposed, dproducts), width)
    if dfilters is not None:
        columns = _columns(kernels, x, filters, groups, width)
        xp.matmul(dproducts, columns.swapaxes(-1, -2), out=dfilters.reshape(weights_shape))
