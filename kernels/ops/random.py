"""Operators that draw. Their seed alone decides what, so that they can be checked."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from .. import Array, ArrayModule, Sample, Slot, Spec, operator
from ..attributes import Count
from ..variable import MAX_AXES

_WORD = np.uint64


def _words(count: int, seed: int, xp: ArrayModule) -> Array:
    """Hashes each position (SplitMix64) to 32 bits, since each device's own generator differs."""
    bits = xp.arange(1, count + 1, dtype=_WORD) * _WORD(0x9E3779B97F4A7C15) + _WORD(seed)
    bits = (bits ^ (bits >> _WORD(30))) * _WORD(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> _WORD(27))) * _WORD(0x94D049BB133111EB)
    return bits >> _WORD(32)


def _masked(x: Array, probability: float, seed: int, xp: ArrayModule) -> Array:
    kept = _words(x.size, seed, xp) >= _WORD(probability * 2**32)
    return xp.where(kept.reshape(x.shape), x / (1 - probability), 0)


@operator(
    [Slot("X", grad_needs="nothing")],
    samples=[Sample((6, 7)), Sample((3, 4, 5), dropout_prob=0.1), Sample((3, 4), is_test=True)],
)
def dropout(
    x: Array,
    *,
    dropout_prob: Annotated[float, Meta(ge=0, lt=1)] = 0.5,
    is_test: bool = False,
    seed: int,
    xp: ArrayModule,
) -> Array:
    """Out = 0 with probability `dropout_prob`, else X / (1 - dropout_prob). With `is_test`, X."""
    return x if is_test else _masked(x, dropout_prob, seed, xp)


@dropout.backward
def dropout_grad(
    dy: Array, *, dropout_prob: float, is_test: bool, seed: int, xp: ArrayModule
) -> Array:
    return dy if is_test else _masked(dy, dropout_prob, seed, xp)


@operator(
    [Slot("Like", differentiable=False, reads="shape")],
    samples=[Sample((1,), shape=[3, 4]), Sample((), shape=[5], distribution="normal")],
)
def random(
    like: Spec,
    *,
    shape: Annotated[list[Count], Meta(max_length=MAX_AXES)],
    distribution: Literal["uniform", "normal"] = "uniform",
    seed: int,
    xp: ArrayModule,
) -> Array:
    """Out = draws between 0 and 1, or standard normal ones, in the float type of Like."""
    words = _words(2 * math.prod(shape), seed, xp).reshape(2, *shape)
    if distribution == "uniform":  # of 23 bits, so that float32 rounds none up to 1
        return xp.asarray(((words[0] >> _WORD(9)) + 0.5) / 2**23, like.dtype)
    radius = xp.sqrt(-2 * xp.log((words[0] + 0.5) / 2**32))  # Box and Muller's method
    return xp.asarray(radius * xp.cos(words[1] * (2 * math.pi / 2**32)), like.dtype)


@random.shape
def random_shape(like: Spec, *, shape: list[int]) -> Spec:
    return like.with_shape(*shape)
