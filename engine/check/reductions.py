"""Summaries of flat arrays. Each runs where the array lives and reads back one number."""

import math

import numpy as np

from ...kernels.arrays import Array, module_of

SAMPLE_SIZE = 2048


def dot(a: Array, b: Array) -> float:
    """Not by BLAS, whose threads spin afterwards and starve those of the function being checked."""
    return float(np.einsum("i,i", a, b) if isinstance(a, np.ndarray) else a @ b)


def norm(a: Array) -> float:
    """The Euclidean length, even where the squares overflow or underflow."""
    length = math.sqrt(dot(a, a))
    if 1e-140 < length < math.inf or not a.size:
        return length
    largest = float(abs(a).max())
    if not 0 < largest < math.inf:
        return largest
    scaled = a / largest
    return largest * math.sqrt(dot(scaled, scaled))


def count(mask: Array) -> int:
    return int(module_of(mask).count_nonzero(mask))


def quantile(a: Array, share: float) -> float:
    """About the given quantile of the magnitudes that are finite and not zero; 0 if none is."""
    xp = module_of(a)
    sample = thinned(a)
    if count(sample) < SAMPLE_SIZE // 16:
        sample = thinned(a[a != 0])
    sample = xp.sort(abs(sample[xp.isfinite(sample) & (sample != 0)]))
    return float(sample[int(share * sample.size)]) if sample.size else 0.0


def thinned(a: Array, size: int = SAMPLE_SIZE) -> Array:
    """At most `size` elements from all over, at a spacing that follows no row or column."""
    if a.size <= size:
        return a
    xp = module_of(a)
    places = xp.arange(size) * ((math.sqrt(5) - 1) / 2) % 1 * a.size
    return a[places.astype(np.int64)]


def ratio(part: float, whole: float) -> float:
    """`part / whole`, where nothing out of nothing is 0 and an unknown is infinite."""
    if part == 0:
        return 0.0
    return part / whole if whole > 0 and math.isfinite(part) else math.inf
