"""The transforms of Winograd's F(4×4, 3×3), with channels or filters along the lanes.

With d a 6×6 tile of the image and g a filter, 4×4 outputs are Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. The
gradients are the adjoints of the same steps. A *line* is a row of tiles, given by its image and its
first row of outputs. Transformed, lines are [36, tile, channel], and filters [36, channel, filter].
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from .vector import (
    Index,
    Size,
    Tensor,
    blocks,
    fill,
    first_lanes,
    lanes,
    least,
    loop,
    transpose,
    width,
)

# These interpolate at 0, ±1, ±2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_OTHERS = [np.delete(_POINTS, i) for i in range(5)]
_A = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]])
_G = np.vstack([np.vander(_POINTS, 3, increasing=True), [0, 0, 1]]).astype(float)
_G[:5] /= np.array([[np.prod(point - others)] for point, others in zip(_POINTS, _OTHERS)])
_B = np.array(
    [*(np.append(np.poly(others)[::-1], 0) for others in _OTHERS), np.poly(_POINTS)[::-1]]
).T

STEP, SIDE, POINTS, TAPS = 4, 6, 36, 9


def from_inputs(
    images: Tensor, lines: Tensor, margins: Sequence[Size], canvas: Tensor, tiles: Tensor
) -> None:
    _from_images(_B.T, images, lines, margins, canvas, tiles)


def from_outputs(images: Tensor, lines: Tensor, canvas: Tensor, tiles: Tensor) -> None:
    _from_images(_A, images, lines, (0, 0), canvas, tiles)


def _from_images(
    matrix: Array,
    images: Tensor,
    lines: Tensor,
    margins: Sequence[Size],
    canvas: Tensor,
    tiles: Tensor,
) -> None:
    """By way of `canvas`, which is [row, column, lane] of one line."""
    side, (above, left), (height, length) = matrix.shape[1], margins, images.shape[2:]
    for row in loop(0, side):
        fill(canvas[row], 0)
    for slab in blocks(images.shape[1], width()):
        for line in loop(0, lines.shape[0]):
            image, top = images[lines[line, 0], slab], lines[line, 1] - above
            first, last = 0 - least(top, 0), least(side, height - top)
            for start, stop in (0, first), (last, side):
                for row in loop(start, stop):
                    fill(canvas[row], 0)
            for row in loop(first, last):
                transpose(image[:, top + row], canvas[row, left : left + length])
            for tile, pixels in _tiles_of(canvas, line, side):
                for k, value in enumerate(_sandwich(matrix, [each.load() for each in pixels])):
                    tiles[k, tile].store(slab.start, value)


def to_outputs(
    tiles: Tensor, bias: Tensor | None, lines: Tensor, canvas: Tensor, images: Tensor
) -> None:
    height, length = images.shape[2:]
    for slab in blocks(images.shape[1], width()):
        count = slab.stop - slab.start
        shift = bias and bias.load(slab.start, first_lanes(count))
        for line in loop(0, lines.shape[0]):
            for tile, pixels in _tiles_of(canvas, line, STEP):
                values = _sandwich(_A.T, [tiles[k, tile].load(slab.start) for k in range(POINTS)])
                for pixel, value in zip(pixels, values):
                    pixel.store(0, value if shift is None else value + shift)
            image, top = images[lines[line, 0], slab], lines[line, 1]
            for row in loop(0, least(STEP, height - top)):
                transpose(canvas[row, :length, :count], image[:, top + row])


def from_filters(taps: Tensor, out: Tensor, *, flipped: bool) -> None:
    """`taps` has a row for each channel and tap."""
    _by_channel(_G[:, ::-1] if flipped else _G, _by_tap(taps), out, taps.shape[0] // TAPS)


def to_filters(gradient: Tensor, taps: Tensor) -> None:
    _by_channel(_G.T, gradient, _by_tap(taps), taps.shape[0] // TAPS)


def _by_tap(taps: Tensor) -> Tensor:
    row, lane = taps.strides
    return Tensor(
        taps.address, (TAPS, taps.shape[0] // TAPS, taps.shape[1]), (row, TAPS * row, lane)
    )


def _by_channel(matrix: Array, source: Tensor, target: Tensor, channels: Size) -> None:
    for channel in loop(0, channels):
        for at, _ in lanes(source.shape[2]):
            values = [source[k, channel].load(at) for k in range(matrix.shape[1] ** 2)]
            for k, value in enumerate(_sandwich(matrix, values)):
                target[k, channel].store(at, value)


def tiles_across(canvas: Tensor) -> Size:
    return canvas.shape[1] // STEP


def _tiles_of(canvas: Tensor, line: Index, side: int) -> Iterator[tuple[Index, list[Tensor]]]:
    """Each one's number, and its pixels in reading order."""
    for k in loop(0, tiles_across(canvas)):
        pixels = [canvas[row, STEP * k + column] for row in range(side) for column in range(side)]
        yield line * tiles_across(canvas) + k, pixels


def _sandwich(matrix: Array, values: Sequence[Any]) -> Iterator[Any]:
    """matrix · values · matrixᵀ, both in reading order."""
    side = matrix.shape[1]
    halfway = [
        [_dot(weights, values[column::side]) for weights in matrix] for column in range(side)
    ]
    return (_dot(weights, row) for row in zip(*halfway) for weights in matrix)


def _dot(weights: Array, values: Sequence[Any]) -> Any:
    terms = sorted(zip(weights.tolist(), values), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (w * value for w, value in terms if w))
