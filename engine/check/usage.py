"""How a watched script uses a function's backward. A contract that it never meets only warns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .report import Mode

StrideOrder = tuple[tuple[int, int], ...]
"""Strides without the sizes: each axis, innermost first, with 0 if it is broadcast, 1 if it
follows the one before without a gap, and 2 if there is one."""


@dataclass
class Usage:
    is_known: bool = True
    """If not, every contract counts."""
    modes: set[Mode] = field(default_factory=set)
    """The derivatives that are taken."""
    has_run: bool = False
    """Whether its backward has."""
    weighted: set[int] = field(default_factory=set)
    """The output tensors that have got a dy."""
    dy_subsets: set[tuple[int, ...]] = field(default_factory=set)
    """Those that have got one in the same backward."""
    dy_layouts: set[StrideOrder] = field(default_factory=set)
    """Other than the dense one."""
    repeats: bool = False
    """Whether the backward of one call has run twice."""
    shares_dy: bool = False
    """Whether it has overwritten a dy that something else still held."""


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> StrideOrder:
    layout, end = [], 1
    for axis in sorted(range(len(shape)), key=lambda k: (shape[k] < 2, strides[k], -k)):
        if shape[axis] < 2:
            layout.append((axis, 1))
        elif strides[axis]:
            layout.append((axis, 1 if strides[axis] == end else 2))
            end = strides[axis] * shape[axis]
        else:
            layout.append((axis, 0))
    return tuple(layout)


def strides_in(layout: StrideOrder, shape: Sequence[int]) -> tuple[int, ...]:
    strides, end = [0] * len(shape), 1
    for axis, spacing in layout:
        strides[axis] = end * spacing
        end = strides[axis] * shape[axis] or end
    return tuple(strides)
