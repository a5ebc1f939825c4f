"""Softmax with cross entropy: on vectors, or in a bare loop where the call is what it costs."""

import numpy as np

from ..arrays import Array
from ..ops.loss import softmax_with_cross_entropy
from ..spec import Spec
from .activation import softmax_of
from .jit import compiled, inlined
from .log_softmax import log_sum
from .vector import Index, Tensor, largest, loop, parts, run, staged


def _is_small(x: Spec, *_others: Spec) -> bool:
    return x.size <= 4096


@inlined
def _largest(row: Array) -> Array:
    largest = row[0]
    for value in row:
        largest = max(largest, value)
    return largest


@compiled
def _forward(x: Array, label: Array, y: Array) -> None:
    for i, row in enumerate(x):
        largest, total = _largest(row), 0.0
        for value in row:
            total += np.exp(value - largest)
        y[i] = np.log(total) - (row[label[i]] - largest)


@compiled
def _backward(x: Array, label: Array, dy: Array, dx: Array) -> None:
    for i, row in enumerate(x):
        largest, total = _largest(row), 0.0
        for j, value in enumerate(row):
            dx[i, j] = np.exp(value - largest)
            total += dx[i, j]
        for j in range(len(row)):
            dx[i, j] = (dx[i, j] / total - (j == label[i])) * dy[i]


@softmax_with_cross_entropy.fast("cpu", when=_is_small)
def fused_loss(x: Array, label: Array, *, out: Array) -> None:
    _forward(x, label.ravel(), out)


@softmax_with_cross_entropy.fast_backward("cpu", when=_is_small)
def fused_loss_grad(x: Array, label: Array, dy: Array, *, out: tuple[Array, None]) -> None:
    _backward(x, label.ravel(), dy, out[0])


@staged
def _wide_forward(x: Tensor, label: Tensor, y: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        top = largest(x.shape[1], x[row].load)
        y[row] = log_sum(x[row], top) - (x[row, label[row]] - top)


@staged
def _wide_backward(
    x: Tensor, label: Tensor, dy: Tensor, dx: Tensor, start: Index, stop: Index
) -> None:
    for row in loop(start, stop):
        softmax_of(x[row], dx[row], dy[row])
        dx[row, label[row]] = dx[row, label[row]] - dy[row]


def _is_large(x: Spec, *_others: Spec) -> bool:
    return not _is_small(x)


@softmax_with_cross_entropy.fast("cpu", when=_is_large)
def wide_loss(x: Array, label: Array, *, out: Array) -> None:
    run([_wide_forward(x, label.ravel(), out, *span) for span in parts(len(x), 2 * x.size)])


@softmax_with_cross_entropy.fast_backward("cpu", when=_is_large, overwrites="X")
def wide_loss_grad(x: Array, label: Array, dy: Array, *, out: tuple[Array, None]) -> None:
    run([_wide_backward(x, label.ravel(), dy, out[0], *span) for span in parts(len(x), 2 * x.size)])
