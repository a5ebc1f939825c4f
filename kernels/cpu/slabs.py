"""Images with a slab of their channels turned to lie along the lanes.

Then a window of any size or stride, on an image of any width, fills whole vectors.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array
from ..windows import Window
from .scratch import scratch
from .vector import Index, Tensor, lane_count, lanes, least, loop, parts, transpose, width


@functools.lru_cache(256)
def tables(window: Window) -> list[Array]:
    """Where on the padded image each pixel lies, each window starts, and each tap is from there."""
    line, (top, left) = window.padded[1], window.paddings

    def grid(counts: tuple[int, ...], steps: tuple[int, ...]) -> Array:
        return np.tensordot((steps[0] * line, steps[1]), np.indices(counts), 1).ravel()

    pixels = grid(window.image, (1, 1)) + top * line + left
    return [pixels, grid(window.positions, window.strides), grid(window.size, window.dilations)]


def onto_canvas(image: Tensor, places: Tensor, pixels: Tensor, canvas: Tensor) -> None:
    """From [channel, pixel] to [padded pixel, channel], by way of `pixels`."""
    transpose(image, pixels)
    for pixel in loop(0, places.shape[0]):
        canvas[places[pixel]].store(0, pixels[pixel].load())


def off_canvas(canvas: Tensor, places: Tensor, pixels: Tensor, image: Tensor) -> None:
    for pixel in loop(0, places.shape[0]):
        for at, _ in lanes(canvas.shape[1]):
            pixels[pixel].store(at, canvas[places[pixel]].load(at))
    transpose(pixels[:, : image.shape[0]], image)


def shares(x: Array, window: Window) -> list[tuple[Any, ...]]:
    """For each thread, the arguments that its kernel makes a `Slabs` of."""
    count, sizes = (
        lane_count(x.dtype),
        (window.image, window.positions, window.positions, window.size),
    )
    shapes = [(math.prod(size), count) for size in (*sizes, window.padded, window.padded)]
    spans = parts(len(x) * math.ceil(x.shape[1] / count), 4 * x.size)
    return [(*tables(window), *scratch(x, *shapes, part=k), *span) for k, span in enumerate(spans)]


@dataclass
class Slabs:
    """The tables of a window, scratch space with a vector in each row, and a range of slabs."""

    places: Tensor
    corners: Tensor
    taps: Tensor
    pixels: Tensor
    outputs: Tensor
    spare: Tensor
    """As large as `outputs`."""
    weights: Tensor
    canvas: Tensor
    dcanvas: Tensor
    start: Index
    stop: Index

    def __post_init__(self) -> None:
        for name in "pixels", "outputs", "spare", "weights", "canvas", "dcanvas":
            setattr(self, name, getattr(self, name)[:, : width()])  # a width that is known

    def of(self, x: Tensor) -> Iterator[tuple[Index, slice]]:
        """Each one's image and channels."""
        count = (x.shape[1] + width() - 1) // width()
        for slab in loop(self.start, self.stop):
            first = slab % count * width()
            yield slab // count, slice(first, least(first + width(), x.shape[1]))

    def windows(self, size: int, *canvases: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each position, with the rows that its window covers on each of `canvases`."""
        offsets = [self.taps[k] for k in range(size)]
        for position in loop(0, self.corners.shape[0]):
            corner = self.corners[position]
            yield (
                position,
                *([each[corner + k] for k in offsets] for each in canvases),
            )

    def read(self, image: Tensor) -> None:
        onto_canvas(image, self.places, self.pixels, self.canvas)

    def write_outputs(self, image: Tensor) -> None:
        transpose(self.outputs[:, : image.shape[0]], image)

    def write_gradient(self, image: Tensor) -> None:
        off_canvas(self.dcanvas, self.places, self.pixels, image)
