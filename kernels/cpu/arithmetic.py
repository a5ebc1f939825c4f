"""Sums of large tensors, shared among threads."""

import functools

import numpy as np

from ..arrays import Array
from ..ops.arithmetic import add, add_two, rowwise_add, scale
from ..spec import Spec
from ..sums import SHORT
from .elementwise import evaluate, has_values, repays, same
from .threads import GRAIN
from .traced import vectorise

_MOST_TERMS = 3
"""These are added in one pass. Each other count compiles a loop of its own."""

vectorise(scale)


def _sum(*terms: Array) -> list[Array]:
    return [functools.reduce(np.add, terms)]


@add_two.fast("cpu", when=repays, overwrites="X")
def shared_add_two(x: Array, y: Array, *, out: Array) -> None:
    evaluate(_sum, [x, y], [out])


@add.fast("cpu", when=lambda xs: len(xs) > 1 and repays(xs), overwrites="X")
def shared_add(xs: list[Array], *, out: Array) -> None:
    for first in range(1, len(xs), _MOST_TERMS):
        evaluate(_sum, [xs[0] if first == 1 else out, *xs[first : first + _MOST_TERMS]], [out])


@rowwise_add.fast("cpu", when=repays, overwrites="X")
def shared_rowwise_add(x: Array, b: Array, *, out: Array) -> None:
    evaluate(_sum, [x, b], [out])


@rowwise_add.fast_backward("cpu", when=has_values)
def shared_rowwise_add_grad(
    b: Spec, dy: Array, *, wanted: tuple[bool, bool]
) -> tuple[Array, Array]:
    if not wanted[1]:
        return dy, None
    if dy.size <= SHORT * b.size and dy.size < GRAIN:  # a generated loop would take longer to start
        return dy, np.add.reduce(dy.reshape(-1, b.size))
    evaluate(same, [dy], [db := np.empty(b.shape, dy.dtype)])
    return dy, db
