"""Matrix products in blocks that stay in cache, as one job for each thread.

They are about as fast as BLAS's at the sizes of a layer, and need no thread to be woken.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from .scratch import scratch
from .vector import (
    NARROW,
    WIDE,
    Index,
    Lookahead,
    Tensor,
    Tile,
    blocks,
    following,
    loop,
    pack,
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

FLOPS_PER_ELEMENT = 32
"""Multiply-adds that are done in the time that moving one element takes."""
DEPTH_BYTES, COLUMNS = 2048, 256
"""The block of the right operand that is packed into panels, to be read from the second cache."""
_WIDE_GAIN = 1.08
"""How much faster a wide tile is."""
HEIGHT = 96
"""The rows of the left operand that are turned at once, if it is a transpose."""


def suits(out: Array) -> bool:
    """A thinner result would leave most of each tile empty."""
    return bool(out.shape[-2] >= NARROW.rows and out.shape[-1] >= NARROW.columns(out.dtype))


@staged
def _multiply(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None,
    turned: Tensor,
    packed: Tensor,
    start: Index,
    stop: Index,
    *,
    transposes: tuple[bool, bool],
    tile: Tile,
) -> None:
    """The matrices from `start` to `stop` of each stack."""
    itemsize = packed.strides[-1]
    assert isinstance(itemsize, int)
    packed = packed.dense(panel(tile))
    for number in loop(start, stop):
        left, right = (
            x.nth(number, 2).T if t else x.nth(number, 2) for x, t in zip((a, b), transposes)
        )
        target = out.nth(number, 2)
        count = left.shape[0]
        for block, later in with_following(right.T.shape, (COLUMNS, DEPTH_BYTES // itemsize)):
            (columns, inner), factors = block, right.T[block].T
            pack(factors, packed, tile, is_transpose=transposes[1])
            size = factors.shape[1], factors.shape[0]
            next_block = Lookahead.of(right.T[later], turns(count, *size, tile))
            for rows in blocks(count, HEIGHT):
                band = left[rows, inner]
                band_turns = turns(band.shape[0], *size, tile)
                next_band = Lookahead.of(left[following(rows, count), inner], band_turns)
                if transposes[0]:
                    transpose(band.T, band := turned[: band.shape[0], : band.shape[1]])
                operands = band, packed, target[rows, columns], bias and bias[columns]
                by_tiles(*operands, inner.start, tile, [next_block, next_band])


def by_tiles(
    band: Tensor,
    packed: Tensor,
    out: Tensor,
    bias: Tensor | None,
    before: Index,
    tile: Tile,
    ahead: Sequence[Lookahead],
) -> None:
    """It adds to `out` if any terms have come `before`."""
    for lines in blocks(band.shape[0], tile.rows):
        for strip in blocks(out.shape[1], panel(tile)):
            operands = band[lines], packed[strip.start // panel(tile)], out[lines, strip], tile
            with when(before < 1):
                product(*operands, bias=bias and bias[strip], ahead=ahead)
            with when(before > 0):
                product(*operands, add=True, ahead=ahead)


@functools.lru_cache(1024)
def tile_for(rows: int, columns: int, dtype: np.dtype[Any]) -> Tile:
    def covered(tile: Tile) -> int:
        width = tile.columns(dtype)
        return (rows + -rows % tile.rows) * (columns + -columns % width)

    return WIDE if covered(WIDE) < _WIDE_GAIN * covered(NARROW) else NARROW


def _job(
    a: Array, b: Array, out: Array, part: int, span: tuple[int, int], bias: Array = None
) -> Any:
    transposes = tuple(x.strides[-2] == x.itemsize != x.strides[-1] for x in (a, b))
    a, b = (x.mT if is_turned else x for x, is_turned in zip((a, b), transposes))
    tile = tile_for(*out.shape[-2:], out.dtype)
    columns, depth = tile.columns(out.dtype), DEPTH_BYTES // out.itemsize
    shapes = (HEIGHT, depth + columns), (COLUMNS // columns, depth, columns)
    return _multiply(
        a, b, out, bias, *scratch(a, *shapes, part=part), *span, transposes=transposes, tile=tile
    )


def _work(a: Array, b: Array, out: Array, count: int = 1) -> int:
    return int(count * out.size * a.shape[-1] // FLOPS_PER_ELEMENT + a.size + b.size + out.size)


def gemm(a: Array, b: Array, out: Array, bias: Array = None) -> None:
    """out = a @ b + bias. Each operand is one matrix, or a stack of as many as `out` has."""
    (rows, columns), count, work = out.shape[-2:], math.prod(out.shape[:-2]), _work(a, b, out)
    spans, whole = parts(count, work), (0, count)
    if count > 1 and count % len(parts(rows, work)) == 0:
        jobs = [_job(a, b, out, *part, bias) for part in enumerate(spans)]
    elif count == 1 and bias is None and a.shape[-1] > 4 * max(rows, columns):
        return _by_depth(a, b, out, work)
    elif rows > columns:
        bands = enumerate(cuts(rows, NARROW.rows, work))
        jobs = [_job(a[..., cut, :], b, out[..., cut, :], k, whole, bias) for k, cut in bands]
    else:
        strips = cuts(columns, WIDE.columns(a.dtype), work)
        biases = [None if bias is None else bias[cut] for cut in strips]
        jobs = [
            _job(a, b[..., cut], out[..., cut], k, whole, biases[k]) for k, cut in enumerate(strips)
        ]
    return run(jobs)


def cuts(size: int, unit: int, work: int) -> list[slice]:
    return [slice(start * unit, stop * unit) for start, stop in parts(-(-size // unit), work)]


def _by_depth(a: Array, b: Array, out: Array, work: int) -> None:
    """Each thread sums over part of the inner axis."""
    inner = cuts(a.shape[-1], 16, work)
    shares = np.empty((len(inner), *out.shape[-2:]), out.dtype)
    run([_job(a[..., c], b[..., c, :], shares[k], k, (0, 1)) for k, c in enumerate(inner)])
    out[...] = shares.sum(0)
