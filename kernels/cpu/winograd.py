"""3×3 convolution by Winograd's F(4×4, 3×3): 36 products to a tile of 16 outputs, not 144.

With d a 6×6 tile of the image and g a filter, the outputs are Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Summed
over channels, each of the 36 products is a matrix product. The gradients are the adjoints of
the same steps. Images are cut into slabs of 16 channels that lie last, so that the transforms
vectorise over them.

The transforms mix all of a tile, and cancel only to rounding. So a NaN or a huge value would reach
outputs whose windows do not hold it, and images that have one are left to im2col.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..windows import Window
from .im2col import Im2col
from .jit import compiled, inlined
from .outliers import as_bits, is_even_below, peak
from .scratch import scratch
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

_BLOCK_TILES = 128
CENTRE = 7
"""The product at (1, 1), which every output gets once."""


def is_possible(channels: int, filters: int, window: Window, groups: int) -> bool:
    """On a smaller image, much of each tile would lie outside it."""
    plain = (*window.size, *window.strides, *window.dilations, groups) == (3, 3, 1, 1, 1, 1, 1)
    return plain and min(window.positions) >= 7 and channels % WIDE == filters % WIDE == 0


def applies(channels: int, filters: int, batch: int, window: Window, groups: int) -> bool:
    """Transforming the filters is repaid only over many tiles."""
    enough = batch * math.prod(window.positions) >= 16 * 48
    return enough and is_possible(channels, filters, window, groups)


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


def to_canvas(images: Array, top: int, left: int, canvas: Array) -> bool:
    """From [image, channel, row, column] into [image, slab, row, column, lane], at (top, left).

    Stops and gives False at an image with an outlier. A search of its own would wait for memory.
    """
    return bool(_bits_to_canvas(as_bits(np.ascontiguousarray(images)), top, left, as_bits(canvas)))


@compiled
def _bits_to_canvas(images: Array, top: int, left: int, canvas: Array) -> bool:
    count, _, height, width = images.shape
    source, target, (slabs, rows, line) = images.ravel(), canvas.ravel(), canvas.shape[1:4]
    for image in range(count):
        largest = 0
        for slab in range(image * slabs, (image + 1) * slabs):
            for row in range(height):
                at = (slab * WIDE * height + row) * width
                to = ((slab * rows + top + row) * line + left) * WIDE
                _transpose(source, at, target, to, WIDE, width, (height * width, WIDE))
                largest = max(largest, peak(target[to : to + WIDE * width]))
        if not is_even_below(largest, images[image]):
            return False
    return True


@compiled
def from_canvas(canvas: Array, top: int, left: int, images: Array) -> None:
    count, channels, height, width = images.shape
    source, target, (rows, line) = canvas.ravel(), images.ravel(), canvas.shape[2:4]
    for slab in range(count * channels // WIDE):
        for row in range(height):
            at = ((slab * rows + top + row) * line + left) * WIDE
            to = (slab * WIDE * height + row) * width
            _transpose(source, at, target, to, width, WIDE, (WIDE, height * width))


@compiled
def transform(step: int, canvas: Array, corners: Array, products: Array, first: int) -> None:
    """Move the tiles at `corners`, each (image, row, column), to or from [36, tile, channel].

    There they start at tile `first`.
    """
    (_, slabs, rows, line, _), pixels, flat = canvas.shape, canvas.ravel(), products.ravel()
    plane = products.shape[1] * slabs * WIDE
    inwards, outwards = (line * WIDE, WIDE, 6 * plane, plane), (6 * plane, plane, line * WIDE, WIDE)
    for tile in range(len(corners)):
        image, row, column = corners[tile, 0], corners[tile, 1], corners[tile, 2]
        for slab in range(slabs):
            pixel = (((image * slabs + slab) * rows + row) * line + column) * WIDE
            product = ((first + tile) * slabs + slab) * WIDE
            if step == FROM_IMAGE:
                _from_image(pixels, pixel, flat, product, inwards)
            elif step == FROM_OUTPUT:
                _from_output(pixels, pixel, flat, product, inwards)
            elif step == TO_OUTPUT:
                _to_output(flat, product, pixels, pixel, outwards)
            else:
                _to_image(flat, product, pixels, pixel, outwards)


FROM_IMAGE, FROM_OUTPUT, TO_OUTPUT, TO_IMAGE = range(4)


class Winograd:
    def __init__(self, x: Array, filters: Array, window: Window) -> None:
        self.x, self.paddings = x, window.paddings
        self.direct = functools.partial(Im2col, x, filters, window, 1)
        self.taps = filters.reshape(*filters.shape[:2], 9)
        self.filter_transform = _FILTER_TRANSFORM.astype(x.dtype)

        down, across = (math.ceil(size / 4) for size in window.positions)
        self.tiles_per_image = down * across
        self.images = max(1, _BLOCK_TILES // self.tiles_per_image)
        self.canvas_size = 4 * down + 2, 4 * across + 2
        self.corners = np.argwhere(np.ones((self.images, down, across))).copy() * (1, 4, 4)
        self.block = math.ceil(len(self.corners) / math.ceil(len(self.corners) / _BLOCK_TILES))

    def forward(self, bias: Array | None, y: Array, start: int, stop: int) -> None:
        inputs, seen, outputs, products, filters = self._scratch((36, *self.taps.shape[1::-1]))
        self._transform_filters(self.taps.swapaxes(0, 1), filters)
        uneven: list[slice] = []
        for images, blocks in self._blocks(start, stop):
            if not to_canvas(self.x[images], *self.paddings, inputs):
                uneven.append(images)
                continue
            for corners in blocks:
                transform(FROM_IMAGE, inputs, corners, seen, 0)
                np.matmul(seen[:, : len(corners)], filters, out=products[:, : len(corners)])
                if bias is not None:
                    products[CENTRE] += bias
                transform(TO_OUTPUT, outputs, corners, products, 0)
            from_canvas(outputs, 0, 0, y[images])
        for images in uneven:  # only now, since im2col takes the scratch space
            self.direct().forward(bias, y, images.start, images.stop)

    def backward(
        self, dy: Array, dx: Array | None, want_filters: bool, start: int, stop: int
    ) -> Array:
        """Fill this part of dx, and give its share of the filters' gradient."""
        shapes = [self.canvas_shape(self.x.shape[1]), *[(36, *self.taps.shape[:2])] * 3]
        inputs, seen, doutputs, dproducts, dinputs, filters, dfilters, part = self._scratch(*shapes)
        self._transform_filters(self.taps, filters)
        doutputs.fill(0)
        dfilters.fill(0)
        uneven: list[slice] = []
        for images, blocks in self._blocks(start, stop):
            if not to_canvas(dy[images], 0, 0, doutputs) or (
                want_filters and not to_canvas(self.x[images], *self.paddings, inputs)
            ):
                uneven.append(images)
                continue
            dinputs.fill(0)
            for corners in blocks:
                tiles, dtiles = seen[:, : len(corners)], dproducts[:, : len(corners)]
                transform(FROM_OUTPUT, doutputs, corners, dproducts, 0)
                if want_filters:
                    transform(FROM_IMAGE, inputs, corners, seen, 0)
                    dfilters += np.matmul(dtiles.mT, tiles, out=part)
                if dx is not None:
                    np.matmul(dtiles, filters, out=tiles)
                    transform(TO_IMAGE, dinputs, corners, seen, 0)
            if dx is not None:
                from_canvas(dinputs, *self.paddings, dx[images])
        total = dfilters.reshape(36, -1).T @ self.filter_transform
        for images in uneven:
            rest = self.direct().backward(dy, dx, want_filters, images.start, images.stop)
            total += rest.reshape(total.shape)
        return total

    def _transform_filters(self, taps: Array, out: Array) -> None:
        np.matmul(self.filter_transform, taps.reshape(-1, 9).T, out=out.reshape(36, -1))

    def canvas_shape(self, channels: int) -> tuple[int, ...]:
        return self.images, channels // WIDE, *self.canvas_size, WIDE

    def _scratch(self, *more: tuple[int, ...]) -> list[Array]:
        """A canvas of zeros and tiles for the inputs, dirty ones for the outputs, and `more`."""
        tiles = self.block | 1  # an even stride would crowd the 36 planes into few cache sets
        sides = [(self.canvas_shape(n), (36, tiles, n)) for n in self.taps.shape[1::-1]]
        arrays = scratch(self.x, *sides[0], *sides[1], *more)
        arrays[0].fill(0)
        return arrays

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[slice, list[Array]]]:
        for first in range(start, stop, self.images):
            images = slice(first, min(first + self.images, stop))
            corners = self.corners[: (images.stop - first) * self.tiles_per_image]
            blocks = [corners[at : at + self.block] for at in range(0, len(corners), self.block)]
            yield images, blocks
