"""Convolution with one filter for each channel."""

from typing import Any

import numpy as np

from ..arrays import Array
from ..windows import Window
from .rows import as_planes, as_rows
from .slabs import Slabs, shares
from .vector import Register, Tensor, fill, first_lanes, lane_count, run, staged, transpose


def _factors(filters: Tensor, slabs: Slabs, size: int) -> list[Any]:
    transpose(filters, slabs.weights)
    return [slabs.weights[k].load() for k in range(size)]


@staged
def _forward(
    x: Tensor, filters: Tensor, bias: Tensor | None, y: Tensor, *share: Any, size: int
) -> None:
    slabs = Slabs(*share)
    fill(slabs.canvas, 0)
    for image, channels in slabs.of(x):
        slabs.read(x[image, channels])
        factors = _factors(filters[channels], slabs, size)
        first = bias[channels].load(0, first_lanes(channels.stop - channels.start)) if bias else 0
        for position, window in slabs.windows(size, slabs.canvas):
            slabs.outputs[position].store(
                0, sum((w * tap.load() for w, tap in zip(factors, window)), first)
            )
        slabs.write_outputs(y[image, channels])


@staged
def _backward(
    x: Tensor,
    filters: Tensor,
    dy: Tensor,
    dx: Tensor | None,
    dfilters: Tensor | None,
    *share: Any,
    size: int,
) -> None:
    """`dfilters` is [tap, channel], with room for a whole last slab."""
    slabs = Slabs(*share)
    fill(slabs.canvas, 0)
    for image, channels in slabs.of(x):
        transpose(dy[image, channels], slabs.outputs)
        if dfilters:
            slabs.read(x[image, channels])
            sums = [Register() for _ in range(size)]
            for position, window in slabs.windows(size, slabs.canvas):
                given = slabs.outputs[position].load()
                for register, tap in zip(sums, window):
                    register.value += given * tap.load()
            for k, register in enumerate(sums):
                dfilters[k].add(channels.start, register.value)
        if dx:
            fill(slabs.dcanvas, 0)
            factors = _factors(filters[channels], slabs, size)
            for position, window in slabs.windows(size, slabs.dcanvas):
                given = slabs.outputs[position].load()
                for factor, tap in zip(factors, window):
                    tap.add(0, factor * given)
            slabs.write_gradient(dx[image, channels])


def forward(x: Array, filters: Array, bias: Array | None, y: Array, window: Window) -> None:
    arrays = as_planes(x), as_rows(filters), bias, as_planes(y)
    run([_forward(*arrays, *share, size=filters[0].size) for share in shares(x, window)])


def backward(
    x: Array, filters: Array, dy: Array, dx: Array, dfilters: Array, window: Window
) -> None:
    arrays = as_planes(x), as_rows(filters), as_planes(dy), None if dx is None else as_planes(dx)
    each, size = shares(x, window), filters[0].size
    sums = np.zeros((len(each), size, len(filters) + lane_count(x.dtype)), x.dtype)
    owns = [None] * len(each) if dfilters is None else sums
    run([_backward(*arrays, own, *share, size=size) for own, share in zip(owns, each)])
    if dfilters is not None:
        dfilters[...] = sums.sum(0)[:, : len(filters)].T.reshape(filters.shape)
