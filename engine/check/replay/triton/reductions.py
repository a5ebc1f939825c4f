"""`tl.reduce` and `tl.associative_scan`, on whole blocks at a time and in a GPU's order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from .....kernels.arrays import Array
from .arithmetic import Arithmetic

Tensors = tuple[Any, ...]


def reduce(
    arithmetic: Arithmetic, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
) -> Any:
    """Pairwise. Every length is a power of two."""
    blocks, axis = _spread(input), getattr(axis, "value", axis)
    shape = list(blocks[0].handle.data.shape)
    if axis is None:
        kept = [1] * len(shape) if keep_dims else []
        blocks, axis = _each(arithmetic, blocks, lambda x: x.reshape(-1)), 0
    else:
        axis %= len(shape)
        kept = [*shape[:axis], *[1] * bool(keep_dims), *shape[axis + 1 :]]
    if combine_fn is tl.standard._sum_combine and blocks[0].dtype in (tl.float32, tl.float64):
        blocks = (_tensor(arithmetic.summed(blocks[0].handle, axis)),)
    while (length := blocks[0].handle.data.shape[axis]) > 1:
        even, odd = (_taken(arithmetic, blocks, np.arange(k, length, 2), axis) for k in (0, 1))
        blocks = _spread(combine_fn(*even, *odd))
    handles = [arithmetic.rearranged(x.handle, lambda x: x.reshape(kept or 1)) for x in blocks]
    results = tuple(_tensor(x) if kept else tl.tensor(x, x.dtype) for x in handles)
    return results[0] if isinstance(input, tl.tensor) else results


def scan(
    arithmetic: Arithmetic, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any
) -> Any:
    """Each round doubles how far back every element has looked."""
    blocks = _spread(input)
    shape = blocks[0].handle.data.shape
    axis = getattr(axis, "value", axis) % len(shape)
    positions, distance = np.arange(shape[axis]), 1
    while distance < shape[axis]:
        sources = positions + (distance if reverse else -distance)
        exists = (sources >= 0) & (sources < shape[axis])
        earlier = _taken(arithmetic, blocks, np.where(exists, sources, positions), axis)
        condition = exists.reshape(-1, *[1] * (len(shape) - axis - 1))
        pairs = zip(_spread(combine_fn(*earlier, *blocks)), blocks)
        blocks = tuple(_tensor(arithmetic.chosen(condition, a.handle, b.handle)) for a, b in pairs)
        distance *= 2
    return blocks[0] if isinstance(input, tl.tensor) else blocks


def _spread(value: Any) -> Tensors:
    return (value,) if isinstance(value, tl.tensor) else tuple(value)


def _taken(arithmetic: Arithmetic, blocks: Tensors, positions: Array, axis: int) -> Tensors:
    return _each(arithmetic, blocks, lambda x: x.take(positions, axis))


def _each(arithmetic: Arithmetic, blocks: Tensors, rearrange: Callable[[Array], Array]) -> Tensors:
    return tuple(_tensor(arithmetic.rearranged(x.handle, rearrange)) for x in blocks)


def _tensor(handle: Any) -> Any:
    return tl.tensor(handle, tl.block_type(handle.dtype.scalar, list(handle.data.shape)))
