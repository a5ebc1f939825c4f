"""One generated loop for a formula on arrays that broadcast, with sums into smaller outputs."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arrays import Array
from ..spec import Shape, Spec
from ..sums import SHORT
from .vector import (
    Index,
    Register,
    Tensor,
    accumulate,
    compensated,
    lanes,
    least,
    loop,
    parts,
    run,
    staged,
    where,
)

Formula = Callable[..., Sequence[Any]]
"""From a vector of each input to one for each output."""

_PIECE = 4096
"""A longer row is cut, so that threads can share it."""
_LEAST_SIZE = 4096


def repays(*specs: Spec | list[Spec] | None) -> bool:
    """Whether these are floats, and enough of them that a loop beats one call of NumPy."""
    each = [x for entry in specs if entry for x in (entry if isinstance(entry, list) else [entry])]
    return all(x.is_float for x in each) and max(x.size for x in each) >= _LEAST_SIZE


def has_values(*specs: Spec | None) -> bool:
    """For a kernel that takes the place of many calls of NumPy, and so repays at any size."""
    return all(spec.size for spec in specs if spec)


def evaluate(
    formula: Formula, inputs: Sequence[Array], outputs: Sequence[Array | None], **attrs: Hashable
) -> None:
    """An output that is smaller than the rest gets the sum, as a gradient does. None is skipped.

    Outputs must be dense along their last axis that is longer than 1.
    """
    arrays = [*inputs, *(y for y in outputs if y is not None)]
    layout = _layout(arrays[0].itemsize, *((x.shape, x.strides) for x in arrays))
    if layout.scattered:
        inputs = [x.copy() if k in layout.scattered else x for k, x in enumerate(inputs)]
        assert max(layout.scattered) < len(inputs)
        return evaluate(formula, inputs, outputs, **attrs)
    sums = [k for k in range(len(inputs), len(arrays)) if arrays[k].size != layout.size]
    long_sums = [k for k in sums if layout.size > SHORT * arrays[k].size]
    constants = {
        "formula": formula,
        "attrs": tuple(attrs.items()),
        "wanted": tuple(y is not None for y in outputs),
        "sums": tuple(sums),
        "long_sums": tuple(long_sums),
        "steps": layout.steps,
        "ndim": layout.table.shape[1],
    }

    jobs, others = [], []
    for start, stop in parts(layout.pieces, layout.size * len(arrays) // 2):
        own = list(arrays)
        for k in sums:
            own[k] = np.empty_like(arrays[k]) if start else arrays[k]
            own[k].fill(0)
        own += (_zeros_laid_out_as(own[k]) for k in long_sums)
        jobs.append(_loop(start, stop, *own, layout.table, **constants))
        others += [(arrays[k], own[k]) for k in sums if start]
    run(jobs)
    for total, part in others:
        total += part
    return None


def _zeros_laid_out_as(x: Array) -> Array:
    """So that the loop can step through it by the same strides."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides)) + x.itemsize
    return np.ndarray(x.shape, x.dtype, np.zeros(reach, np.uint8), strides=x.strides)


def copy(source: Array, target: Array) -> None:
    if target.ndim and target.shape[-1] > 1:
        evaluate(same, [source], [target])
    else:
        target[...] = source


def same(*values: Any) -> Sequence[Any]:
    return values


@dataclass(frozen=True)
class _Layout:
    table: Array
    """The sizes of the axes that are looped over, then each array's strides along them."""
    steps: tuple[int, ...]
    """Each array's stride along the last."""
    scattered: list[int]
    """The arrays that are neither dense nor broadcast along it."""
    size: int
    pieces: int


@functools.lru_cache(1024)
def _layout(itemsize: int, *arrays: tuple[Shape, Shape]) -> _Layout:
    """Neighbouring axes that every array steps through evenly become one."""
    whole = np.broadcast_shapes(*(shape for shape, _ in arrays))
    axes: list[list[int]] = []
    for axis, size in enumerate(whole, -len(whole)):
        if size != 1:
            steps = [by[axis] if -axis <= len(of) and of[axis] > 1 else 0 for of, by in arrays]
            if axes and axes[-1][1:] == [step * size for step in steps]:
                size *= axes.pop()[0]
            axes.append([size, *steps])
    axes = axes or [[1, *[itemsize] * len(arrays)]]
    (width, *steps), size = axes[-1], math.prod(whole)
    scattered = [k for k, step in enumerate(steps) if size and step not in (0, itemsize)]
    pieces = size and size // width * -(-width // _PIECE)
    return _Layout(np.array(axes).T.copy(), tuple(steps), scattered, size, pieces)


@staged
def _loop(
    start: Index,
    stop: Index,
    *arguments: Tensor,
    formula: Formula,
    attrs: Any,
    wanted: tuple[bool, ...],
    sums: tuple[int, ...],
    long_sums: tuple[int, ...],
    steps: tuple[int, ...],
    ndim: int,
) -> None:
    """The arguments are the inputs, the outputs, each long sum's rounding errors, and the table."""
    *arrays, table = arguments
    shape, inputs = tuple(table[0, axis] for axis in range(ndim)), len(steps) - sum(wanted)
    arrays = [
        replace(x, shape=shape, strides=(*(table[k + 1, at] for at in range(ndim - 1)), steps[k]))
        for k, x in zip([*range(len(steps)), *long_sums], arrays)
    ]
    width = shape[-1]
    pieces = (width + _PIECE - 1) // _PIECE
    for piece in loop(start, stop):
        first = piece % pieces * _PIECE
        rows = [x.nth(piece // pieces, 1)[first:] for x in arrays]
        excess = dict(zip(long_sums, rows[len(steps) :]))
        totals = {k: Register() for k in sums if not steps[k]}
        # LLVM cannot know that no store changes these, and would compute with them at every turn.
        fixed = {k: rows[k][0] for k in range(inputs) if not steps[k]}
        for at, mask in lanes(least(_PIECE, width - first)):
            values = (fixed[k] if k in fixed else rows[k].load(at, mask) for k in range(inputs))
            results = (y for y, kept in zip(formula(*values, **dict(attrs)), wanted) if kept)
            for k, y in enumerate(results, inputs):
                if k in totals:
                    totals[k].value += y if mask is None else where(mask, y, 0)
                elif k in excess:
                    accumulate(rows[k], excess[k], at, y, mask)
                else:
                    (rows[k].add if k in sums else rows[k].store)(at, y, mask)
        for k, register in totals.items():
            term = register.value.across(np.add)
            if k in excess:
                rows[k][0], excess[k][0] = compensated(rows[k][0], excess[k][0], term)
            else:
                rows[k][0] = rows[k][0] + term
