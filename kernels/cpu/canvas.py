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


@dataclass(frozen=True, eq=False)
class Canvas:
    """For one channel of one image. The tables are offsets."""

    size: int
    pixels: Array
    places: Array
    """Where each of `pixels` goes."""
    corners: Array
    """Where each window starts."""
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
            _move(canvas, self.places[:0], canvas, self.places[:0])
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
    inside = np.outer((rows >= 0) & (rows < height), (columns >= 0) & (columns < width)).ravel()
    pixels = _grid(rows, columns, width)[inside]
    down, across = map(np.arange, window.positions)
    corners, taps = _grid(down, across, line), _grid(tops, lefts, line)
    is_the_image = bool(inside.all()) and np.array_equal(pixels, np.arange(height * width))
    return Canvas(inside.size, pixels, np.flatnonzero(inside), corners, taps, is_the_image)


def _axis(window: Window, axis: int) -> tuple[Array, Array]:
    """The pixel that each place holds, and the place of each tap of the first window."""
    stride = window.strides[axis]
    shifts, phases = np.divmod(np.arange(window.size[axis]) * window.dilations[axis], stride)
    used, numbers = np.unique(phases, return_inverse=True)
    length = window.positions[axis] + shifts[-1]
    pixels = np.add.outer(used, stride * np.arange(length)).ravel() - window.paddings[axis]
    return pixels, numbers * length + shifts


def _grid(rows: Array, columns: Array, line: int) -> Array:
    return np.add.outer(rows * line, columns).ravel()


def _move(source: Array, offsets: Array, target: Array, places: Array) -> None:
    """The rest of each plane of `target` becomes zero."""
    source, target = (x.reshape(-1, x.shape[-1]) for x in (source, target))
    spans = parts(len(source), 2 * target.size)
    run([_move_planes(source, offsets, target, places, *span) for span in spans])


@staged
def _move_planes(
    source: Tensor, offsets: Tensor, target: Tensor, places: Tensor, start: Index, stop: Index
) -> None:
    for plane in loop(start, stop):
        fill(target[plane : plane + 1], 0)
        for k in loop(0, offsets.shape[0]):
            target[plane, places[k]] = source[plane, offsets[k]]
