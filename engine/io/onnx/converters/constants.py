"""Operators whose results are known while loading."""

import math
from typing import Any

import numpy as np

from .....kernels.arrays import Array
from .....kernels.errors import require
from ..builder import NetTensor
from ..reader import dtype_of
from .registry import CONVERTERS, converts, ints, number

CONVERTERS["Size"] = lambda x: np.int64(x.spec.size)


@converts("Shape")
def shape(x: NetTensor, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@converts("Constant")
def constant(
    *,
    value: Array = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Array:
    for plain, dtype in (
        (value_int, "i8"),
        (value_ints, "i8"),
        (value_float, "f4"),
        (value_floats, "f4"),
    ):
        if plain is not None:
            return np.array(plain, dtype)
    return value


@converts("ConstantOfShape")
def constant_of_shape(shape: NetTensor, *, value: Array = None) -> NetTensor:
    fill = np.zeros((), np.float32) if value is None else value
    require(fill.size == 1, f"value must be one number, not {list(fill.shape)}")
    return shape.builder.constant(fill.reshape(())).op("expand", shape=ints(shape))


@converts("EyeLike")
def eye_like(x: NetTensor, *, dtype: int | None = None, k: int = 0) -> Array:
    require(x.ndim == 2, f"needs a matrix, not {x.spec}")
    return np.eye(x.shape[0], x.shape[1], k, dtype_of(dtype) if dtype else x.dtype)


@converts("Range")
def arange(
    start: NetTensor, limit: NetTensor, delta: NetTensor, *, stash_type: int = 1
) -> NetTensor:
    """`stash_type` concerns only half precision."""
    first, last, step = map(number, (start, limit, delta))
    require(
        step and math.isfinite((last - first) / step), f"{first} to {last} by {step} never ends"
    )
    count = max(math.ceil((last - first) / step), 0)
    ones = start.builder.constant(np.ones((), np.int64)).op("expand", shape=[count])
    return (ones.op("cumsum") - 1).cast(start.dtype) * start.like(step) + start.like(first)
