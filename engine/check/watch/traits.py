"""What sets a call apart from others of its function. One with a new trait is worth a check."""

import math
from collections.abc import Hashable, Iterator
from enum import IntEnum
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import InputError
from ..frameworks.plain import Tensor
from ..functions import trees
from ..usage import layout_of
from .calls import WatchedCall

MOST_VALUES = 24
"""Of one aspect, so that a setting which never repeats crowds out nothing else."""
MOST_MASKS = 4
LARGEST_READ = 2**22
"""A constant of up to this many elements is read whole at each call, to find its padding."""
MASKED = -1e4
"""An entry this low, with none as high, is an additive mask's, and no measure of the tensor."""


class Priority(IntEnum):
    """Where memory is short, the lowest is served first."""

    BRANCH = 0
    """The code may take another path, so a pass cannot do without it."""
    EXTREME = 1
    PLACE = 2
    VARIETY = 3
    LATER = 4


class Trait(NamedTuple):
    need: Priority
    aspect: Hashable
    value: object = None
    most: int = MOST_VALUES


Extremes = dict[trees.KeyPath, tuple[float, float]]


def outward_traits(call: WatchedCall) -> Iterator[Trait]:
    """Those that take no reading of a tensor's values."""
    firsts: dict[int, trees.KeyPath] = {}
    forms = ((p, firsts.setdefault(id(x), p), _form(call, x)) for p, x in call.tensors.items())
    types = ((path, type(x)) for path, x in call.settings.items())
    yield Trait(Priority.BRANCH, "form", (*forms, *types, call.marked))

    named: dict[Hashable, object] = {path: _key(x) for path, x in call.settings.items()}
    named |= {"variant": call.callee.variant, "objects": call.objects.key}
    yield from (Trait(Priority.BRANCH, ("setting", name), x) for name, x in named.items())
    yield Trait(Priority.VARIETY, "settings", tuple(named.values()))
    yield Trait(Priority.PLACE, "caller", call.caller, most=2**31)

    shapes = {path: tuple(x.shape) for path, x in call.readable.items()}
    yield Trait(Priority.VARIETY, "shapes", tuple(shapes.values()))
    for path, shape in shapes.items():
        for axis, length in enumerate(shape):
            # A kernel works in blocks of a power of two, and has other code for what is left.
            yield Trait(Priority.BRANCH, ("remainder", path, axis), length % 8)
            yield Trait(Priority.BRANCH, ("alignment", path, axis), math.gcd(length, 256))
            yield Trait(Priority.BRANCH, ("octave", path, axis), (length - 1).bit_length())


def extremes_of(call: WatchedCall) -> Extremes:
    """Parameters are large and change slowly, so a later step stands for their changes."""
    adapter = call.callee.adapter
    return {
        path: adapter.extremes(x)
        for path, x in call.readable.items()
        if math.prod(x.shape) and not adapter.is_parameter(x)
    }


def is_masked(lowest: float, highest: float) -> bool:
    return lowest <= MASKED < -highest


def inward_traits(call: WatchedCall, extremes: Extremes) -> Iterator[Trait]:
    for path, (lowest, highest) in extremes.items():
        tensor = call.tensors[path]
        holds = (
            lowest < 0,
            lowest == 0,
            is_masked(lowest, highest),
            lowest == highest,
            lowest == highest == 1,
        )
        yield Trait(Priority.BRANCH, ("holds", path), holds)
        if path not in call.marked and 1 < math.prod(tensor.shape) <= LARGEST_READ:
            array = call.callee.adapter.host_copy(tensor)
            yield from _padding(call, path, array, lowest, highest)


def _padding(
    call: WatchedCall, path: trees.KeyPath, array: Array, lowest: float, highest: float
) -> Iterator[Trait]:
    is_lowest = array == lowest
    if is_masked(lowest, highest) or (is_lowest | (array == highest)).all():  # a mask
        has_empty_row = bool(is_lowest.all(-1).any())
        yield Trait(Priority.BRANCH, ("empty row", path), has_empty_row)
        yield Trait(Priority.VARIETY, ("mask", path), int(is_lowest.sum()), MOST_MASKS)
        yield Trait(Priority.VARIETY, ("masked share", path), math.ceil(8 * is_lowest.mean()))
    elif array.dtype.kind in "iu":
        # Padding is an id that a setting names, or one that fills the ends of the rows.
        named = (p for p, x in call.settings.items() if type(x) is int and (array == x).any())
        yield Trait(Priority.BRANCH, ("named ids", path), tuple(named))
        for end in array[..., :3], array[..., -3:]:
            runs = end[(end == end[..., :1]).all(-1)]
            if runs.size and end.shape[-1] == 3:
                yield Trait(Priority.VARIETY, ("filler", path), int(runs.flat[0]), MOST_MASKS)


def _form(call: WatchedCall, tensor: Tensor) -> object:
    adapter = call.callee.adapter
    try:
        kind, strides = adapter.kind(tensor), adapter.strides(tensor)
    except InputError:
        return type(tensor)
    layout = strides and layout_of(tensor.shape, strides)
    return kind.dtype, str(kind.device), len(tensor.shape), layout


def _key(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    if isinstance(value, FunctionType):  # a lambda is made anew for each call
        return value.__code__
    try:
        hash(value)
    except TypeError:
        return type(value)
    return type(value), repr(value) if isinstance(value, float) else value  # NaN is not itself
