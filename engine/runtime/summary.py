"""A tensor in a few numbers."""

from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array, to_host

MAX_LISTED = 1024


@dataclass(frozen=True)
class Summary:
    shape: tuple[int, ...]
    dtype: str
    values: Array | None
    """On the host, if there are no more than MAX_LISTED."""
    min: float | None = None
    mean: float | None = None
    max: float | None = None


def summarize(tensor: Array) -> Summary:
    with np.errstate(all="ignore"):
        figures = (tensor.min(), tensor.mean(dtype="float64"), tensor.max()) if tensor.size else ()
    values = to_host(tensor) if tensor.size <= MAX_LISTED else None
    return Summary(tensor.shape, tensor.dtype.name, values, *map(float, figures))
