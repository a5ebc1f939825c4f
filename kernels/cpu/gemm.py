"""Matrix products in blocks that stay in cache, as one job for each thread.

They are about as fast as BLAS's at the sizes of a layer, and need no thread to be woken.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Array
from .scratch import scratch
from .vector import (
    NARROW,
    WIDE,
    Index,
    Tensor,
    Tile,
    blocks,
    loop,
    pack,
    panel,
    parts,
    product,
    run,
    staged,
    transpose,
    when,
)

FLOPS_PER_ELEMENT = 32
"""Multiply-adds that are done in the time that moving one element takes."""
_DEPTH_BYTES, _COLUMNS = 2048, 256
"""The block of the right operand that is packed into panels, to be read from the second cache."""
_WIDE_GAIN = 1.08
"""How much faster a wide tile is."""
_HEIGHT = 96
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
    """The matrices from `start` to `stop` of each stack. A lone `out` gets the sum of them."""
    itemsize = packed.strides[-1]
    assert isinstance(itemsize, int)
    packed = replace(packed, strides=(packed.strides[0], panel(tile) * itemsize, itemsize))
    for number in loop(start, stop):
        left, right = (
            x.nth(number, 2).T if t else x.nth(number, 2) for x, t in zip((a, b), transposes)
        )
        target, earlier = out.nth(number, 2), number - start if len(out.shape) == 2 else 0
        for columns in blocks(right.shape[1], _COLUMNS):
            for inner in blocks(right.shape[0], _DEPTH_BYTES // itemsize):
                pack(right[inner, columns], packed, tile, is_transpose=transposes[1])
                shift, before = bias and bias[columns], inner.start + earlier
                for rows in blocks(left.shape[0], _HEIGHT):
                    band = left[rows, inner]
                    if transposes[0]:
                        transpose(band.T, band := turned[: band.shape[0], : band.shape[1]])
                    _by_tiles(band, packed, target[rows, columns], shift, before, tile)


def _by_tiles(
    band: Tensor, packed: Tensor, out: Tensor, bias: Tensor | None, before: Index, tile: Tile
) -> None:
    """It adds to `out` if any terms have come `before`."""
    for lines in blocks(band.shape[0], tile.rows):
        for strip in blocks(out.shape[1], panel(tile)):
            operands = band[lines], packed[strip.start // panel(tile)], out[lines, strip], tile
            with when(before < 1):
                product(*operands, bias=bias and bias[strip])
            with when(before > 0):
                product(*operands, add=True)


@functools.lru_cache(1024)
def _tile_for(rows: int, columns: int, dtype: np.dtype[Any]) -> Tile:
    def covered(tile: Tile) -> int:
        width = tile.columns(dtype)
        return (rows + -rows % tile.rows) * (columns + -columns % width)

    return WIDE if covered(WIDE) < _WIDE_GAIN * covered(NARROW) else NARROW


def _job(
    a: Array, b: Array, out: Array, part: int, span: tuple[int, int], bias: Array = None
) -> Any:
    transposes = tuple(x.strides[-2] == x.itemsize != x.strides[-1] for x in (a, b))
    a, b = (x.mT if is_turned else x for x, is_turned in zip((a, b), transposes))
    tile = _tile_for(*out.shape[-2:], out.dtype)
    columns, depth = tile.columns(out.dtype), _DEPTH_BYTES // out.itemsize
    shapes = (_HEIGHT, depth + columns), (_COLUMNS // columns, depth, columns)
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
        cuts = _cuts(rows, NARROW.rows, work)
        jobs = [
            _job(a[..., cut, :], b, out[..., cut, :], k, whole, bias) for k, cut in enumerate(cuts)
        ]
    else:
        cuts = _cuts(columns, WIDE.columns(a.dtype), work)
        biases = [None if bias is None else bias[cut] for cut in cuts]
        jobs = [
            _job(a, b[..., cut], out[..., cut], k, whole, biases[k]) for k, cut in enumerate(cuts)
        ]
    return run(jobs)


def _cuts(size: int, unit: int, work: int) -> list[slice]:
    return [slice(start * unit, stop * unit) for start, stop in parts(-(-size // unit), work)]


def _by_depth(a: Array, b: Array, out: Array, work: int) -> None:
    """Each thread sums over part of the inner axis."""
    cuts, count = _cuts(a.shape[-1], 16, work), math.prod(a.shape[:-2])
    shares = np.empty((len(cuts), *out.shape[-2:]), out.dtype)
    run([_job(a[..., c], b[..., c, :], shares[k], k, (0, count)) for k, c in enumerate(cuts)])
    out[...] = shares.sum(0)


def summed_gemm(a: Array, b: Array, out: Array) -> None:
    """out = Σ a[k] @ b[k]."""
    work = _work(a, b, out, len(a))
    spans = parts(len(a), work)
    if len(a) % len(parts(a.shape[-1], work)):
        return _by_depth(a, b, out, work)
    shares = np.empty((len(spans), *out.shape), out.dtype)
    run([_job(a, b, shares[k], k, span) for k, span in enumerate(spans)])
    shares.sum(0, out=out)
    return None
