"""Finds values that dwarf the rest: from the largest one, and a sample of the others.

Floats are compared as integers: without its sign, a float's bits rise with its magnitude, up to
infinity and then NaN. A loop over them vectorises, which one that minds NaN does not.
"""

import numpy as np

from ..arrays import Array
from .jit import compiled, inlined
from .rows import as_planes

_OCTAVES = 10
"""A value dwarfs those that are 2^10 times smaller."""
_CEILING = 1e14
"""Up to here, no sum of products overflows float32."""
_SAMPLES = 128
_LEAST_PEERS = 4
_GOLDEN = 0x9E3779B9  # steps of 2^32 over the golden ratio fall in with no row's length


def as_bits(floats: Array) -> Array:
    return floats.view(_INTEGERS[floats.itemsize])


_INTEGERS = {4: np.int32, 8: np.int64}
_SINGLE_LEVELS, _DOUBLE_LEVELS = (
    tuple(as_bits(np.array([1, 2**_OCTAVES, _CEILING], floats)).tolist()) for floats in ("f4", "f8")
)


def is_even(images: Array) -> bool:
    """Whether each image is finite, and its largest value has peers and dwarfs few."""
    return bool(_is_even(as_bits(as_planes(images))))


@compiled
def _is_even(images: Array) -> bool:
    even = True
    for image in images:
        even &= is_even_below(peak(image.ravel()), image)
    return even


@inlined
def peak(bits: Array) -> int:
    """The bits of the largest magnitude."""
    narrow = bits.dtype.type  # numba would widen every result to 64 bits
    largest: int = narrow(0)
    for i in range(len(bits)):
        largest = max(largest, narrow(bits[i] & np.iinfo(bits.dtype).max))
    return largest


@inlined
def is_even_below(largest: int, image: Array) -> bool:
    """`is_even` for the bits of one image, for a kernel that has found their `peak` on its way."""
    one, far, ceiling = _SINGLE_LEVELS if image.itemsize == 4 else _DOUBLE_LEVELS
    values, mask, least_peer = image.ravel(), np.iinfo(image.dtype).max, largest - (far - one)
    peers = dwarfed = 0
    for i in range(_SAMPLES):  # without a branch, so that the loads overlap
        size = values[_place(i, len(values))] & mask
        peers += (size > 0) & (size >= least_peer)
        dwarfed += (size > 0) & (size < least_peer)
    if largest > ceiling or (largest > 0 and peers < max(_LEAST_PEERS, 3 * dwarfed)):
        return False
    # A background of zeros has no scale of its own, and is given that of 1.
    return largest <= far or not _has_background(values, len(image), mask)


@inlined
def _has_background(values: Array, channels: int, mask: int) -> bool:
    """Whether a sampled pixel is zero in every channel, unlike the scattered zeros of a ReLU."""
    pixels = len(values) // channels
    for i in range(_SAMPLES):
        at = _place(i, pixels)
        while at < len(values) and not values[at] & mask:
            at += pixels
        if at >= len(values):
            return True
    return False


@inlined
def _place(sample: int, count: int) -> int:
    return (sample * _GOLDEN & 0xFFFFFFFF) * count >> 32
