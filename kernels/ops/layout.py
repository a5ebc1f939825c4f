"""Operators that only move values."""

import itertools
import math
from typing import Annotated

from msgspec import Meta

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require
from ..attributes import Count, Integer
from ..spec import shared_offsets
from ..variable import MAX_AXES


def pieces(x: Array, sizes: list[int], axis: int) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*before, slice(start, stop))] for start, stop in ends]


def _resized(x: Spec, axis: int, size: int, offsets: tuple[int, ...] | None) -> Spec:
    return Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype, offsets)


@operator(
    [Slot("X", variadic=True, dtype="any", grad_needs="shape")],
    samples=[
        Sample([(2, 4), (3, 4), (1, 4)]),
        Sample([(3, 2), (3, 5)], axis=1),
        Sample([(2, 3, 4), (2, 3, 0)], axis=-1),
    ],
)
def concat(xs: list[Array], *, axis: Integer = 0, xp: ArrayModule) -> Array:
    """Out = the X, joined along `axis`."""
    return xp.concatenate(xs, axis)


@concat.shape
def concat_shape(xs: list[Spec], *, axis: int) -> Spec:
    first, axis = xs[0], xs[0].axis(axis)
    for x in xs:
        require(x.dtype == first.dtype, f"cannot join {first.dtype} with {x.dtype}")
        require(
            x.ndim == first.ndim and _resized(x, axis, 0, None) == _resized(first, axis, 0, None),
            f"shapes {first} and {x} may differ only on axis {axis}",
        )
    size = sum(x.shape[axis] for x in xs)
    return _resized(first, axis, size, shared_offsets(*xs) if axis else None)


@concat.backward
def concat_grad(xs: list[Spec], dy: Array, *, axis: int) -> list[Array]:
    return pieces(dy, [x.shape[axis] for x in xs], axis)


@operator(
    [Slot("X", dtype="any", grad_needs="shape")],
    [Slot("Out", variadic=True)],
    samples=[
        Sample((6, 4), sections=[1, 2, 3]),
        Sample((3, 7), sections=[5, 2], axis=1),
        Sample((2, 3, 4), sections=[4, 0], axis=-1),
    ],
)
def split(x: Array, *, sections: list[Count], axis: Integer = 0) -> list[Array]:
    """Out = X, cut along `axis` into pieces whose sizes are `sections`."""
    return pieces(x, sections, axis)


@split.shape
def split_shape(x: Spec, *, sections: list[int], axis: int) -> list[Spec]:
    axis = x.axis(axis)
    require(
        sum(sections) == x.shape[axis],
        f"sections add up to {sum(sections)}, but axis {axis} of X {x} has {x.shape[axis]}",
    )
    return [_resized(x, axis, size, x.offsets if axis else None) for size in sections]


@split.backward
def split_grad(x: Spec, dys: list[Array], *, axis: int, xp: ArrayModule) -> Array:
    return xp.concatenate(dys, axis)


def _resolved(shape: list[int], size: int) -> tuple[int, ...]:
    rest = abs(math.prod(shape))
    return tuple(size // max(rest, 1) if n == -1 else n for n in shape)


@operator(
    [Slot("X", dtype="any", grad_needs="shape")],
    samples=[
        Sample((3, 4), shape=[2, 6]),
        Sample((2, 3, 4), shape=[-1, 4]),
        Sample((5, 3), shape=[-1]),
    ],
)
def reshape(x: Array, *, shape: Annotated[list[Integer], Meta(max_length=MAX_AXES)]) -> Array:
    """Out = X in `shape`, where one -1 stands for whatever size fits."""
    return x.reshape(_resolved(shape, x.size))


@reshape.shape
def reshape_shape(x: Spec, *, shape: list[int]) -> Spec:
    negative = [n for n in shape if n < 0]
    require(negative in ([], [-1]), f"shape {shape} may hold one -1 and no other negative size")
    resolved = _resolved(shape, x.size)
    require(math.prod(resolved) == x.size, f"X {x} has {x.size} values, which do not fit {shape}")
    return Spec(resolved, x.dtype, x.offsets if resolved[:1] == x.shape[:1] else None)


@reshape.backward
def reshape_grad(x: Spec, dy: Array) -> Array:
    return dy.reshape(x.shape)


@operator(
    [Slot("X", dtype="any", grad_needs="shape")],
    samples=[Sample((3, 4)), Sample((2, 3, 4), axes=[1, 2, 0]), Sample((2, 3, 4), axes=[0, -1, 1])],
)
def transpose(x: Array, *, axes: list[Integer] | None = None) -> Array:
    """Axis k of Out is axis `axes[k]` of X. By default the axes are reversed."""
    return x.T if axes is None else x.transpose(axes)


@transpose.shape
def transpose_shape(x: Spec, *, axes: list[int] | None) -> Spec:
    order = tuple(reversed(range(x.ndim))) if axes is None else x.axes(axes)
    require(len(order) == x.ndim, f"axes {axes} must name every axis of X {x}")
    shape = tuple(x.shape[axis] for axis in order)
    return Spec(shape, x.dtype, x.offsets if order[:1] == (0,) else None)


@transpose.backward
def transpose_grad(x: Spec, dy: Array, *, axes: list[int] | None) -> Array:
    return (
        dy.T
        if axes is None
        else dy.transpose(sorted(range(x.ndim), key=lambda k: axes[k] % x.ndim))
    )
