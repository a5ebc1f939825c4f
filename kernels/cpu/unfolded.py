"""Any convolution, as products with the matrix of its windows, which im2col would build.

That matrix has a row for each channel and tap, and a column for each position in each image. A
product gathers it a block at a time, so small images fill the vectors as well as large ones.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.conv import by_group
from ..windows import Window
from .canvas import Canvas, canvas_for
from .gathered import Gathered, runs_of
from .gemm import COLUMNS, DEPTH_BYTES, FLOPS_PER_ELEMENT, HEIGHT, by_tiles, cuts, tile_for
from .rows import as_planes
from .scratch import scratch
from .vector import (
    WIDE,
    Lookahead,
    Tensor,
    Tile,
    blocks,
    following,
    lane_count,
    least,
    loop,
    panel,
    parts,
    product,
    run,
    staged,
    transpose,
    turns,
    when,
    with_following,
)

_ALL = slice(None)
_POINT = (1, 1), (1, 1), (0, 0)
"""The size, strides and paddings under which an image is its own matrix of windows."""


@staged
def _multiply(
    filters: Tensor, bias: Tensor | None, *rest: Any, tile: Tile, is_transpose: bool
) -> None:
    """target = filters @ source + bias, for each group. If its elements overlap, it is added to."""
    source, target = Gathered(*rest[:4]), Gathered(*rest[4:8])
    turned, packed, results, depth, overlaps = rest[8:]
    packed, results = packed.dense(panel(tile)), results.dense(panel(tile))
    for group in loop(0, filters.shape[0]):
        left = filters[group].T if is_transpose else filters[group]
        count, most = left.shape[0], (COLUMNS // panel(tile), depth)
        for (panels, inner), later in with_following((source.panels, left.shape[1]), most):
            source[group][inner].read(panels, packed)
            size = (panels.stop - panels.start) * panel(tile), inner.stop - inner.start
            next_block = source[group][later[1]].lookahead(later[0], turns(count, *size, tile))
            for rows in blocks(count, HEIGHT):
                band = left[rows, inner]
                band_turns = turns(band.shape[0], *size, tile)
                ahead = next_block, Lookahead.of(left[following(rows, count), inner], band_turns)
                if is_transpose:
                    transpose(band.T, band := turned[: band.shape[0], : band.shape[1]])
                for lines in blocks(band.shape[0], tile.rows):
                    out = target[group][rows][lines]
                    for number in loop(panels.start, panels.stop):
                        out.prefetch(number)
                        factors = packed[number - panels.start]
                        product(band[lines], factors, results, tile, ahead=ahead)
                        with when(inner.start + overlaps < 1):
                            out.write(number, results, bias and bias[group][rows][lines])
                        with when(inner.start + overlaps > 0):
                            out.add(number, results)


@staged
def _filter_gradient(dfilters: Tensor, *rest: Any, tile: Tile) -> None:
    """dy @ windowsᵀ, for each group."""
    windows, dy, columns = Gathered(*rest[:4]), Gathered(*rest[4:8]), panel(tile)
    band, packed, positions = rest[8:]
    packed, itemsize = packed.dense(columns), band.strides[-1]
    panelled = replace(band, shape=(0, *band.shape), strides=(columns * itemsize, *band.strides))
    count, most = dfilters.shape[1], (COLUMNS, DEPTH_BYTES // itemsize // columns)
    for group in loop(0, dfilters.shape[0]):
        for (taps, panels), later in with_following((dfilters.shape[2], dy.panels), most):
            depth = least(panels.stop * columns, positions) - panels.start * columns
            size = taps.stop - taps.start, depth
            for strip in blocks(size[0], columns):
                windows[group][taps][strip].read(panels, panelled)
                transpose(band[: strip.stop - strip.start, :depth], packed[strip.start // columns])
            next_block = windows[group][later[0]].lookahead(later[1], turns(count, *size, tile))
            for rows in blocks(count, HEIGHT):
                dy[group][rows].read(panels, panelled)
                given = band[: rows.stop - rows.start, :depth]
                wraps = rows.stop // count  # then the first rows come next, at other positions
                soon = slice(first := rows.stop % count, least(first + HEIGHT, count))
                ends = zip((panels.start, panels.stop), (later[1].start, later[1].stop))
                there = slice(*(now + wraps * (then - now) for now, then in ends))
                next_band = dy[group][soon].lookahead(there, turns(given.shape[0], *size, tile))
                operands = given, packed, dfilters[group, rows, taps], None
                by_tiles(*operands, panels.start, tile, [next_block, next_band])


def _tables(
    canvas: Canvas, images: int, channels: int, groups: int, tile: Tile, dtype: np.dtype[Any]
) -> tuple[Array, Array, Array]:
    rows = np.add.outer(np.arange(channels) * canvas.size, canvas.taps).reshape(groups, -1)
    lines = np.add.outer(np.arange(images) * channels * canvas.size, canvas.lines).ravel()
    return rows, *runs_of(lines, canvas.across, tile.columns(dtype), lane_count(dtype))


_small_tables, _large_tables = (functools.lru_cache(kept)(_tables) for kept in (256, 8))
_MANY_POSITIONS = 1 << 17
"""The tables take about two bytes for each, and a process may see images of many sizes."""


class Unfolded:
    def __init__(self, window: Window, groups: int) -> None:
        self._groups, self._positions = groups, math.prod(window.positions)
        self._inputs = canvas_for(window)
        self._outputs = canvas_for(Window(window.positions, *_POINT))

    def forward(self, x: Array, filters: Array, bias: Array | None, y: Array) -> None:
        sides = (self._inputs, self._inputs.holding(x)), (self._outputs, as_planes(y))
        grouped = by_group(filters, self._groups)
        bias = None if bias is None else bias.reshape(self._groups, -1)
        self._multiply(grouped, bias, *sides, is_transpose=False)

    def image_gradient(self, dy: Array, filters: Array, dx: Array) -> None:
        canvas = self._inputs.for_gradient(dx, zeros=len(self._inputs.taps) > 1)
        sides = (self._outputs, as_planes(dy)), (self._inputs, canvas)
        self._multiply(by_group(filters, self._groups), None, *sides, is_transpose=True)
        self._inputs.copy_out(canvas, dx)

    def filter_gradient(self, x: Array, dy: Array, dfilters: Array) -> None:
        planes, given = self._inputs.holding(x), as_planes(dy)
        total = by_group(dfilters, self._groups)
        _, count, taps = total.shape
        work = self._work(given, taps)
        if images := self._by_images(len(x), 4 * max(count, taps), work):
            shares = [(some, _ALL, _ALL) for some in images]
        elif count > taps:
            shares = [(_ALL, rows, _ALL) for rows in cuts(count, WIDE.rows, work)]
        else:
            shares = [(_ALL, _ALL, some) for some in cuts(taps, WIDE.columns(x.dtype), work)]
        jobs, others, depth = [], [], DEPTH_BYTES // x.itemsize
        for part, (some, rows, columns) in enumerate(shares):
            others += [np.empty_like(total)] if some.start else []
            own = (others[-1] if some.start else total)[:, rows, columns]
            tile = tile_for(*own.shape[1:], x.dtype)
            panel_width = tile.columns(x.dtype)
            shapes = (
                (HEIGHT, depth + lane_count(x.dtype)),
                (COLUMNS // panel_width, depth, panel_width),
            )
            arguments = (
                *self._matrix(self._inputs, planes[some], tile, columns),
                *self._matrix(self._outputs, given[some], tile, rows),
                *scratch(x, *shapes, part=part),
                len(given[some]) * self._positions,
            )
            jobs.append(_filter_gradient(own, *arguments, tile=tile))
        run(jobs)
        for own in others:
            total += own

    def _multiply(
        self,
        filters: Array,
        bias: Array | None,
        source: tuple[Canvas, Array],
        target: tuple[Canvas, Array],
        is_transpose: bool,
    ) -> None:
        count, depth = (filters.mT if is_transpose else filters).shape[1:]
        taps, batch, dtype = len(target[0].taps), len(target[1]), filters.dtype
        work = batch * self._positions * (1 + filters.size // FLOPS_PER_ELEMENT)
        if images := self._by_images(batch, 2 * count, work):
            shares = [(some, _ALL) for some in images]
        else:  # whole channels, so that no two threads add to one pixel
            shares = [(_ALL, rows) for rows in cuts(count, math.lcm(taps, WIDE.rows), work)]
        most = DEPTH_BYTES // filters.itemsize
        depth, jobs = math.ceil(depth / math.ceil(depth / most)), []
        for part, (some, rows) in enumerate(shares):
            tile = tile_for(
                len(range(count)[rows]), len(range(batch)[some]) * self._positions, dtype
            )
            columns = tile.columns(dtype)
            shapes = (
                (HEIGHT, most + columns),
                (COLUMNS // columns, depth, columns),
                (tile.rows, columns),
            )
            arguments = (
                filters[..., rows] if is_transpose else filters[:, rows],
                None if bias is None else bias[:, rows],
                *self._matrix(source[0], source[1][some], tile, _ALL),
                *self._matrix(target[0], target[1][some], tile, rows),
                *scratch(filters, *shapes, part=part),
            )
            jobs.append(
                _multiply(*arguments, depth, taps - 1, tile=tile, is_transpose=is_transpose)
            )
        run(jobs)

    def _matrix(self, canvas: Canvas, planes: Array, tile: Tile, rows: slice) -> list[Array]:
        """What a kernel makes a `Gathered` of."""
        tables = _large_tables if len(planes) * self._positions > _MANY_POSITIONS else _small_tables
        offsets, *runs = tables(canvas, *planes.shape[:2], self._groups, tile, planes.dtype)
        return [planes.reshape(-1), offsets[:, rows], *runs]

    def _by_images(self, batch: int, least_positions: int, work: int) -> list[slice] | None:
        """Each thread then reads all the filters, so the images must outweigh them."""
        threads = len(parts(work, work))
        is_even = batch % threads == 0 or batch > 8 * threads
        outweighs = batch * self._positions > least_positions
        return cuts(batch, 1, work) if is_even and outweighs else None

    def _work(self, dy: Array, taps: int) -> int:
        return int(dy.size * (1 + taps // FLOPS_PER_ELEMENT))
