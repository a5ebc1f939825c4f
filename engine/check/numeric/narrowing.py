"""Finding the fewest elements that show a mismatch, by halving."""

import itertools
from collections.abc import Iterator

from ....kernels.arrays import Array
from . import directions
from .probe import DECISIVE, MARGIN, Comparison, measure
from .subject import Site


def narrowed(site: Site, direction: Array, mismatch: Comparison) -> Iterator[tuple[Array, float]]:
    """Ever smaller parts of the direction that disagree clearly, with their significance."""

    def measured(elements: Array) -> Comparison:
        part = directions.only(direction, site, elements)
        return measure(site, part, mismatch.step)

    elements, current = site.xp.flatnonzero(direction), mismatch
    yield elements, current.significance
    while elements.size > 1:
        clear = max(1.0, min(MARGIN, current.significance * 2 / 3))
        half = elements.size // 2
        first = measured(elements[:half])
        if first.significance > clear and DECISIVE * abs(first.residual) > abs(current.residual):
            elements, current = elements[:half], first
        elif first.dy is current.dy and 2 * DECISIVE * first.bound < abs(current.residual):
            elements = elements[half:]  # the mismatch must be there, so no call is needed
        else:
            tried = ((part, measured(part)) for part in _other_parts(site, elements))
            parts = itertools.chain(itertools.islice(tried, 1), [(elements[:half], first)], tried)
            smaller = next((pair for pair in parts if pair[1].significance > clear), None)
            if smaller is None:
                return
            elements, current = smaller
        yield elements, current.significance


def _other_parts(site: Site, elements: Array) -> Iterator[Array]:
    """The second half, and then parts for a fault whose elements lie in both halves."""
    yield elements[elements.size // 2 :]
    if elements.size < 3:
        return
    yield from (elements[::2], elements[1::2])
    by_value = elements[site.xp.argsort(site.x[elements])]
    cut = max(1, elements.size // 3)
    for order in (by_value, elements):
        yield from (site.xp.sort(order[cut:]), site.xp.sort(order[:-cut]))
