"""Winograd's method for small images with many channels, whose transformed filters fit no cache.

Threads that each took some images would each transform and read all the filters. Here they share
each stage instead: the images for the transforms, and the 36 matrices for the products.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..windows import Window
from . import winograd
from .gemm import gemm
from .outliers import is_even
from .scratch import SHARED, scratch
from .threads import share

_LEAST_FILTERS = 96 * 96
_MOST_FILTERS = 512 * 512
"""Of channels times filters. Transformed, these take 36 times as many values."""
_LEAST_TILES, _MOST_TILES = 64, 256


def method(x: Array, filters: Array, window: Window, groups: int) -> "DeepWinograd | None":
    tiles = math.prod(math.ceil(size / 4) for size in window.positions)
    is_deep = _LEAST_FILTERS <= filters.size // 9 <= _MOST_FILTERS
    fits = is_deep and len(x) * tiles >= _LEAST_TILES and tiles <= _MOST_TILES
    if fits and winograd.is_possible(x.shape[1], len(filters), window, groups):
        return DeepWinograd(x, filters, window) if is_even(filters[None]) else None
    return None


class DeepWinograd:
    """Each pass gives False if it meets an outlier, and must then be done in another way."""

    def __init__(self, x: Array, filters: Array, window: Window) -> None:
        self.x, self.tiling = x, winograd.Winograd(x, filters, window)
        self.images = min(_MOST_TILES // self.tiling.tiles_per_image, len(x))

    def forward(self, bias: Array | None, y: Array) -> bool:
        filters, inputs, products = self._prepared()
        for images, tiles in self._batches():
            if not self._inwards(winograd.FROM_IMAGE, self.x[images], inputs):
                return False
            gemm(inputs[:, tiles], filters.mT, products[:, tiles])
            if bias is not None:
                products[winograd.CENTRE] += bias
            self._outwards(winograd.TO_OUTPUT, products, y[images])
        return True

    def backward(self, dy: Array, dx: Array | None, dfilters: Array | None) -> bool:
        filters, inputs, dproducts = self._prepared(transformed=dx is not None)
        for images, tiles in self._batches():
            if not self._inwards(winograd.FROM_OUTPUT, dy[images], dproducts):
                return False
            if dx is not None:
                gemm(dproducts[:, tiles], filters, inputs[:, tiles])
                self._outwards(winograd.TO_IMAGE, inputs, dx[images])
            if dfilters is not None:
                if not self._inwards(winograd.FROM_IMAGE, self.x[images], inputs):
                    return False
                is_last = images.stop == len(dy)  # then the filters are needed no more
                part = filters if is_last or dx is None else np.empty_like(filters)
                gemm(dproducts[:, tiles].mT, inputs[:, tiles], part)
                own = np.empty_like(dfilters) if images.start else dfilters
                gemm(part.reshape(36, -1).T, self.tiling.filter_transform, own.reshape(-1, 9))
                if images.start:
                    dfilters += own
        return True

    def _prepared(self, transformed: bool = True) -> list[Array]:
        """The filters, and room for the tiles of the inputs and of the outputs."""
        taps, tiles = self.tiling.taps, self.images * self.tiling.tiles_per_image | 1
        shapes = (36, *taps.shape[:2]), (36, tiles, taps.shape[1]), (36, tiles, len(taps))
        arrays = scratch(self.x, *shapes, part=SHARED)
        if transformed:
            gemm(self.tiling.filter_transform, taps.reshape(-1, 9).T, arrays[0].reshape(36, -1))
        return arrays

    def _batches(self) -> Iterator[tuple[slice, slice]]:
        for first in range(0, len(self.x), self.images):
            count = min(self.images, len(self.x) - first)
            yield slice(first, first + count), slice(count * self.tiling.tiles_per_image)

    def _canvases(
        self, images: Array, start: int, stop: int
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Some images, a canvas of zeros for them, and where their tiles lie on it."""
        (canvas,) = scratch(images, self.tiling.canvas_shape(images.shape[1]))
        for first in range(start, stop, len(canvas)):
            count = min(len(canvas), stop - first)
            canvas[:count] = 0
            corners = self.tiling.corners[: count * self.tiling.tiles_per_image]
            yield slice(first, first + count), canvas, corners

    def _inwards(self, step: int, images: Array, tiles: Array) -> bool:
        margins = self.tiling.paddings if step == winograd.FROM_IMAGE else (0, 0)

        def part(start: int, stop: int) -> bool:
            for some, canvas, corners in self._canvases(images, start, stop):
                if not winograd.to_canvas(images[some], *margins, canvas):
                    return False
                first = some.start * self.tiling.tiles_per_image
                winograd.transform(step, canvas, corners, tiles, first)
            return True

        return all(share(part, len(images), 4 * images.size))

    def _outwards(self, step: int, tiles: Array, images: Array) -> None:
        margins = self.tiling.paddings if step == winograd.TO_IMAGE else (0, 0)

        def part(start: int, stop: int) -> None:
            for some, canvas, corners in self._canvases(images, start, stop):
                first = some.start * self.tiling.tiles_per_image
                winograd.transform(step, canvas, corners, tiles, first)
                winograd.from_canvas(canvas, *margins, images[some])

        share(part, len(images), 4 * images.size)
