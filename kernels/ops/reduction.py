"""Reductions."""

import math

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require, tied
from ..attributes import Integer
from ..spec import Shape
from ..sums import mean_over, sum_over


@operator([Slot("X", grad_needs="shape")], samples=[Sample((3, 4)), Sample((1,))])
def mean(x: Array) -> Array:
    """Out = the mean of all of X, with shape [1]."""
    return mean_over(x, tuple(range(x.ndim))).reshape(1)


@mean.shape
def mean_shape(x: Spec) -> Spec:
    require(x.size, f"X has shape {x}, and nothing has no mean")
    return x.with_shape(1)


@mean.backward
def mean_grad(x: Spec, dy: Array, *, xp: ArrayModule, out: Array) -> None:
    xp.copyto(out, dy.reshape(()) / x.size)


def _reduced_axes(ndim: int, axes: list[int] | None) -> tuple[int, ...]:
    return tuple(range(ndim)) if axes is None else tuple(sorted(axis % ndim for axis in axes))


def _kept(shape: Shape, axes: list[int] | None) -> Shape:
    """`shape` with 1 on each reduced axis."""
    reduced = _reduced_axes(len(shape), axes)
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def _reduction_shape(x: Spec, *, axes: list[int] | None, keep_dims: bool) -> Spec:
    reduced = range(x.ndim) if axes is None else x.axes(axes)
    rest = tuple(size for axis, size in enumerate(x.shape) if axis not in reduced)
    return Spec(
        _kept(x.shape, axes) if keep_dims else rest, x.dtype, None if 0 in reduced else x.offsets
    )


def _non_empty_reduction_shape(x: Spec, *, axes: list[int] | None, keep_dims: bool) -> Spec:
    out = _reduction_shape(x, axes=axes, keep_dims=keep_dims)
    require(
        all(x.shape[axis] for axis in _reduced_axes(x.ndim, axes)), f"X {x} has nothing to reduce"
    )
    return out


_SAMPLES = [
    Sample((3, 4)),
    Sample((2, 3, 4), axes=[1]),
    Sample((2, 3, 4), axes=[-1, 0], keep_dims=True),
    Sample(tied((3, 4, 5)), axes=[0, 2]),
]
_ONLY_SHAPE = [Slot("X", grad_needs="shape")]


@operator(_ONLY_SHAPE, samples=_SAMPLES)
def reduce_sum(x: Array, *, axes: list[Integer] | None = None, keep_dims: bool = False) -> Array:
    """Out = the sum of X over `axes`, or over all if null. `keep_dims` leaves them at size 1."""
    return sum_over(x, _reduced_axes(x.ndim, axes), keepdims=keep_dims)


@reduce_sum.backward
def reduce_sum_grad(
    x: Spec, dy: Array, *, axes: list[int] | None, xp: ArrayModule, out: Array
) -> None:
    xp.copyto(out, dy.reshape(_kept(x.shape, axes)))


@operator(_ONLY_SHAPE, samples=_SAMPLES)
def reduce_mean(x: Array, *, axes: list[Integer] | None = None, keep_dims: bool = False) -> Array:
    """Out = the mean of X over `axes`, or over all if null. `keep_dims` leaves them at size 1."""
    return mean_over(x, _reduced_axes(x.ndim, axes), keepdims=keep_dims)


@reduce_mean.backward
def reduce_mean_grad(
    x: Spec, dy: Array, *, axes: list[int] | None, xp: ArrayModule, out: Array
) -> None:
    count = math.prod(x.shape[axis] for axis in _reduced_axes(x.ndim, axes))
    xp.copyto(out, dy.reshape(_kept(x.shape, axes)) / count)


@operator(samples=_SAMPLES)
def reduce_max(x: Array, *, axes: list[Integer] | None = None, keep_dims: bool = False) -> Array:
    """Out = the maximum of X over `axes`, or over all if null. Ties share the gradient."""
    return x.max(_reduced_axes(x.ndim, axes), keepdims=keep_dims)


@reduce_max.backward
def reduce_max_grad(x: Array, dy: Array, *, axes: list[int] | None, xp: ArrayModule) -> Array:
    reduced = _reduced_axes(x.ndim, axes)
    wins = (x == x.max(reduced, keepdims=True)) | xp.isnan(x)
    ties = wins.sum(reduced, keepdims=True).astype(x.dtype)
    return xp.where(wins, dy.reshape(ties.shape) / ties, 0)


reduce_sum.shape(_reduction_shape)
reduce_mean.shape(_non_empty_reduction_shape)
reduce_max.shape(_non_empty_reduction_shape)
