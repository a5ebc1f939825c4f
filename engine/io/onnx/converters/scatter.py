"""Operators that write values at indices, and those that rank them."""

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from .indexing import flat_places, row_places
from .registry import converts, number, require_choice

_REDUCTIONS = {"mul": "multiply", "max": "maximum", "min": "minimum"}


def _scattered(rows: NetTensor, places: NetTensor, updates: NetTensor, reduction: str) -> NetTensor:
    require_choice("reduction", reduction, ("none", "add", "mean", *_REDUCTIONS))
    count = places.spec.size
    places, updates = places.reshape(count), updates.reshape(count, *rows.shape[1:])
    if reduction == "mean":
        ones = rows.like(np.ones(rows.shape[0])), updates.like(np.ones(count))
        require(rows.is_float, "the mean of integers is not supported")
        counts = _scattered(ones[0], places, ones[1], "add").reshape(-1, *[1] * (rows.ndim - 1))
        return _scattered(rows, places, updates, "add") / counts
    if reduction not in _REDUCTIONS:
        return rows.op("scatter", places, updates, overwrite=reduction == "none").cast(rows.dtype)
    require(rows.is_float, f"reduction {reduction!r} on integers is not supported")
    return rows.op("scatter_reduce", places, updates, reduction=_REDUCTIONS[reduction])


@converts("ScatterElements")
def scatter_elements(
    x: NetTensor, indices: NetTensor, updates: NetTensor, *, axis: int = 0, reduction: str = "none"
) -> NetTensor:
    require(updates.shape == indices.shape, f"updates {updates.spec} do not fit {indices.spec}")
    places = flat_places(x, indices, x.spec.axis(axis))
    return _scattered(x.reshape(x.spec.size), places, updates, reduction).reshape(*x.shape)


@converts("ScatterND")
def scatter_nd(
    x: NetTensor, indices: NetTensor, updates: NetTensor, *, reduction: str = "none"
) -> NetTensor:
    rows, places = row_places(x, indices, 0)
    fits = updates.shape == (*places.shape, *rows.shape[1:])
    require(fits, f"updates {updates.spec} do not fit indices {indices.spec} and data {x.spec}")
    return _scattered(rows, places, updates, reduction).reshape(*x.shape)


@converts("TopK")
def top_k(
    x: NetTensor, k: NetTensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[NetTensor]:
    """They are sorted, whether that is asked for or not."""
    axis, count = x.spec.axis(axis), number(k)
    require(0 <= count <= x.shape[axis], f"axis {axis} of {x.spec} has no {count} values")
    order = x.op("argsort", axis=axis, descending=bool(largest)).part(axis, 0, count)
    return [x.op("gather_elements", order, axis=axis), order]


@converts("OneHot")
def one_hot(
    indices: NetTensor, depth: NetTensor, values: NetTensor, *, axis: int = -1
) -> NetTensor:
    """An index that is out of range is hot nowhere."""
    count, rank = int(number(depth)), indices.ndim + 1
    require(count > 0 and -rank <= axis < rank, f"has no axis {axis} of depth {count}")
    require(values.shape == (2,), f"needs two values, not {values.spec}")
    axis %= rank
    whole = indices.cast(np.dtype("int64")).reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    whole = whole.compare("less", 0).op("where", whole + count, whole)
    is_hot = whole.compare("equal", np.arange(count).reshape(-1, *[1] * (rank - axis - 1)))
    return is_hot.op("where", values.take(1, 0), values.take(0, 0))
