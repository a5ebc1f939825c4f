"""Dropout, with a mask that its seed alone decides, so that it can be checked."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from .. import Array, ArrayModule, Sample, Slot, operator


def _masked(x: Array, probability: float, seed: int, xp: ArrayModule) -> Array:
    """Hashes each element's position (SplitMix64), since each device's own generator differs."""
    word = np.uint64
    bits = xp.arange(1, x.size + 1, dtype=word) * word(0x9E3779B97F4A7C15) + word(seed)
    bits = (bits ^ (bits >> word(30))) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
    kept = (bits >> word(32)) >= word(probability * 2**32)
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
