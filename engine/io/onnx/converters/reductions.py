"""Reductions over axes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from ..exporters.dynamo import SourceOp
from .arithmetic import absolute
from .registry import CONVERTERS, Ints, axes_of, converts, number


def _reduce(reduction: str, x: NetTensor, axes: list[int], keep_dims: bool) -> NetTensor:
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
    if reduction == "prod":
        kept = functools.reduce(_product, axes, x)
        return kept if keep_dims else _without(kept, axes)
    if reduction == "max" and not all(x.shape[axis] for axis in axes):
        return _reduce("sum", x, axes, keep_dims) - math.inf
    return x.op(f"reduce_{reduction}", axes=axes, keep_dims=keep_dims)


def _product(x: NetTensor, axis: int) -> NetTensor:
    """Of one half and the other, again and again, so that a zero needs no care."""
    while (size := x.shape[axis]) != 1:
        half = max(-(-size // 2), 1)
        x = x.pad([(0, 2 * half - size), *[(0, 0)] * (x.ndim - axis - 1)], 1)
        x = x.part(axis, 0, half) * x.part(axis, half, 2 * half)
    return x


def _without(x: NetTensor, axes: list[int]) -> NetTensor:
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


def _converter(
    reduce: Callable[[NetTensor, list[int], bool], NetTensor],
    x: NetTensor,
    axes: Ints = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> NetTensor:
    everything = [] if noop_with_empty_axes else list(range(x.ndim))
    return reduce(x, axes_of(x, axes) or everything, bool(keepdims))


def _norm(x: NetTensor, axes: list[int], keep_dims: bool) -> NetTensor:
    """Zero stays out of the root, whose slope there would make the gradient NaN."""
    squares = _reduce("sum", x * x, axes, keep_dims)
    is_zero = squares.compare("equal", 0)
    return is_zero.op("where", x.like(0), is_zero.op("where", x.like(1), squares).op("sqrt"))


def _first_extreme(sign: float, x: NetTensor, axes: list[int], keep_dims: bool) -> NetTensor:
    """Of a tie the first gets the gradient, as in pooling, and in PyTorch's `max(dim)`."""
    if not (axes and x.is_float and x.spec.size):
        return _reduce("max" if sign > 0 else "min", x, axes, keep_dims)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*others, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))
    picked = rows.op("gather_elements", (rows * sign).op("argmax", axis=1).reshape(-1, 1))
    kept = picked.reshape(*(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    return kept if keep_dims else _without(kept, axes)


def _extreme(
    name: str,
    x: NetTensor,
    axes: Ints = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    call: SourceOp,
) -> NetTensor:
    reduce = functools.partial(_reduce, name)
    if call.operator == f"{name}.dim":
        reduce = functools.partial(_first_extreme, 1.0 if name == "max" else -1.0)
    return _converter(reduce, x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)


def _log_sum_exp(x: NetTensor, axes: list[int], keep_dims: bool) -> NetTensor:
    """The shift is rounded, and so takes no gradient."""
    require(x.is_float, "the log-sum-exp of integers is not supported")
    top = _reduce("max", x, axes, True).op("round")
    top = top.op("abs").compare("less", math.inf).op("where", top, top.like(0))
    kept = _reduce("sum", (x - top).op("exp"), axes, True).op("log") + top
    return kept if keep_dims else _without(kept, axes)


_COMPOUND: dict[str, Callable[..., NetTensor]] = {
    "L1": lambda x, *how: _reduce("sum", absolute(x), *how),
    "L2": _norm,
    "SumSquare": lambda x, *how: _reduce("sum", x * x, *how),
    "LogSum": lambda x, *how: _reduce("sum", x, *how).op("log"),
    "LogSumExp": _log_sum_exp,
}
for _name, _reduction in _COMPOUND.items():
    CONVERTERS[f"Reduce{_name}"] = functools.partial(_converter, _reduction)
for _name in ("Sum", "Mean", "Prod"):
    CONVERTERS[f"Reduce{_name}"] = functools.partial(
        _converter, functools.partial(_reduce, _name.lower())
    )
CONVERTERS["ReduceMax"] = functools.partial(_extreme, "max")
CONVERTERS["ReduceMin"] = functools.partial(_extreme, "min")
CONVERTERS["GlobalAveragePool"] = lambda x: _reduce("mean", x, list(range(2, x.ndim)), True)
CONVERTERS["GlobalMaxPool"] = lambda x: _first_extreme(1.0, x, list(range(2, x.ndim)), True)


@converts("ArgMax")
def argmax(
    x: NetTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> NetTensor:
    axis = x.spec.axis(axis)
    index = (x.flip(axis) if select_last_index else x).op("argmax", axis=axis)
    if select_last_index:
        index = index.like(x.shape[axis] - 1) - index
    return index.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) if keepdims else index


@converts("ArgMin")
def argmin(
    x: NetTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> NetTensor:
    signed = x if x.is_float else x.cast(np.dtype("int64"))
    return argmax(-signed, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@converts("CumSum")
def cumsum(x: NetTensor, axis: NetTensor, *, exclusive: int = 0, reverse: int = 0) -> NetTensor:
    along = x.spec.axis(number(axis))
    terms = x.flip(along) if reverse else x
    if exclusive:
        terms = terms.pad([(1, -1), *[(0, 0)] * (x.ndim - along - 1)])
    sums = terms.op("cumsum", axis=along).cast(x.dtype)
    return sums.flip(along) if reverse else sums
