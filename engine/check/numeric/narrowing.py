"""Finding the fewest elements that show a mismatch, by halving."""

import itertools
from collections.abc import Iterator

from ....kernels.arrays import Array
from . import directions
from .measurement import MARGIN, Measurement, measure
from .restriction import Restriction
from .rule import Rule

SHARE = 0.1
"""A half that disagrees, and holds this share of the mismatch, is followed."""


def narrowed(
    f: Restriction, direction: Array, mismatch: Measurement
) -> Iterator[tuple[Array, float]]:
    """Ever smaller parts of the direction that disagree clearly, with their significance."""

    def measured(elements: Array) -> Measurement:
        return measure(f, directions.only(direction, f, elements), mismatch.step)

    elements, current = f.xp.flatnonzero(direction), mismatch
    yield elements, current.significance
    while elements.size > 1:
        clear = max(1.0, min(MARGIN, current.significance * 2 / 3))
        front, back = elements[: elements.size // 2], elements[elements.size // 2 :]
        first = measured(front)
        if first.significance > clear and abs(first.residual) > SHARE * abs(current.residual):
            elements, current = front, first
        elif lies_in_the_other_half(first, current):
            elements = back
        else:
            others = ((part, measured(part)) for part in other_cuts(f, elements) or ())
            parts = itertools.chain([(back, measured(back)), (front, first)], others)
            smaller = next((pair for pair in parts if pair[1].significance > clear), None)
            if smaller is None:
                return
            elements, current = smaller
        yield elements, current.significance


CLEARED = 20


@Rule
def lies_in_the_other_half(half: Measurement, whole: Measurement) -> bool:
    """If one half holds `CLEARED` times less than the mismatch, the other needs no call."""
    return half.dy is whole.dy and CLEARED * half.bound < abs(whole.residual)


@Rule
def other_cuts(f: Restriction, elements: Array) -> Iterator[Array]:
    """For a fault that needs elements from both halves, as one at a tie does."""
    if elements.size < 3:
        return
    yield from (elements[::2], elements[1::2])
    by_value = elements[f.xp.argsort(f.x[elements])]
    cut = max(1, elements.size // 3)
    for order in (by_value, elements):
        yield from (f.xp.sort(order[cut:]), f.xp.sort(order[:-cut]))
