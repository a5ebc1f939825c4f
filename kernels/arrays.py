"""Arrays that may live on the host (NumPy) or on a GPU (CuPy)."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array. CuPy ships no types to form a union with."""

ArrayModule: TypeAlias = Any
"""`numpy` or `cupy`, by convention called `xp`."""


def module_of(array: object) -> ArrayModule:
    cupy = sys.modules.get("cupy")  # whoever holds a CuPy array has imported it
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> Array:
    return np.asarray(array) if module_of(array) is np else array.get()


def is_floating(dtype: np.dtype[Any]) -> bool:
    """Of any width. The narrow floats of ml_dtypes, such as bfloat16, are of no kind to NumPy."""
    return dtype.kind == "f" or (np.can_cast(dtype, "f4") and not np.can_cast(dtype, "i8"))


def is_finite(*arrays: Array) -> bool:
    """Whether every value is. A GPU is waited for once."""
    flags = [module_of(array).isfinite(array).all() for array in arrays]
    return not flags or bool(module_of(flags[0]).stack(flags).all())
