"""Activations on vectors, and softmax with each row in cache for all its passes."""

from typing import Any

from ..arrays import Array
from ..ops.activation import relu, sigmoid, softmax, tanh
from .elementwise import has_values
from .traced import vectorise
from .vector import (
    Index,
    Mask,
    Tensor,
    exp_below_zero,
    lanes,
    largest,
    loop,
    run_rows,
    staged,
    total,
)

for declared in relu, sigmoid, tanh:
    vectorise(declared)


@staged
def _forward(x: Tensor, y: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        softmax_of(x[row], y[row])


def softmax_of(x: Tensor, y: Tensor, scale: Any = 1) -> None:
    (width,) = x.shape
    top = largest(width, x.load)

    def kept_exponential(at: Index, mask: Mask) -> Any:
        y.store(at, term := exp_below_zero(x.load(at, mask) - top), mask)
        return term

    inverse = scale / total(width, kept_exponential)
    for at, mask in lanes(width):
        y.store(at, y.load(at, mask) * inverse, mask)


@staged
def _backward(y: Tensor, dy: Tensor, dx: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        _softmax_grad(y[row], dy[row], dx[row])


def _softmax_grad(y: Tensor, dy: Tensor, dx: Tensor) -> None:
    overlap = total(y.shape[0], lambda *at: y.load(*at) * dy.load(*at))
    for at, mask in lanes(y.shape[0]):
        dx.store(at, y.load(at, mask) * (dy.load(at, mask) - overlap), mask)


@softmax.fast("cpu", when=has_values, overwrites="X")
def fused_softmax(x: Array, *, out: Array) -> None:
    run_rows(_forward, x, out)


@softmax.fast_backward("cpu", when=has_values, overwrites="Out@GRAD")
def fused_softmax_grad(y: Array, dy: Array, *, out: Array) -> None:
    run_rows(_backward, y, dy, out)
