"""Finds values that dwarf the rest: from the largest one, and a sample of the others."""

import math

import numpy as np

from ..arrays import Array
from .rows import as_rows
from .vector import Index, Mask, Tensor, Vector, largest, loop, parts, run, staged, where

_FAR = 1024
"""A value dwarfs those that are this many times smaller."""
_CEILING = 1e14
"""Up to here, no sum of products overflows float32."""
_LEAST_PEERS = 4
_SAMPLES = np.arange(128) * (math.sqrt(5) - 1) / 2 % 1
"""Steps of the golden ratio fall in with no row's length."""


def are_even(images: Array) -> Array:
    """For each image, whether it is finite, and its largest value has peers and dwarfs few."""
    rows, peaks = as_rows(images), np.empty(len(images), images.dtype)
    run([_peaks(rows, peaks, *span) for span in parts(len(rows), rows.size)])
    sizes = abs(_sample(rows))
    peers = (sizes >= peaks[:, None] / _FAR).sum(1)
    dwarfed = (sizes > 0).sum(1) - peers
    even = (peaks <= _CEILING) & (peers >= np.maximum(_LEAST_PEERS, 3 * dwarfed))
    # The sample can miss a small region, and zeros have no scale. Both are given that of 1.
    for k in np.flatnonzero(even & (peaks > _FAR)):
        even[k] = abs(images[k]).max(0).min() >= peaks[k] / _FAR
    return even


def _sample(rows: Array) -> Array:
    return rows.take((_SAMPLES * rows.shape[1]).astype(int), 1)


@staged
def _peaks(rows: Tensor, peaks: Tensor, start: Index, stop: Index) -> None:
    for row in loop(start, stop):
        peaks[row] = _peak(rows[row])


def _peak(values: Tensor) -> Vector:
    def size(at: Index, mask: Mask) -> Vector:
        value = values.load(at, mask)
        magnitude: Vector = where(value == value, abs(value), math.inf)
        return magnitude

    peak: Vector = largest(values.shape[0], size)
    return peak
