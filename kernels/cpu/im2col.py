"""Convolution as matrix products with unfolded windows, in blocks that stay in cache."""

import math
from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..ops.conv import by_group
from ..windows import Window
from .jit import compiled
from .simd import SHORT, add_short, copy_short

_BLOCK_BYTES = 1 << 19
_LEAST_COLUMNS = 256  # fewer would not repay BLAS's packing of the filters


@compiled
def _unfold(images: Array, taps: Array, rows: Array, width: int, step: int, columns: Array) -> None:
    """Each tap sees a run of `width` values, `step` apart, in each output row."""
    to, whole = 0, width - width % SHORT if step == 1 else 0
    for tap in taps:
        for row in rows:
            for i in range(0, whole, SHORT):
                copy_short(images, tap + row + i, columns, to + i, ())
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


def _offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return np.tensordot(strides, np.indices(counts), 1).ravel()


class Im2col:
    """A block is several small images, or a band of rows of a large one."""

    def __init__(self, x: Array, filters: Array, window: Window, groups: int) -> None:
        self.x, self.window, self.filters = x, window, by_group(filters, groups)
        height, self.width = window.positions
        depth = x.shape[1] * math.prod(window.size)
        columns = max(_BLOCK_BYTES // (x.itemsize * (depth + len(filters))), _LEAST_COLUMNS)
        self.images = min(max(1, columns // (height * self.width)), max(1, len(x)))
        self.band = math.ceil(height / math.ceil(height * self.width / columns))

        rows, line = window.padded
        plane, (down, across) = rows * line, window.dilations
        self.taps = _offsets((x.shape[1], *window.size), (plane, down * line, across))
        self.rows = _offsets((self.images, height), (x.shape[1] * plane, window.strides[0] * line))

    def forward(self, bias: Array | None, y: Array, start: int, stop: int) -> None:
        padded, columns, products = self._scratch()
        for images, bands in self._blocks(start, stop):
            source = self._pad(self.x[images], padded)
            for band in bands:
                target = y[images, :, band]
                product = self._matrices(products, target, len(self.filters[0]))
                np.matmul(self.filters, self._unfolded(source, band, target, columns), out=product)
                result = self._like(product, target)
                np.add(result, 0 if bias is None else bias[:, None, None], out=target)

    def backward(
        self, dy: Array, dx: Array | None, want_filters: bool, start: int, stop: int
    ) -> Array:
        """Fill this part of dx, and give its share of the filters' gradient."""
        padded, columns, products = self._scratch()
        dpadded, dfilters = np.empty_like(padded), np.zeros_like(self.filters)
        for images, bands in self._blocks(start, stop):
            source = self._pad(self.x[images], padded)
            if dx is not None:
                dpadded.fill(0)
            for band in bands:
                block = dy[images, :, band]
                dproduct = self._matrices(products, block, len(self.filters[0]))
                np.copyto(self._like(dproduct, block), block)
                if want_filters:
                    dfilters += dproduct @ self._unfolded(source, band, block, columns).swapaxes(
                        1, 2
                    )
                if dx is not None:
                    dcolumns = self._matrices(columns, block, self.filters.shape[2])
                    np.matmul(self.filters.swapaxes(1, 2), dproduct, out=dcolumns)
                    _fold(columns, *self._runs(band, block), dpadded.ravel())
            if dx is not None:
                dx[images] = self.window.interior(dpadded)[: len(source)]
        return dfilters

    def _scratch(self) -> tuple[Array, Array, Array]:
        positions, dtype = self.images * self.band * self.width, self.x.dtype
        return (
            self.window.canvas(self.x[: self.images], 0, np),
            np.empty(len(self.taps) * positions, dtype),
            np.empty(math.prod(self.filters.shape[:2]) * positions, dtype),
        )

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[slice, list[slice]]]:
        bands = [
            slice(top, top + self.band) for top in range(0, self.window.positions[0], self.band)
        ]
        for first in range(start, stop, self.images):
            yield slice(first, min(first + self.images, stop)), bands

    def _pad(self, images: Array, padded: Array) -> Array:
        if not any(self.window.paddings):
            return np.ascontiguousarray(images)
        self.window.interior(padded)[: len(images)] = images
        return padded[: len(images)]

    def _runs(self, band: slice, block: Array) -> tuple[Array, Array, int, int]:
        rows = self.rows[band.start : band.start + len(block) * block.shape[2]]
        return self.taps, rows, self.width, self.window.strides[1]

    def _unfolded(self, source: Array, band: slice, block: Array, columns: Array) -> Array:
        _unfold(source.ravel(), *self._runs(band, block), columns)
        return self._matrices(columns, block, self.filters.shape[2])

    def _matrices(self, scratch: Array, block: Array, rows: int) -> Array:
        """[group, rows, the block's positions]"""
        shape = len(self.filters), rows, block.size // block.shape[1]
        return scratch[: math.prod(shape)].reshape(shape)

    @staticmethod
    def _like(product: Array, block: Array) -> Array:
        return product.reshape(block.shape[1], len(block), *block.shape[2:]).swapaxes(0, 1)
