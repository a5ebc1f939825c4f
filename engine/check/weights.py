"""Random weights for dy and for directions: never near zero, so that every element counts."""

from collections.abc import Sequence

import numpy as np

from ...kernels.arrays import Array, module_of
from .precision import is_float, is_ordinary


def random_weights(rng: np.random.Generator, size: int, like: Array) -> Array:
    """Random signs, with magnitudes from 0.5 to 1.5 that even bfloat16 holds exactly."""
    xp = module_of(like)
    return weights_from_bytes(xp.asarray(np.frombuffer(rng.bytes(size), np.uint8)))


def weights_from_bytes(codes: Array) -> Array:
    magnitudes = np.arange(64, 192) / 128
    return module_of(codes).asarray(np.concatenate([magnitudes, -magnitudes])).take(codes)


def random_dys(outputs: Sequence[Array], seed: int) -> list[Array]:
    """Zero for indices and for outputs that are not numbers."""
    rng, dys = np.random.default_rng([seed, 0xC0]), []
    for y in outputs:
        dy = random_weights(rng, y.size, y).reshape(y.shape)
        dys.append(module_of(y).where(is_float(y) and is_ordinary(y), dy, 0).astype(y.dtype))
    return dys
