"""The words for what is wrong with a gradient, and where, whichever way that was found."""

import itertools
import math
from collections.abc import Callable, Iterator

from ...kernels.arrays import Array
from .reductions import count, norm
from .report import ErrorMap, Index

ZERO = "the gradient is left at zero"
FLIPPED = "the sign is flipped"
TRANSPOSED = "the gradient is transposed"
ONE_ELEMENT = "only this element"
TELLING = 8
"""Fewer elements than this could all have one sign by chance."""
CELLS = 16
Block = tuple[slice, slice]


def scaled(factor: float, digits: int) -> str:
    scale = f"{factor:.{digits}g}"
    named = {"0": ZERO, "-1": FLIPPED}
    return named.get(scale, f"a constant factor: it is {scale} times the right gradient")


def misuse_of_dy(once: Array, twice: Array, error: float) -> str | None:
    """From the gradients for dy and 2·dy, since a right backward is linear in dy.

    `error` is about how far the first is from the right one, in norm.
    """
    if not norm((twice - 2 * once).reshape(-1)) > error / 10:
        return None
    if count(once) and norm((twice - once).reshape(-1)) <= error / 1000:
        return "dy is ignored"
    return "the gradient is not proportional to dy: some term leaves it out or misuses it"


def by_sign(x: Array) -> Iterator[tuple[str, Array]]:
    for sign, region in {"negative": x < 0, "zero": x == 0, "positive": x > 0}.items():
        yield f"only where the input is {sign}", region


def error_map(shape: Index, cell: Callable[[Block], float | None]) -> ErrorMap:
    """`cell` gives the error in one block of the tensor, seen `as_matrix`."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    down = min(rows, max(4, CELLS // columns))
    row_edges, column_edges = _edges(rows, down), _edges(columns, min(columns, CELLS // down))
    cells = tuple(
        tuple(cell((slice(*r), slice(*c))) for c in itertools.pairwise(column_edges))
        for r in itertools.pairwise(row_edges)
    )
    return ErrorMap(cells, row_edges, column_edges)


def as_matrix(array: Array) -> Array:
    return array.reshape(-1, math.prod(array.shape[-1:]))


def _edges(length: int, parts: int) -> tuple[int, ...]:
    return tuple(length * k // parts for k in range(parts + 1))
