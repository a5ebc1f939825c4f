"""Finds values that dwarf the rest, at about the cost of reading them.

Floats are compared as integers: without its sign, a float's bits rise with its magnitude, up to
infinity and then NaN. A loop over them vectorises, which one that minds NaN does not.
"""

import numpy as np

from ..arrays import Array
from .jit import compiled
from .rows import as_rows

_OCTAVES = 10
"""A value dwarfs those that are 2^10 times smaller."""
_CEILING = 1e14
"""Up to here, no sum of products overflows float32."""
_SAMPLES = 128
_LEAST_PEERS = 4
_GOLDEN = 0x9E3779B9  # steps of 2^32 over the golden ratio fall in with no row's length


def is_even(arrays: Array) -> bool:
    """Whether each of `arrays` is finite, and its largest value has peers and dwarfs few."""
    mask, ceiling, gap = _CONSTANTS[arrays.itemsize]
    return bool(_is_even(as_rows(arrays).view(mask.dtype), mask, ceiling, gap))


def _constants(floats: str, integers: str) -> tuple[Array, ...]:
    """The mask that drops the sign, the ceiling, and the gap between peers."""
    one, far, ceiling = np.array([1, 2**_OCTAVES, _CEILING], floats).view(integers)
    return np.dtype(integers).type(np.iinfo(integers).max), ceiling, far - one


_CONSTANTS = {size: _constants(f"f{size}", f"i{size}") for size in (4, 8)}


@compiled
def _is_even(bits: Array, mask: int, ceiling: int, gap: int) -> bool:
    narrow = bits.dtype.type  # numba would widen every result to 64 bits
    for row in range(len(bits)):
        values, largest = bits[row], narrow(0)
        for i in range(len(values)):
            largest = max(largest, narrow(values[i] & mask))
        peers = dwarfed = 0
        for i in range(_SAMPLES):
            size = values[(i * _GOLDEN & 0xFFFFFFFF) * len(values) >> 32] & mask
            peers += size > 0 and size >= largest - gap
            dwarfed += size > 0 and size < largest - gap
        if largest > ceiling or (largest > 0 and peers < max(_LEAST_PEERS, 3 * dwarfed)):
            return False
    return True
