"""Directions to move in, and groups of elements to move. Each sees what the others cannot."""

import math
from collections.abc import Iterator

import numpy as np

from ....kernels.arrays import Array
from ..reductions import quantile
from ..weights import random_weights, weights_from_bytes
from .restriction import Restriction
from .rule import Rule
from .subject import spans

LEAST_MOVE = 8
"""A level direction is at least this times √eps of an element, or rounding would undo the step."""
SMALL_GROUP, LARGE_GROUP = 1 / 16, 1 / 64
"""The shares that count as smallest and largest. A clamp or an overflow touches fewer elements."""
LAST_BLOCK = 16
"""The end of an axis that a remainder loop handles: a sixteenth, and at most this many."""


@Rule
def relative(f: Restriction, rng: np.random.Generator) -> Array:
    """In proportion to each element: stays inside domains and crosses no kink at zero."""
    return _sized(f, random_weights(rng, f.x.size, f.x), f.size)


def level(f: Restriction, rng: np.random.Generator) -> Array:
    """Every element by about the tensor's scale, so that an error counts wherever it is."""
    return _sized(f, random_weights(rng, f.x.size, f.x), reach(f))


@Rule
def tied(f: Restriction, rng: np.random.Generator) -> Array:
    """A random function of each element's value, which keeps ties tied."""
    salt, multiplier = rng.integers(2**64, size=2, dtype=np.uint64) | np.uint64(1)
    bits = (f.x + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    bits += salt
    bits *= multiplier
    bits >>= np.uint64(56)
    bits = bits.astype(np.uint8)
    return _sized(f, weights_from_bytes(bits), f.xp.maximum(f.size, min(f.scales)))


def uphill(f: Restriction, rng: np.random.Generator) -> Array:
    """With the gradient's signs: a wrong factor adds up over elements faster than noise does."""
    direction = abs(level(f, rng))
    direction *= 1 - 2 * (f.gradient < 0).astype(np.int8)
    return direction


@Rule
def shift(f: Restriction, _: np.random.Generator) -> Array:
    """All ones, which a subtracted mean cancels. It keeps the elements in their order."""
    return _sized(f, f.xp.ones(f.x.size), max(f.scales))


@Rule
def stretch(f: Restriction, _: np.random.Generator) -> Array:
    """Along x itself, which a division by a norm cancels. It keeps their order too."""
    return _sized(f, f.x.copy(), 1.0)


def reach(f: Restriction) -> Array:
    """How far a level step of 1 moves each element."""
    scales, moves = f.scales, f.size
    moves *= LEAST_MOVE * math.sqrt(f.point.precision.eps)
    for span, scale in zip(spans(f.arrays), scales):
        f.xp.maximum(moves[span], scale, out=moves[span])
    return moves


def room(f: Restriction) -> Array:
    """Each element's magnitude, or for a zero, the tensor's scale."""
    size = f.size
    return _sized(f, f.xp.where(size > 0, size, reach(f)), 1.0)


def only(direction: Array, f: Restriction, elements: Array) -> Array:
    part = f.xp.zeros_like(direction)
    part[elements] = direction[elements]
    return part


def groups(f: Restriction) -> Iterator[tuple[str, Array]]:
    """Masks of the elements where kernels take another branch."""
    is_zero = f.gradient == 0

    def extremes(values: Array) -> tuple[Array, Array]:
        small, large = quantile(values, SMALL_GROUP), quantile(values, 1 - LARGE_GROUP)
        return (values <= small) & ~is_zero, values >= large

    yield "zero gradients", is_zero
    yield from zip(["small gradients", "large gradients"], extremes(abs(f.gradient)))
    yield from zip(["small inputs", "large inputs"], extremes(f.size))
    shape = f.arrays[0].shape
    for axis, length in enumerate(shape):
        last = f.xp.zeros(shape, bool)
        last.swapaxes(0, axis)[-min(LAST_BLOCK, math.ceil(length / LAST_BLOCK)) :] = length > 1
        yield f"end of axis {axis}", last.reshape(-1)


def _sized(f: Restriction, weights: Array, sizes: Array | float) -> Array:
    weights *= sizes
    weights[f.frozen] = 0
    return weights
