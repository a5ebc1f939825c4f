"""3×3 convolution by Winograd's F(4×4, 3×3): 36 products to a tile of 16 outputs, not 144.

Summed over channels, each of the 36 is a matrix product. The transforms mix all of a tile, and
cancel only to rounding, so a NaN or a huge value would reach outputs whose windows do not hold it.
Each pass therefore takes the numbers of the images that have none.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays import Array
from ..windows import Pair, Window
from . import winograd_transforms as transforms
from .gemm import FLOPS_PER_ELEMENT, cuts, tile_for
from .scratch import scratch
from .vector import (
    NARROW,
    WIDE,
    Index,
    Lookahead,
    Tensor,
    Tile,
    blocks,
    lane_count,
    loop,
    panel,
    product,
    run,
    staged,
    transpose,
    turns,
    when,
    width,
)
from .winograd_transforms import POINTS, SIDE, STEP, TAPS

_LEAST_CHANNELS, _LEAST_SIDE = 16, 7
"""With fewer channels the transforms cost more than they save. A smaller image wastes tiles."""
_LEAST_TILES = 15
"""These repay transforming the filters."""
_BLOCK_TILES = 64
"""These are transformed at once, and each such block reads all the filters."""


def applies(channels: int, filters: int, batch: int, window: Window, groups: int) -> bool:
    is_plain = (*window.size, *window.strides, *window.dilations, groups) == (3, 3, 1, 1, 1, 1, 1)
    fits = min(window.positions) >= _LEAST_SIDE and max(window.paddings) <= 2
    repays = batch * math.prod(_tiles(window.positions)) >= _LEAST_TILES
    return is_plain and fits and repays and min(channels, filters) >= _LEAST_CHANNELS


def _tiles(positions: tuple[int, ...]) -> list[int]:
    return [math.ceil(size / STEP) for size in positions]


class _Blocks:
    """A thread's lines and scratch space, as its kernel sees them."""

    def __init__(self, x: Tensor, share: tuple[Any, ...], tile: Tile) -> None:
        self._x, (self._lines, self._step, *self._margins) = x, share[:4]
        canvas, self._inputs, products, filters, taps = share[4:]
        self.canvas, self._tile = canvas.dense(width()), tile
        self.products, self._filters = products.dense(panel(tile)), filters.dense(panel(tile))
        self.taps = taps.dense(panel(tile))

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Which lines, those lines, and their inputs, transformed."""
        for block in blocks(self._lines.shape[0], self._step):
            lines = self._lines[block]
            transforms.from_inputs(self._x, lines, self._margins, self.canvas, self._inputs)
            tiles = lines.shape[0] * transforms.tiles_across(self.canvas)
            yield block, lines, self._inputs[:, :tiles, : self._x.shape[1]]

    def panels(self, count: Any) -> Iterator[tuple[slice, Tensor]]:
        """Some filters, and their room. They share one if there is only one block."""
        for some in blocks(count, columns := panel(self._tile)):
            yield some, self._filters[some.start // columns % self._filters.shape[0]]

    def is_last(self, block: slice) -> Index:
        is_last: Index = block.stop > self._lines.shape[0] - 1
        return is_last


@staged
def _forward(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    y: Tensor,
    *share: Any,
    tile: Tile,
    backward: bool,
) -> None:
    """`backward` takes the filters flipped, with their first two axes swapped."""
    work = _Blocks(x, share, tile)
    for block, lines, inputs in work:
        for some, transformed in work.panels(y.shape[1]):
            with when(block.start < 1):
                if backward:
                    for k in loop(0, filters.shape[0]):
                        transpose(filters[k, some], work.taps[TAPS * k :])
                else:
                    transpose(filters[some], work.taps)
                transforms.from_filters(work.taps, transformed, flipped=backward)
            _products(inputs, transformed[:, : x.shape[1]], work.products, tile)
            transforms.to_outputs(
                work.products, bias and bias[some], lines, work.canvas, y[:, some]
            )


@staged
def _filter_gradient(x: Tensor, dy: Tensor, dfilters: Tensor, *share: Any, tile: Tile) -> None:
    work = _Blocks(x, share, tile)
    for block, lines, inputs in work:
        for some, total in work.panels(dy.shape[1]):
            transforms.from_outputs(dy[:, some], lines, work.canvas, work.products)
            operands = inputs.T, work.products[:, : inputs.shape[1]], total, tile
            with when(block.start < 1):
                _products(*operands)
            with when(block.start > 0):
                _products(*operands, add=True)
            with when(work.is_last(block)):
                transforms.to_filters(total, work.taps)
                transpose(work.taps[:, : some.stop - some.start], dfilters[some])


def _products(a: Tensor, b: Tensor, out: Tensor, tile: Tile, *, add: bool = False) -> None:
    count = turns(a.shape[1], panel(tile), a.shape[2], tile)
    for k in loop(0, POINTS):
        ahead = [Lookahead.of(each[(k + 1) % POINTS], count) for each in (a, b)]
        product(a[k], b[k], out[k], tile, add=add, ahead=ahead)


def _shares(
    x: Array, y: Array, images: Array, margins: Pair
) -> Iterator[tuple[slice, Tile, tuple[Any, ...]]]:
    """For each thread: its filters, its tile, and what its kernel makes `_Blocks` of.

    Threads split the more numerous of the filters and the tiles, since each transforms the other.
    """
    (down, across), channels, count = _tiles(y.shape[2:]), x.shape[1], y.shape[1]
    lines = np.stack([images.repeat(down), np.tile(STEP * np.arange(down), len(images))], 1)
    work = len(lines) * across * POINTS * count * (1 + channels // FLOPS_PER_ELEMENT)
    if count > max(len(lines) * across, WIDE.columns(x.dtype)):
        shares = [(lines, some) for some in cuts(count, WIDE.columns(x.dtype), work)]
    else:
        shares = [(lines[some], slice(None)) for some in cuts(len(lines), 1, work)]
    for part, (own, some) in enumerate(shares):
        step = math.ceil(len(own) / math.ceil(len(own) * across / _BLOCK_TILES))
        filters, tiles = len(range(count)[some]), step * across
        tile, lanes = tile_for(WIDE.rows * NARROW.rows, filters, x.dtype), lane_count(x.dtype)
        columns = tile.columns(x.dtype)
        # Odd sizes spread the 36 planes, and the rows of each, over the cache's sets.
        shapes = [
            (SIDE, STEP * across + 2, lanes),
            (POINTS, tiles | 1, (math.ceil(channels / lanes) | 1) * lanes),
            (POINTS, tiles | 1, columns),
            (math.ceil(filters / columns) if step < len(own) else 1, POINTS, channels | 1, columns),
            (channels * TAPS, columns),
        ]
        yield some, tile, (own, step, *margins, *scratch(x, *shapes, part=part))


def forward(
    x: Array, filters: Array, bias: Array | None, y: Array, images: Array, paddings: Pair
) -> None:
    rows, jobs = filters.reshape(len(filters), -1), []
    for some, tile, share in _shares(x, y, images, paddings):
        arrays = x, rows[some], None if bias is None else bias[some], y[:, some]
        jobs.append(_forward(*arrays, *share, tile=tile, backward=False))
    run(jobs)


def image_gradient(dy: Array, filters: Array, dx: Array, images: Array, paddings: Pair) -> None:
    taps, jobs = filters.reshape(*filters.shape[:2], TAPS), []
    for some, tile, share in _shares(dy, dx, images, (2 - paddings[0], 2 - paddings[1])):
        jobs.append(
            _forward(dy, taps[:, some], None, dx[:, some], *share, tile=tile, backward=True)
        )
    run(jobs)


def filter_gradient(x: Array, dy: Array, dfilters: Array, images: Array, paddings: Pair) -> None:
    total, jobs, others = dfilters.reshape(len(dfilters), -1), [], []
    for part, (some, tile, share) in enumerate(_shares(x, dy, images, paddings)):
        own = total[some]
        if part and some == slice(None):
            others.append(own := np.empty_like(total))
        jobs.append(_filter_gradient(x, dy[:, some], own, *share, tile=tile))
    run(jobs)
    for own in others:
        total += own
