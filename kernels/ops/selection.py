"""Comparing values, and choosing between them. A truth value is the integer 0 or 1."""

from dataclasses import replace
from typing import Literal

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, ids, operator, require, tied
from ..attributes import Integer
from .broadcasting import broadcast_shape, unbroadcast

_INT64 = np.dtype("int64")


def _alike(x: Spec, y: Spec) -> None:
    require(x.dtype == y.dtype, f"X and Y must have one type, not {x.dtype} and {y.dtype}")


@operator(
    [Slot(name, dtype="any", differentiable=False) for name in "XY"],
    [Slot("Out", dtype="int")],
    samples=[
        Sample((3, 4), (4,), relation="less"),
        Sample(tied((2, 5)), tied((2, 1)), relation="less_equal"),
        Sample(ids((6,), 3), ids((6,), 3), relation="equal"),
        Sample(ids((6,), 3), ids((1,), 3), relation="not_equal"),
    ],
)
def compare(
    x: Array,
    y: Array,
    *,
    relation: Literal["equal", "not_equal", "less", "less_equal"],
    xp: ArrayModule,
) -> Array:
    """Out = 1 where X stands in `relation` to Y, else 0, broadcasting as NumPy does."""
    return getattr(xp, relation)(x, y).astype(_INT64)


@compare.shape
def compare_shape(x: Spec, y: Spec) -> Spec:
    _alike(x, y)
    return replace(broadcast_shape(x, y), dtype=_INT64)


@operator(
    [Slot("Condition", dtype="int"), *(Slot(n, dtype="any", grad_needs="shape") for n in "XY")],
    samples=[
        Sample(ids((3, 4), 2), (3, 4), (3, 4)),
        Sample(ids((2, 1, 5), 2), (2, 3, 5), (1,)),
        Sample(ids((4,), 2), (3, 1), (2, 1, 4)),
    ],
)
def where(condition: Array, x: Array, y: Array, *, xp: ArrayModule) -> Array:
    """Out = X where Condition is not 0, else Y, broadcasting as NumPy does."""
    return xp.where(condition != 0, x, y)


@where.shape
def where_shape(condition: Spec, x: Spec, y: Spec) -> Spec:
    _alike(x, y)
    return broadcast_shape(x, y, condition)


@where.backward
def where_grad(
    condition: Array, x: Spec, y: Spec, dout: Array, *, wanted: tuple[bool, ...], xp: ArrayModule
) -> tuple[None, Array, Array]:
    to_x = condition != 0
    return (
        None,
        unbroadcast(xp.where(to_x, dout, 0), x.shape) if wanted[1] else None,
        unbroadcast(xp.where(to_x, 0, dout), y.shape) if wanted[2] else None,
    )


@operator(
    ["X", "Y"],
    samples=[Sample((3, 4), (3, 4)), Sample((2, 1, 4), (3, 1)), Sample(tied((3, 5)), [0.0])],
)
def elementwise_max(x: Array, y: Array, *, xp: ArrayModule) -> Array:
    """Out = max(X, Y), broadcasting as NumPy does. Where they tie, they share the gradient."""
    return xp.maximum(x, y)


elementwise_max.shape(broadcast_shape)


@elementwise_max.backward
def elementwise_max_grad(
    x: Array, y: Array, dout: Array, *, wanted: tuple[bool, bool], xp: ArrayModule
) -> tuple[Array, Array]:
    def share(own: Array, other: Array) -> Array:
        return unbroadcast(
            xp.where(own < other, 0, xp.where(own > other, dout, dout / 2)), own.shape
        )

    return share(x, y) if wanted[0] else None, share(y, x) if wanted[1] else None


@operator(
    [Slot("X", dtype="any", differentiable=False)],
    [Slot("Out", dtype="int")],
    samples=[Sample((3, 4)), Sample(tied((2, 3, 4)), axis=1), Sample(ids((5, 3), 9), axis=0)],
)
def argmax(x: Array, *, axis: Integer = -1) -> Array:
    """Out = the index of X's first maximum along `axis`, which is dropped."""
    return x.argmax(axis)


@argmax.shape
def argmax_shape(x: Spec, *, axis: int) -> Spec:
    axis = x.axis(axis)
    require(x.shape[axis], f"axis {axis} of X {x} is empty, and nothing has no maximum")
    return Spec(x.shape[:axis] + x.shape[axis + 1 :], _INT64, x.offsets if axis else None)
