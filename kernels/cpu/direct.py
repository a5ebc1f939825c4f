"""Convolution as products that read the image where it lies, with filters along the lanes.

A product takes its left operand a number at a time, so tables of where the windows start and where
their taps lie can stand in for im2col's copy.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array
from ..windows import Window
from .elementwise import copy
from .gemm import FLOPS_PER_ELEMENT
from .rows import as_planes, as_rows
from .scratch import SHARED, scratch
from .slabs import off_canvas, tables
from .vector import (
    NARROW,
    Size,
    Tensor,
    blocks,
    fill,
    first_lanes,
    lanes,
    loop,
    panel,
    parts,
    product,
    run,
    staged,
    transpose,
)

_POSITIONS = 256
"""The outputs that are made at once."""


@dataclass(frozen=True)
class _Gathered:
    """The matrix of `values[rows[i] + columns[j]]`, or without `columns` of `values[rows[i]]`."""

    values: Tensor
    rows: Tensor
    columns: Tensor | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.rows.shape[0], self.columns.shape[0] if self.columns else self.values.shape[1]

    def __getitem__(self, row: Size) -> Any:
        first = self.rows[row]
        return _Gathered(self.values[first:], self.columns) if self.columns else self.values[first]


@staged
def _forward(x: Tensor, filters: Tensor, bias: Tensor | None, y: Tensor, *rest: Tensor) -> None:
    corners, taps, *space = rest
    packed, outputs = (each[:, : panel()] for each in space)
    for some in blocks(filters.shape[0], panel()):
        count = some.stop - some.start
        transpose(filters[some], packed)
        for image in loop(0, x.shape[0]):
            for block in blocks(corners.shape[0], _POSITIONS):
                results = outputs[: block.stop - block.start]
                product(_Gathered(x[image], corners[block], taps), packed, results)
                for at, _ in lanes(panel()) if bias else ():
                    shift = bias and bias[some].load(at, first_lanes(count - at))
                    for row in loop(0, results.shape[0]):
                        results[row].add(at, shift)
                transpose(results[:, :count], y[image, some, block])


@staged
def _filter_gradient(x: Tensor, dy: Tensor, dfilters: Tensor, *rest: Tensor) -> None:
    corners, taps, *space = rest
    sums, given = (each[:, : panel()] for each in space)
    for some in blocks(dfilters.shape[0], panel()):
        fill(sums, 0)
        for image in loop(0, x.shape[0]):
            for block in blocks(corners.shape[0], _POSITIONS):
                transpose(dy[image, some, block], given)
                product(_Gathered(x[image], taps, corners[block]), given, sums, add=True)
        transpose(sums[:, : some.stop - some.start], dfilters[some])


@staged
def _image_gradient(dy: Tensor, filters: Tensor, dx: Tensor, *rest: Tensor) -> None:
    """Here the channels lie along the lanes, and each tap adds a product to the padded image."""
    places, corners, taps, packed, given, *space = rest
    pixels, canvas = (each[:, : panel()] for each in space)
    for some in blocks(dx.shape[1], panel()):
        for number in loop(0, filters.shape[0]):
            transpose(filters[number, some], packed[:, number, : panel()])
        for image in loop(0, dx.shape[0]):
            fill(canvas, 0)
            for block in blocks(corners.shape[0], _POSITIONS):
                turned = given[: block.stop - block.start, : filters.shape[0]]
                transpose(dy[image, :, block], turned)
                for k in loop(0, taps.shape[0]):
                    product(
                        turned, packed[k], _Gathered(canvas[taps[k] :], corners[block]), add=True
                    )
            off_canvas(canvas, places, pixels, dx[image, some])


@functools.lru_cache(256)
def _taps(window: Window, channels: int) -> Array:
    """Of all channels, from a window's corner in the first."""
    return np.add.outer(np.arange(channels) * math.prod(window.padded), tables(window)[2]).ravel()


def _padded(x: Array, window: Window) -> Array:
    if not any(window.paddings):
        return as_rows(x)
    (padded,) = scratch(x, (*x.shape[:2], *window.padded), part=SHARED)
    padded.fill(0)
    copy(x, window.interior(padded))
    return as_rows(padded)


def _shares(y: Array, filters: Array, lanes: int) -> list[tuple[slice, slice]]:
    """The images of each thread, and its part of the `lanes` filters or channels.

    Cutting those spares each thread packing the others' filters.
    """
    work, columns = y.size * (1 + filters[0].size // FLOPS_PER_ELEMENT), NARROW.columns(y.dtype)
    by_images, by_panels = parts(len(y), work), parts(math.ceil(lanes / columns), work)
    if len(y) > 1 and math.ceil(lanes / columns) % len(parts(y.size, work)):
        return [(slice(*span), slice(None)) for span in by_images]
    return [(slice(None), slice(start * columns, stop * columns)) for start, stop in by_panels]


def _with_panels(kernel: Callable[..., Any], *arguments: Any, part: int, window: Window) -> Any:
    x, columns = arguments[0], NARROW.columns(arguments[0].dtype)
    taps = _taps(window, x.shape[1] // math.prod(window.padded))
    space = scratch(x, (len(taps), columns), (_POSITIONS, columns), part=part)
    return kernel(*arguments, tables(window)[1], taps, *space)


def forward(x: Array, filters: Array, bias: Array | None, y: Array, window: Window) -> None:
    padded, rows, planes, jobs = _padded(x, window), as_rows(filters), as_planes(y), []
    for k, (images, some) in enumerate(_shares(y, filters, len(filters))):
        arrays = padded[images], rows[some], None if bias is None else bias[some]
        jobs.append(_with_panels(_forward, *arrays, planes[images, some], part=k, window=window))
    run(jobs)


def filter_gradient(x: Array, dy: Array, dfilters: Array, window: Window) -> None:
    padded, planes, jobs, others = _padded(x, window), as_planes(dy), [], []
    for k, (images, some) in enumerate(_shares(dy, dfilters, len(dfilters))):
        own = np.empty_like(dfilters) if images.start else dfilters
        others += [own] if images.start else []
        arrays = padded[images], planes[images, some], as_rows(own)[some]
        jobs.append(_with_panels(_filter_gradient, *arrays, part=k, window=window))
    run(jobs)
    for own in others:
        dfilters += own


def image_gradient(dy: Array, filters: Array, dx: Array, window: Window) -> None:
    columns, count, jobs = NARROW.columns(dy.dtype), len(filters), []
    shapes = [(math.prod(window.size), count + 1, columns), (_POSITIONS, count + columns)]
    shapes += [(math.prod(size), columns) for size in (window.image, window.padded)]
    given, taps, planes = as_planes(dy), as_planes(filters), as_planes(dx)
    for k, (images, some) in enumerate(_shares(dy, filters, dx.shape[1])):
        arrays = given[images], taps[:, some], planes[images, some]
        jobs.append(_image_gradient(*arrays, *tables(window), *scratch(dy, *shapes, part=k)))
    run(jobs)
