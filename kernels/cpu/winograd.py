"""3×3 convolution by Winograd's F(4×4, 3×3): 36 products to a tile of 16 outputs, not 144.

With d a 6×6 tile of the image and g a filter, the outputs are Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Summed
over channels, each of the 36 products is a matrix product. The gradients are the adjoints of
the same steps. Images are turned channels-last, so that the transforms vectorise over channels.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..windows import Window
from .jit import compiled, inlined
from .simd import SHORT, WIDE, sandwich, transpose_block

# These interpolate at 0, ±1, ±2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_OTHERS = [np.delete(_POINTS, i) for i in range(5)]
_A = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]])
_G = np.vstack([np.vander(_POINTS, 3, increasing=True), [0, 0, 1]]).astype(float)
_G[:5] /= np.array([[np.prod(point - others)] for point, others in zip(_POINTS, _OTHERS)])
_B = np.array(
    [*(np.append(np.poly(others)[::-1], 0) for others in _OTHERS), np.poly(_POINTS)[::-1]]
).T
_FILTER_TRANSFORM = np.kron(_G, _G)

_from_image, _to_image = sandwich(_B.T.tolist()), sandwich(_B.tolist(), add=True)
_to_output, _from_output = sandwich(_A.T.tolist()), sandwich(_A.tolist())

_BLOCK_TILES = 64


def applies(channels: int, filters: int, batch: int, window: Window, groups: int) -> bool:
    """Transforming the filters is repaid only over many tiles, and whole ones."""
    plain = (*window.size, *window.strides, *window.dilations, groups) == (3, 3, 1, 1, 1, 1, 1)
    enough = min(window.positions) >= 7 and batch * math.prod(window.positions) >= 16 * 48
    return plain and enough and channels % WIDE == filters % WIDE == 0


@inlined
def _transpose(
    source: Array,
    at: int,
    target: Array,
    to: int,
    rows: int,
    columns: int,
    strides: tuple[int, int],
) -> None:
    """In square blocks where they fit; the last one may overlap the one before."""
    if rows < SHORT or columns < SHORT:
        for i in range(rows):
            for j in range(columns):
                target[to + j * strides[1] + i] = source[at + i * strides[0] + j]
        return
    for first_row in range(0, rows, SHORT):
        i = min(first_row, rows - SHORT)
        for first_column in range(0, columns, SHORT):
            j = min(first_column, columns - SHORT)
            transpose_block(
                source, at + i * strides[0] + j, target, to + j * strides[1] + i, strides
            )


@compiled
def _to_canvas(images: Array, top: int, left: int, canvas: Array) -> None:
    """From [image, channel, row, column] into [image, row, column, channel], at (top, left)."""
    count, channels, height, width = images.shape
    source, target, (_, rows, line, _) = images.ravel(), canvas.ravel(), canvas.shape
    for n in range(count):
        for first in range(0, channels, WIDE):
            for row in range(height):
                at = ((n * channels + first) * height + row) * width
                to = ((n * rows + top + row) * line + left) * channels + first
                _transpose(source, at, target, to, WIDE, width, (height * width, channels))


@compiled
def _from_canvas(canvas: Array, top: int, left: int, images: Array) -> None:
    count, channels, height, width = images.shape
    source, target, (_, rows, line, _) = canvas.ravel(), images.ravel(), canvas.shape
    for n in range(count):
        for first in range(0, channels, WIDE):
            for row in range(height):
                at = ((n * rows + top + row) * line + left) * channels + first
                to = ((n * channels + first) * height + row) * width
                _transpose(source, at, target, to, width, WIDE, (channels, height * width))


@compiled
def _transform(step: int, canvas: Array, corners: Array, products: Array) -> None:
    """Move the tiles at `corners` between a canvas and [36, tile, channel]."""
    channels, pixels, flat = canvas.shape[3], canvas.ravel(), products.ravel()
    row, plane = canvas.shape[2] * channels, products.shape[1] * channels
    inwards, outwards = (row, channels, 6 * plane, plane), (6 * plane, plane, row, channels)
    for tile, corner in enumerate(corners):
        for first in range(0, channels, WIDE):
            pixel, product = corner * channels + first, tile * channels + first
            if step == _FROM_IMAGE:
                _from_image(pixels, pixel, flat, product, inwards)
            elif step == _FROM_OUTPUT:
                _from_output(pixels, pixel, flat, product, inwards)
            elif step == _TO_OUTPUT:
                _to_output(flat, product, pixels, pixel, outwards)
            else:
                _to_image(flat, product, pixels, pixel, outwards)


_FROM_IMAGE, _FROM_OUTPUT, _TO_OUTPUT, _TO_IMAGE = range(4)


class Winograd:
    def __init__(self, x: Array, filters: Array, window: Window) -> None:
        self.x, self.paddings, self.filter_shape = x, window.paddings, filters.shape
        taps = filters.reshape(*filters.shape[:2], 9).T.reshape(9, -1)
        self.transform = _FILTER_TRANSFORM.astype(x.dtype)
        self.filters = (self.transform @ taps).reshape(36, x.shape[1], len(filters))

        down, across = (math.ceil(size / 4) for size in window.positions)
        self.tiles_per_image = down * across
        self.images = max(1, _BLOCK_TILES // self.tiles_per_image)
        self.canvas_shape = self.images, 4 * down + 2, 4 * across + 2
        pixels = np.arange(math.prod(self.canvas_shape)).reshape(self.canvas_shape)
        self.corners = pixels[:, :-2:4, :-2:4].ravel()
        self.block = math.ceil(len(self.corners) / math.ceil(len(self.corners) / _BLOCK_TILES))

    def forward(self, bias: Array | None, y: Array, start: int, stop: int) -> None:
        (inputs, seen), (outputs, products) = map(self._scratch, self.filters.shape[1:])
        for images, blocks in self._blocks(start, stop):
            _to_canvas(np.ascontiguousarray(self.x[images]), *self.paddings, inputs)
            for corners in blocks:
                _transform(_FROM_IMAGE, inputs, corners, seen)
                np.matmul(seen[:, : len(corners)], self.filters, out=products[:, : len(corners)])
                if bias is not None:
                    products[7] += bias  # the product at (1, 1), which every output gets once
                _transform(_TO_OUTPUT, outputs, corners, products)
            _from_canvas(outputs, 0, 0, y[images])

    def backward(
        self, dy: Array, dx: Array | None, want_filters: bool, start: int, stop: int
    ) -> Array:
        """Fill this part of dx, and give its share of the filters' gradient."""
        (inputs, seen), (doutputs, dproducts) = map(self._scratch, self.filters.shape[1:])
        dinputs, transposed = np.empty_like(inputs), self.filters.swapaxes(1, 2).copy()
        dfilters, part = np.zeros_like(self.filters), np.empty_like(self.filters)
        for images, blocks in self._blocks(start, stop):
            _to_canvas(np.ascontiguousarray(dy[images]), 0, 0, doutputs)
            if want_filters:
                _to_canvas(np.ascontiguousarray(self.x[images]), *self.paddings, inputs)
            dinputs.fill(0)
            for corners in blocks:
                tiles, dtiles = seen[:, : len(corners)], dproducts[:, : len(corners)]
                _transform(_FROM_OUTPUT, doutputs, corners, dproducts)
                if want_filters:
                    _transform(_FROM_IMAGE, inputs, corners, seen)
                    dfilters += np.matmul(tiles.swapaxes(1, 2), dtiles, out=part)
                if dx is not None:
                    np.matmul(dtiles, transposed, out=tiles)
                    _transform(_TO_IMAGE, dinputs, corners, seen)
            if dx is not None:
                _from_canvas(dinputs, *self.paddings, dx[images])
        return (self.transform.T @ dfilters.reshape(36, -1)).reshape(9, *self.filters.shape[1:]).T

    def _scratch(self, channels: int) -> tuple[Array, Array]:
        tiles = self.block | 1  # an even stride would crowd the 36 planes into few cache sets
        shapes = (*self.canvas_shape, channels), (36, tiles, channels)
        return np.zeros(shapes[0], self.x.dtype), np.zeros(shapes[1], self.x.dtype)

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[slice, list[Array]]]:
        for first in range(start, stop, self.images):
            count = min(self.images, stop - first)
            corners = self.corners[: count * self.tiles_per_image]
            blocks = [corners[at : at + self.block] for at in range(0, len(corners), self.block)]
            yield slice(first, first + count), blocks
