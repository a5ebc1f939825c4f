"""Reading an image at places that are computed, as a spatial transformer does."""

import functools
import itertools
import math
import operator

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from .registry import converts, ints, require_choice

_MODES = {"bilinear": "linear", "bicubic": "cubic"} | {m: m for m in ("linear", "cubic", "nearest")}
_KEYS = -0.75
"""The parameter of the cubic kernel."""


def _inside(place: NetTensor, size: int, padding: str, align_corners: int) -> NetTensor:
    if padding == "reflection":
        low, span = (0.0, size - 1.0) if align_corners else (-0.5, float(size))
        if span:
            periods = ((place - low) * (0.5 / span)).op("round", mode="nearest")
            place = (place - low - periods * (2 * span)).op("abs") + low
    return place.op("clip", min=0.0, max=size - 1.0)


def _cubic(fraction: NetTensor) -> list[NetTensor]:
    def near(d: NetTensor) -> NetTensor:
        return (d * (_KEYS + 2) - (_KEYS + 3)) * d * d + 1

    def far(d: NetTensor) -> NetTensor:
        return (((d - 5) * d + 8) * d - 4) * _KEYS

    rest = fraction.like(1) - fraction
    return [far(fraction + 1), near(fraction), near(rest), far(rest + 1)]


def _taps(
    place: NetTensor, size: int, mode: str, padding: str, align_corners: int
) -> list[tuple[NetTensor, NetTensor]]:
    """Along one axis, each index that is read and its weight."""
    place = (place + 1) * ((size - 1) / 2) if align_corners else (place + 1) * (size / 2) - 0.5
    if padding != "zeros" and mode != "cubic":
        place = _inside(place, size, padding, align_corners)
    first = place.op("round", mode="nearest" if mode == "nearest" else "floor")
    fraction = place - first
    weights = {
        "nearest": lambda: {0: place.like(1)},
        "linear": lambda: {0: place.like(1) - fraction, 1: fraction},
        "cubic": lambda: dict(enumerate(_cubic(fraction), -1)),
    }[mode]()
    taps = []
    for offset, weight in weights.items():
        index = _inside(first + offset, size, padding, align_corners).op("round", mode="nearest")
        if padding == "zeros":
            weight = index.compare("equal", first + offset).op("where", weight, weight.like(0))
        whole = index.cast(np.dtype("int64")).binary("maximum", 0)  # a NaN is no index
        taps.append((whole.binary("minimum", size - 1), weight))
    return taps


@converts("GridSample")
def grid_sample(
    x: NetTensor,
    grid: NetTensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> NetTensor:
    require_choice("mode", mode, _MODES)
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require(x.is_float, "sampling integers is not supported")
    rank = x.ndim - 2
    fits = (
        rank > 0 and grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
    )
    require(fits and x.spec.size, f"a grid of {grid.spec} does not fit the image {x.spec}")
    (batch, channels, *sizes), count = x.shape, math.prod(grid.shape[1:-1])
    places = grid.cast(x.dtype).reshape(batch, count, rank)
    axes = [  # a grid names the last axis first
        _taps(places.part(2, k, k + 1), size, _MODES[mode], padding_mode, align_corners)
        for size, k in zip(sizes, reversed(range(rank)))
    ]
    pixels = x.transpose(0, *range(2, x.ndim), 1).reshape(batch * math.prod(sizes), channels)
    images = x.builder.constant(np.arange(batch).reshape(batch, 1, 1))
    x.builder.require_room(4 * math.prod(map(len, axes)), f"sampling along {rank} axes")
    terms = []
    for corner in itertools.product(*axes):
        row = images
        for size, (index, _) in zip(sizes, corner):
            row = row * size + index
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        terms.append(pixels.op("gather", row.reshape(batch, count), axis=0) * weight)
    sampled: NetTensor = functools.reduce(operator.add, terms)
    return sampled.transpose(0, 2, 1).reshape(batch, channels, *grid.shape[1:-1])


@converts("AffineGrid")
def affine_grid(theta: NetTensor, size: NetTensor, *, align_corners: int = 0) -> NetTensor:
    batch, _, *sizes = [*ints(size), 0, 0][: max(size.spec.size, 2)]
    rank = len(sizes)
    require(theta.shape == (batch, rank, rank + 1), f"{theta.spec} does not fit {ints(size)}")
    lines = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes
    ]
    points = np.stack([*reversed(np.meshgrid(*lines, indexing="ij")), np.ones(sizes)], -1)
    moved = theta.like(points.reshape(1, -1, rank + 1)).op("matmul", theta.transpose(0, 2, 1))
    return moved.reshape(batch, *sizes, rank)
