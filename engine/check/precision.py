"""Floating-point types, and which of their values are numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.arrays import Array


@dataclass(frozen=True)
class Precision:
    """A floating-point type, which need not be one that NumPy has."""

    name: str
    eps: float
    tiny: float
    """The least magnitude that it is sure to hold. GPUs flush float32 subnormals to zero."""

    @classmethod
    def coarsest(cls, arrays: Sequence[Array]) -> "Precision":
        types = [array.dtype for array in arrays if is_float(array)] or [np.dtype(np.float64)]
        narrowest = min(types, key=lambda dtype: dtype.itemsize)
        return {2: HALF, 4: SINGLE}.get(narrowest.itemsize) or replace(DOUBLE, name=narrowest.name)


BFLOAT16 = Precision("bfloat16", 2.0**-7, 2.0**-126)
HALF = Precision("float16", 2.0**-10, 2.0**-24)
TF32 = Precision("TF32", 2.0**-10, 2.0**-126)
SINGLE = Precision("float32", 2.0**-23, 2.0**-126)
DOUBLE = Precision("float64", 2.0**-52, 2.0**-1022)
_SINGLE_MASK = float(np.finfo(np.float32).min)


def is_float(array: Array) -> bool:
    return bool(array.dtype.kind == "f")


def is_ordinary(array: Array) -> Array:
    """Which elements are numbers, rather than NaN, an infinity or a `finfo.min` mask.

    float32's is still one in float64, and so is the sum of two.
    """
    ordinary = abs(array) < np.finfo(array.dtype).max / 2
    if array.dtype.itemsize > 4:
        ordinary &= (array != _SINGLE_MASK) & (array != 2 * _SINGLE_MASK)
    return ordinary


def widened(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(np.float64) if is_float(array) else array for array in arrays]
