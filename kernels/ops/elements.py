"""Picking, ordering and combining single elements along an axis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, ids, operator, require, tied
from ..attributes import Integer
from .indexing import per_row, scatter_shape


def _places(index: Array, axis: int, xp: ArrayModule) -> tuple[Array, ...]:
    grid = (xp.arange(n).reshape(n, *[1] * (index.ndim - k - 1)) for k, n in enumerate(index.shape))
    return tuple(index if k == axis % index.ndim else line for k, line in enumerate(grid))


@operator(
    [
        Slot("X", dtype="any", grad_needs="shape"),
        Slot("Index", dtype="int", within=lambda x, index, *, axis: range(x.shape[axis])),
    ],
    samples=[Sample((3, 5), ids((3, 7), 5)), Sample((4, 2, 3), ids((5, 2, 3), 4), axis=0)],
)
def gather_elements(x: Array, index: Array, *, axis: Integer = -1, xp: ArrayModule) -> Array:
    """Out[i, j] = X[i, Index[i, j]], and likewise along any `axis`."""
    return x[_places(index, axis, xp)]


@gather_elements.shape
def gather_elements_shape(x: Spec, index: Spec, *, axis: int) -> Spec:
    others = [k for k in range(x.ndim) if k != x.axis(axis)]
    fits = index.ndim == x.ndim > 0 and all(index.shape[k] == x.shape[k] for k in others)
    require(fits, f"X {x} and Index {index} may differ only on axis {axis}")
    return replace(index, dtype=x.dtype)


@gather_elements.backward
def gather_elements_grad(
    x: Spec, index: Array, dy: Array, *, axis: int, xp: ArrayModule
) -> tuple[Array, None]:
    dx = xp.zeros(x.shape, x.dtype)
    xp.add.at(dx, _places(index, axis, xp), dy)
    return dx, None


@operator(
    [Slot("X", dtype="any", differentiable=False)],
    [Slot("Out", dtype="int")],
    samples=[Sample((3, 5)), Sample(tied((7, 2)), axis=0, descending=True), Sample(ids((9,), 4))],
)
def argsort(x: Array, *, axis: Integer = -1, descending: bool = False, xp: ArrayModule) -> Array:
    """Out = the indices that sort X along `axis`. Of a tie, the earlier comes first."""
    if not descending:
        return xp.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(x, axis), axis, kind="stable"), axis)


@argsort.shape
def argsort_shape(x: Spec, *, axis: int) -> Spec:
    return Spec(x.shape, np.dtype("int64"), x.offsets if x.axis(axis) else None)


class _Groups:
    """The rows of X and the updates, sorted so that all that meet in one row lie together.

    A GPU's `maximum.at` rounds doubles and drops NaNs, so they are joined by a scan.
    """

    def __init__(self, x: Array, index: Array, updates: Array, xp: ArrayModule) -> None:
        rows = xp.concatenate([xp.arange(len(x)), index])
        self.xp, self.order = xp, xp.argsort(rows, kind="stable")
        self.rows, self.values = rows[self.order], xp.concatenate([x, updates])[self.order]
        self.lasts = xp.searchsorted(self.rows, xp.arange(len(x)), side="right") - 1

    def running(self, join: Callable[[Array, Array], Array], step: int = 1) -> Array:
        """Each value joined with those before it in its group, or with a step of -1, after it."""
        rows, values, reach = self.rows[::step], self.values[::step].copy(), 1
        while reach < len(rows):
            together = per_row(rows[reach:] == rows[:-reach], values)
            joined = join(values[:-reach], values[reach:])
            values[reach:] = self.xp.where(together, joined, values[reach:])
            reach *= 2
        return values[::step]

    def product_of_others(self) -> Array:
        xp, product = self.xp, self.xp.ones_like(self.values)
        together = per_row(self.rows[1:] == self.rows[:-1], product)
        product[1:] *= xp.where(together, self.running(xp.multiply)[:-1], 1)
        product[:-1] *= xp.where(together, self.running(xp.multiply, -1)[1:], 1)
        return product


@operator(
    [
        "X",
        Slot("Index", dtype="int", within=lambda x, index, updates: range(x.shape[0])),
        "Updates",
    ],
    samples=[
        Sample((5, 3), ids((9,), 5), (9, 3), reduction="maximum"),
        Sample(tied((4,)), ids((11,), 4), tied((11,)), reduction="minimum"),
        Sample((4, 2), ids((7,), 4), tied((7, 2)), reduction="multiply"),
    ],
)
def scatter_reduce(
    x: Array,
    index: Array,
    updates: Array,
    *,
    reduction: Literal["maximum", "minimum", "multiply"],
    xp: ArrayModule,
) -> Array:
    """Out[r] = the `reduction` of X[r] and each Updates[i] with Index[i] = r.

    Values that tie for an extreme share its gradient evenly.
    """
    groups = _Groups(x, index, updates, xp)
    return groups.running(getattr(xp, reduction))[groups.lasts]


scatter_reduce.shape(scatter_shape)


@scatter_reduce.backward
def scatter_reduce_grad(
    x: Array, index: Array, updates: Array, dy: Array, *, reduction: str, xp: ArrayModule
) -> tuple[Array, None, Array]:
    groups = _Groups(x, index, updates, xp)
    if reduction == "multiply":
        shares = groups.product_of_others()
    else:
        best = groups.running(getattr(xp, reduction))[groups.lasts]
        wins, ties = (groups.values == best[groups.rows]).astype(x.dtype), xp.zeros_like(x)
        xp.add.at(ties, groups.rows, wins)
        shares = wins / ties[groups.rows]
    gradients = xp.empty_like(shares)
    gradients[groups.order] = shares * dy[groups.rows]
    return gradients[: len(x)], None, gradients[len(x) :]
