"""Directions to move in. Each kind sees something that the others cannot."""

import numpy as np

from ....kernels.arrays import Array
from ..weights import random_weights, weights_from_bytes
from .subject import Site


def relative(site: Site, rng: np.random.Generator) -> Array:
    """In proportion to each element: stays inside domains and crosses no kink at zero."""
    return _sized(site, random_weights(rng, site.x.size, site.x), site.size)


def broad(site: Site, rng: np.random.Generator) -> Array:
    """At least at the tensor's scale, so that zeros and tiny elements count too."""
    return _sized(site, random_weights(rng, site.x.size, site.x), reach(site))


def tied(site: Site, rng: np.random.Generator) -> Array:
    """A random function of each element's value, which keeps ties tied."""
    salt, multiplier = rng.integers(2**64, size=2, dtype=np.uint64) | np.uint64(1)
    bits = (site.x + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    bits += salt
    bits *= multiplier
    bits >>= np.uint64(56)
    sizes = site.xp.maximum(site.size, min(site.scales))
    return _sized(site, weights_from_bytes(bits.astype(np.uint8)), sizes)


def uphill(site: Site, rng: np.random.Generator) -> Array:
    """With the gradient's signs: a wrong factor adds up over elements faster than noise does."""
    direction = broad(site, rng)
    return site.xp.where(direction * site.gradient < 0, -direction, direction)


def jitter(site: Site, rng: np.random.Generator) -> Array:
    """To a generic point: breaks ties and lifts zeros, but changes no sign."""
    amounts = site.xp.asarray(rng.uniform(-1, 1, site.x.size))
    zero = site.x == 0
    lifted = (0.5 + abs(amounts) / 2) * reach(site)
    return site.xp.where(zero, lifted, amounts * site.size)


def reach(site: Site) -> Array:
    """How far a broad step of 1 moves each element."""
    pieces = [site.xp.full(x.size, scale) for x, scale in zip(site.arrays, site.scales)]
    return site.xp.maximum(site.size, site.xp.concatenate(pieces))


def only(direction: Array, site: Site, elements: Array) -> Array:
    part = site.xp.zeros_like(direction)
    part[elements] = direction[elements]
    return part


def _sized(site: Site, weights: Array, sizes: Array) -> Array:
    weights *= sizes
    weights[site.frozen] = 0
    return weights
