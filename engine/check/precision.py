"""Floating-point types, and which of their values are numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array


@dataclass(frozen=True)
class Precision:
    """A floating-point type, which need not be one that NumPy has."""

    name: str
    eps: float

    @classmethod
    def coarsest(cls, arrays: Sequence[Array]) -> "Precision":
        types = [array.dtype for array in arrays if is_float(array)] or [np.dtype(np.float64)]
        narrowest = min(types, key=lambda dtype: dtype.itemsize)
        return cls(narrowest.name, max(float(np.finfo(narrowest).eps), DOUBLE.eps))


BFLOAT16 = Precision("bfloat16", 2.0**-7)
SINGLE = Precision("float32", 2.0**-23)
DOUBLE = Precision("float64", 2.0**-52)


def is_float(array: Array) -> bool:
    return bool(array.dtype.kind == "f")


def is_ordinary(array: Array) -> Array:
    """Which elements are numbers, rather than NaN, an infinity or a `finfo.min` mask."""
    return abs(array) < np.finfo(array.dtype).max / 2


def widened(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(np.float64) if is_float(array) else array for array in arrays]
