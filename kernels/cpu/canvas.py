"""Padded images, laid out so that a window of any stride moves by one place at a time.

Along each axis, the pixels that are a stride apart lie side by side, and those that no window
covers are left out.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..windows import Window
from .scratch import SHARED, scratch
from .vector import Index, Tensor, fill, loop, parts, run, staged

Grid = tuple[Array, Array]
"""The offsets of rows and those of columns, which add up."""
_NOWHERE: Grid = np.arange(0), np.arange(0)


@dataclass(frozen=True, eq=False)
class Canvas:
    """For one channel of one image. The tables are offsets, and none is as large as the image."""

    size: int
    pixels: Grid
    places: Grid
    """Where each of `pixels` goes."""
    lines: Array
    """Where the first window of each line starts. `across` of them follow one another."""
    across: int
    taps: Array
    """From there."""
    is_the_image: bool

    def holding(self, x: Array) -> Array:
        """[image, channel, place]"""
        planes = np.ascontiguousarray(x).reshape(*x.shape[:2], -1)
        if self.is_the_image:
            return planes
        _move(planes, self.pixels, canvas := self._room(x), self.places)
        return canvas

    def for_gradient(self, dx: Array, *, zeros: bool) -> Array:
        canvas = dx.reshape(*dx.shape[:2], -1) if self.is_the_image else self._room(dx)
        if zeros:
            _move(canvas, _NOWHERE, canvas, _NOWHERE)
        return canvas

    def copy_out(self, canvas: Array, dx: Array) -> None:
        if not self.is_the_image:
            _move(canvas, self.places, dx.reshape(*dx.shape[:2], -1), self.pixels)

    def _room(self, images: Array) -> Array:
        return scratch(images, (*images.shape[:2], self.size), part=SHARED)[0]


@functools.lru_cache(256)
def canvas_for(window: Window) -> Canvas:
    (rows, tops), (columns, lefts) = (_axis(window, axis) for axis in range(2))
    (height, width), line = window.image, len(columns)
    down, along = (
        np.flatnonzero((k >= 0) & (k < n)) for k, n in ((rows, height), (columns, width))
    )
    pixels, places = (rows[down] * width, columns[along]), (down * line, along)
    lines, taps = np.arange(window.positions[0]) * line, np.add.outer(tops * line, lefts).ravel()
    is_the_image = all(map(np.array_equal, (rows, columns), map(np.arange, window.image)))
    return Canvas(len(rows) * line, pixels, places, lines, window.positions[1], taps, is_the_image)


def _axis(window: Window, axis: int) -> tuple[Array, Array]:
    """The pixel that each place holds, and the place of each tap of the first window."""
    stride = window.strides[axis]
    shifts, phases = np.divmod(np.arange(window.size[axis]) * window.dilations[axis], stride)
    used, numbers = np.unique(phases, return_inverse=True)
    length = window.positions[axis] + shifts[-1]
    pixels = np.add.outer(used, stride * np.arange(length)).ravel() - window.paddings[axis]
    return pixels, numbers * length + shifts


def _move(source: Array, offsets: Grid, target: Array, places: Grid) -> None:
    """The rest of each plane of `target` becomes zero."""
    source, target = (x.reshape(-1, x.shape[-1]) for x in (source, target))
    spans = parts(len(source), 2 * target.size)
    run([_move_planes(source, target, *span, *offsets, *places) for span in spans])


@staged
def _move_planes(source: Tensor, target: Tensor, start: Index, stop: Index, *grids: Tensor) -> None:
    rows, columns, to_rows, to_columns = grids
    for plane in loop(start, stop):
        fill(target[plane : plane + 1], 0)
        for i in loop(0, rows.shape[0]):
            line, to_line = source[plane, rows[i] :], target[plane, to_rows[i] :]
            for j in loop(0, columns.shape[0]):
                to_line[to_columns[j]] = line[columns[j]]
