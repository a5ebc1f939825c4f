"""Directions to move in, and groups of elements to move. Each sees what the others cannot."""

import math
from collections.abc import Iterator

import numpy as np

from ....kernels.arrays import Array
from ..reductions import quantile
from ..weights import random_weights, weights_from_bytes
from .subject import Site, spans

LEAST_MOVE = 8
"""A level direction is at least this times √eps of an element, or rounding would undo the step."""
SMALL_GROUP, LARGE_GROUP = 1 / 16, 1 / 64
"""The shares that count as smallest and largest. A clamp or an overflow touches fewer elements."""
LAST_BLOCK = 16
"""The end of an axis that a remainder loop handles: a sixteenth, and at most this many."""


def relative(site: Site, rng: np.random.Generator) -> Array:
    """In proportion to each element: stays inside domains and crosses no kink at zero."""
    return _sized(site, random_weights(rng, site.x.size, site.x), site.size)


def level(site: Site, rng: np.random.Generator) -> Array:
    """Every element by about the tensor's scale, so that an error counts wherever it is."""
    return _sized(site, random_weights(rng, site.x.size, site.x), reach(site))


def tied(site: Site, rng: np.random.Generator) -> Array:
    """A random function of each element's value, which keeps ties tied."""
    salt, multiplier = rng.integers(2**64, size=2, dtype=np.uint64) | np.uint64(1)
    bits = (site.x + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    bits += salt
    bits *= multiplier
    bits >>= np.uint64(56)
    bits = bits.astype(np.uint8)
    return _sized(site, weights_from_bytes(bits), site.xp.maximum(site.size, min(site.scales)))


def uphill(site: Site, rng: np.random.Generator) -> Array:
    """With the gradient's signs: a wrong factor adds up over elements faster than noise does."""
    direction = abs(level(site, rng))
    direction *= 1 - 2 * (site.gradient < 0).astype(np.int8)
    return direction


def shift(site: Site, _: np.random.Generator) -> Array:
    """All ones, which a subtracted mean cancels. It keeps the elements in their order."""
    return _sized(site, site.xp.ones(site.x.size), max(site.scales))


def stretch(site: Site, _: np.random.Generator) -> Array:
    """Along x itself, which a division by a norm cancels. It keeps their order too."""
    return _sized(site, site.x.copy(), 1.0)


def reach(site: Site) -> Array:
    """How far a level step of 1 moves each element."""
    scales, moves = site.scales, site.size
    moves *= LEAST_MOVE * math.sqrt(site.point.precision.eps)
    for span, scale in zip(spans(site.arrays), scales):
        site.xp.maximum(moves[span], scale, out=moves[span])
    return moves


def room(site: Site) -> Array:
    """Each element's magnitude, or for a zero, the tensor's scale."""
    size = site.size
    return _sized(site, site.xp.where(size > 0, size, reach(site)), 1.0)


def only(direction: Array, site: Site, elements: Array) -> Array:
    part = site.xp.zeros_like(direction)
    part[elements] = direction[elements]
    return part


def groups(site: Site) -> Iterator[Array]:
    """Masks of the elements where kernels take another branch."""
    is_zero = site.gradient == 0

    def extremes(values: Array) -> tuple[Array, Array]:
        small, large = quantile(values, SMALL_GROUP), quantile(values, 1 - LARGE_GROUP)
        return (values <= small) & ~is_zero, values >= large

    yield is_zero
    yield from extremes(abs(site.gradient))
    yield from extremes(site.size)
    shape = site.arrays[0].shape
    for axis, length in enumerate(shape):
        last = site.xp.zeros(shape, bool)
        last.swapaxes(0, axis)[-min(LAST_BLOCK, math.ceil(length / LAST_BLOCK)) :] = length > 1
        yield last.reshape(-1)


def _sized(site: Site, weights: Array, sizes: Array | float) -> Array:
    weights *= sizes
    weights[site.frozen] = 0
    return weights
