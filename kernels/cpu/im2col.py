"""Convolution as matrix products with unfolded windows, in blocks that stay in cache."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..ops.conv import by_group
from ..windows import Window
from .jit import compiled
from .scratch import scratch
from .simd import SHORT, add_short, copy_every_other, copy_short

_BLOCK_BYTES = 1 << 20
_LEAST_COLUMNS = 256  # fewer would not repay BLAS's packing of the filters


@compiled
def _unfold(images: Array, taps: Array, rows: Array, width: int, step: int, columns: Array) -> None:
    """Each tap sees a run of `width` values, `step` apart, in each output row."""
    to, whole = 0, width - width % SHORT if step <= 2 else 0
    for tap in taps:
        for row in rows:
            for i in range(0, whole, SHORT):
                if step == 1:
                    copy_short(images, tap + row + i, columns, to + i, ())
                else:
                    copy_every_other(images, tap + row + 2 * i, columns, to + i, ())
            for i in range(whole, width):
                columns[np.uintp(to + i)] = images[np.uintp(tap + row + i * step)]
            to += width


@compiled
def _fold(columns: Array, taps: Array, rows: Array, width: int, step: int, images: Array) -> None:
    at, whole = 0, width - width % SHORT if step == 1 else 0
    for tap in taps:
        for row in rows:
            for i in range(0, whole, SHORT):
                add_short(columns, at + i, images, tap + row + i, ())
            for i in range(whole, width):
                images[np.uintp(tap + row + i * step)] += columns[np.uintp(at + i)]
            at += width


@functools.lru_cache(256)
def _offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return np.tensordot(strides, np.indices(counts), 1).ravel()


class Im2col:
    """A block is several small images, or a band of rows of a large one.

    Each image has a product of its own, which BLAS reads and writes where it lies. But very small
    ones are `merged` into one product, through a copy.
    """

    def __init__(self, x: Array, filters: Array, window: Window, groups: int) -> None:
        self.x, self.window, self.filters = x, window, by_group(filters, groups)
        height, self.width = window.positions
        self.depth = x.shape[1] * math.prod(window.size)
        columns = max(_BLOCK_BYTES // (x.itemsize * (self.depth + len(filters))), _LEAST_COLUMNS)
        self.images = min(max(1, columns // (height * self.width)), max(1, len(x)))
        self.band = math.ceil(height / math.ceil(height * self.width / columns))
        self.merged = self.images > 1 and height * self.width < _LEAST_COLUMNS

        rows, line = window.padded
        plane, (down, across) = rows * line, window.dilations
        apart, together = (1, self.images) if self.merged else (self.images, 1)
        image = x.shape[1] * plane
        self.taps = _offsets((apart, x.shape[1], *window.size), (image, plane, down * line, across))
        self.rows = _offsets((together, height), (image, window.strides[0] * line))

    def forward(self, bias: Array | None, y: Array, start: int, stop: int) -> None:
        padded, _, columns = self._scratch()
        for images, bands in self._blocks(start, stop):
            source = self._pad(self.x[images], padded)
            for band in bands:
                block = y[images, :, band]
                product = self._matrices(block)
                np.matmul(self.filters, self._unfolded(source, band, product, columns), out=product)
                if bias is not None:
                    product += bias.reshape(len(self.filters), -1, 1)
                if self.merged:
                    block[...] = product.reshape(-1, len(block), *block.shape[2:]).swapaxes(0, 1)

    def backward(
        self, dy: Array, dx: Array | None, want_filters: bool, start: int, stop: int
    ) -> Array:
        """Fill this part of dx, and give its share of the filters' gradient."""
        padded, dpadded, columns = self._scratch()
        dfilters = np.zeros_like(self.filters)
        for images, bands in self._blocks(start, stop):
            source = self._pad(self.x[images], padded)
            if dx is not None:
                dpadded.fill(0)
            for band in bands:
                dproduct = self._matrices(dy[images, :, band])
                if want_filters:
                    parts = dproduct @ self._unfolded(source, band, dproduct, columns).mT
                    dfilters += parts.sum(0) if len(parts) > 1 else parts[0]
                if dx is not None:
                    np.matmul(self.filters.mT, dproduct, out=self._beside(dproduct, columns))
                    _fold(columns, *self._runs(band, dproduct), dpadded.ravel())
            if dx is not None:
                dx[images] = self.window.interior(dpadded)[: len(source)]
        return dfilters

    def _scratch(self) -> list[Array]:
        """Padded images, their gradient, and columns."""
        canvas = self.images, self.x.shape[1], *self.window.padded
        arrays = scratch(
            self.x, canvas, canvas, (self.depth * self.images * self.band * self.width,)
        )
        arrays[0].fill(0)
        return arrays

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[slice, list[slice]]]:
        tops = range(0, self.window.positions[0], self.band)
        bands = [slice(top, top + self.band) for top in tops]
        for first in range(start, stop, self.images):
            yield slice(first, min(first + self.images, stop)), bands

    def _pad(self, images: Array, padded: Array) -> Array:
        if not any(self.window.paddings):
            return np.ascontiguousarray(images)
        self.window.interior(padded)[: len(images)] = images
        return padded[: len(images)]

    def _matrices(self, block: Array) -> Array:
        """Outputs as [product, group, filter, position]: a view, unless images are merged."""
        stacked = block.swapaxes(0, 1)[None] if self.merged else block
        return stacked.reshape(len(stacked), *self.filters.shape[:2], -1)

    def _beside(self, product: Array, columns: Array) -> Array:
        """The columns that `product` is made of, as [product, group, tap, position]."""
        count, groups, _, positions = product.shape
        return columns[: count * self.depth * positions].reshape(count, groups, -1, positions)

    def _runs(self, band: slice, product: Array) -> tuple[Array, Array, int, int]:
        rows = self.rows[band.start : band.start + product.shape[3] // self.width]
        return self.taps[: len(product) * self.depth], rows, self.width, self.window.strides[1]

    def _unfolded(self, source: Array, band: slice, product: Array, columns: Array) -> Array:
        _unfold(source.ravel(), *self._runs(band, product), columns)
        return self._beside(product, columns)
