"""1×1 convolution of large images, each of which is the matrix that the filters multiply."""

import math

from ..arrays import Array
from ..windows import Window
from .elementwise import evaluate, same
from .gemm import gemm
from .rows import as_planes, as_rows
from .scratch import SHARED, scratch

_PIXELS_PER_CHANNEL, _LEAST_PIXELS = 4, 128
"""Each image has its own gradient for the filters, which must be small, and fills its own tiles."""


def applies(filters: Array, window: Window, groups: int) -> bool:
    is_plain = (*window.size, *window.strides, *window.paddings, groups) == (1, 1, 1, 1, 0, 0, 1)
    least = max(_PIXELS_PER_CHANNEL * min(filters.shape[:2]), _LEAST_PIXELS)
    return is_plain and math.prod(window.image) >= least


def forward(x: Array, filters: Array, y: Array) -> None:
    gemm(as_rows(filters), as_planes(x), as_planes(y))


def backward(x: Array, filters: Array, dy: Array, dx: Array, dfilters: Array) -> None:
    if dfilters is not None:
        (each,) = scratch(x, (len(x), *filters.shape[:2]), part=SHARED)
        gemm(as_planes(dy), as_planes(x).mT, each)
        evaluate(same, [each], [as_rows(dfilters)])
    if dx is not None:
        gemm(as_rows(filters).T, as_planes(dy), as_planes(dx))
