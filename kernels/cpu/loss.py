"""Softmax with cross entropy in one call, for tensors so small that calls are what it costs."""

import numpy as np

from ..arrays import Array
from ..ops.loss import softmax_with_cross_entropy
from ..spec import Spec
from .jit import compiled, inlined


def _is_small(x: Spec, *_others: Spec) -> bool:
    return x.size <= 4096  # beyond this, NumPy's vectorised exp wins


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
