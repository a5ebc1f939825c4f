"""The logarithm of softmax, with each row in cache for all its passes."""

from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.log_softmax import log_softmax
from .elementwise import has_values
from .vector import (
    Index,
    Mask,
    Register,
    Tensor,
    exp_below_zero,
    lanes,
    largest,
    log1p,
    loop,
    run_rows,
    staged,
    total,
    where,
)


def log_sum(x: Tensor, top: Any) -> Any:
    """log Σ exp(x - top). The maximum's term is 1, which would round the small ones away."""
    maxima = Register()

    def smaller(at: Index, mask: Mask) -> Any:
        value = x.load(at, mask)
        is_top = value == top if mask is None else (value == top) & mask
        maxima.value += where(is_top, 1, 0)
        return where(is_top, value - top, exp_below_zero(value - top))

    rest = total(x.shape[0], smaller)
    return log1p(rest + (maxima.value.across(np.add) - 1))


@staged
def _forward(x: Tensor, y: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        top = largest(x.shape[1], x[row].load)
        shift = log_sum(x[row], top)
        for at, mask in lanes(x.shape[1]):
            y[row].store(at, x[row].load(at, mask) - top - shift, mask)


@staged
def _backward(y: Tensor, dy: Tensor, dx: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        given = total(y.shape[1], dy[row].load)
        for at, mask in lanes(y.shape[1]):
            probability = exp_below_zero(y[row].load(at, mask))
            dx[row].store(at, dy[row].load(at, mask) - probability * given, mask)


@log_softmax.fast("cpu", when=has_values, overwrites="X")
def fused_log_softmax(x: Array, *, out: Array) -> None:
    run_rows(_forward, x, out)


@log_softmax.fast_backward("cpu", when=has_values, overwrites="Out@GRAD")
def fused_log_softmax_grad(y: Array, dy: Array, *, out: Array) -> None:
    run_rows(_backward, y, dy, out)
