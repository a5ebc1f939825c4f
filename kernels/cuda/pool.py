"""Pooling, in one launch each way."""

from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from ..ops.pool import pool2d
from ..windows import Pair, Window
from .launch import Kernels, cached, servable
from .windows import with_window


@cached
def _kernels(xp: ArrayModule, dtype: np.dtype[Any], pool_type: str, *window: Pair) -> Kernels:
    return with_window("pool", xp, dtype, Window(*window), MAX=pool_type == "max")


@pool2d.fast("gpu", when=servable)
def forward(
    x: Array,
    *,
    ksize: Pair,
    pool_type: str,
    strides: Pair | None,
    paddings: Pair,
    xp: ArrayModule,
    out: Array,
) -> None:
    kernels = _kernels(xp, x.dtype, pool_type, x.shape[2:], ksize, strides or ksize, paddings)
    kernels.each("pool", out.size, out, x)


@pool2d.fast_backward("gpu", when=servable)
def backward(
    x: Array,
    y: Array,
    dy: Array,
    *,
    ksize: Pair,
    pool_type: str,
    strides: Pair | None,
    paddings: Pair,
    xp: ArrayModule,
    out: Array,
) -> None:
    kernels = _kernels(xp, x.dtype, pool_type, x.shape[2:], ksize, strides or ksize, paddings)
    kernels.each("pool_grad", x.size, out, x, y, dy)
