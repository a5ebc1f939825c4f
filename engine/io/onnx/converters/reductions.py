"""Reductions over axes."""

import functools
import math
from collections.abc import Callable

from .....kernels.errors import require
from ..builder import Tensor
from .registry import CONVERTERS, Ints, axes_of, converts, number


def _reduce(reduction: str, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    if not axes:
        return x
    if not x.is_float:
        require(reduction != "mean", "the mean of integers is not supported")
        require(
            reduction in ("sum", "prod") or all(x.shape[axis] for axis in axes),
            f"the {reduction} of no integers is not supported",
        )
        kept = x.op("integer_reduce", reduction=reduction, axes=axes).cast(x.dtype)
        return kept if keep_dims else _without(kept, axes)
    if reduction == "min":
        return -_reduce("max", -x, axes, keep_dims)
    if reduction == "prod":  # of sizes, as a rule
        return x.like(x.known().prod(tuple(axes), keepdims=keep_dims))
    if reduction == "max" and not all(x.shape[axis] for axis in axes):
        return _reduce("sum", x, axes, keep_dims) - math.inf
    return x.op(f"reduce_{reduction}", axes=axes, keep_dims=keep_dims)


def _without(x: Tensor, axes: list[int]) -> Tensor:
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


def _converter(
    reduce: Callable[[Tensor, list[int], bool], Tensor],
    x: Tensor,
    axes: Ints = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    everything = [] if noop_with_empty_axes else list(range(x.ndim))
    return reduce(x, axes_of(x, axes) or everything, bool(keepdims))


def _norm(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return _reduce("sum", x * x, axes, keep_dims).op("sqrt")


CONVERTERS["ReduceL2"] = functools.partial(_converter, _norm)
for _name in ("Sum", "Mean", "Max", "Min", "Prod"):
    CONVERTERS[f"Reduce{_name}"] = functools.partial(
        _converter, functools.partial(_reduce, _name.lower())
    )
CONVERTERS["GlobalAveragePool"] = lambda x: _reduce("mean", x, list(range(2, x.ndim)), True)
CONVERTERS["GlobalMaxPool"] = lambda x: _reduce("max", x, list(range(2, x.ndim)), True)


@converts("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = x.spec.axis(axis)
    index = (x.flip(axis) if select_last_index else x).op("argmax", axis=axis)
    if select_last_index:
        index = index.like(x.shape[axis] - 1) - index
    return index.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) if keepdims else index


@converts("CumSum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = x.spec.axis(number(axis))
    terms = x.flip(along) if reverse else x
    if exclusive:
        terms = terms.pad([(1, -1), *[(0, 0)] * (x.ndim - along - 1)])
    sums = terms.op("cumsum", axis=along).cast(x.dtype)
    return sums.flip(along) if reverse else sums
