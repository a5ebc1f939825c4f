"""From a mismatch along a whole direction to a few elements that prove it."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ....kernels.arrays import Array, to_host
from ..precision import is_float
from ..reductions import quantile, ratio, thinned
from ..report import Witness
from . import directions
from .ladder import LONGEST, PAST_ROUNDING, second_opinion
from .probe import MARGIN, Comparison, compare, measure, slopes_along
from .subject import FINEST, Site

FEW = 64
SMALLEST_FAULT = 8 * FINEST
"""Relative to a typical element. A backward that computes in float32 can be off by this."""
DECISIVE = 10
"""A mismatch of this many tolerances is more than an error bar that is narrow by luck."""
REPEATS = 4
SHORTER = 2.5
TOSSES = 12
"""Rounding keeps its sign this many times in a row once in 4,096 tries."""


@dataclass(frozen=True)
class Fault:
    """A confirmed mismatch."""

    site: Site
    elements: Array
    analytic: float
    numeric: float
    step: float
    reason: str
    noise: float = 0.0

    def witness(self) -> Witness:
        places = [self.site.locate(int(k)) for k in to_host(thinned(self.elements, FEW))]
        position, index = places[0]
        indices = tuple(index for owner, index in places if owner == position)
        return Witness(position, index, self.analytic, self.numeric, indices, self.elements.size)


@dataclass(frozen=True)
class Rounding:
    """A mismatch that turned out to be rounding in backward, of this relative size."""

    level: float


def investigate(
    site: Site, direction: Array, mismatch: Comparison, rng: np.random.Generator, ties_kept: bool
) -> Fault | Rounding | None:
    """Narrow a mismatch down and try to confirm it. None if it is a kink, or stays unexplained."""
    elements = _narrow(site, direction, mismatch)
    part = directions.only(direction, site, elements)
    found = measure(site, part, mismatch.step, mismatch.noise)
    if not found.disagrees or not _holds_at_a_shorter_step(site, part, found):
        return None
    if second_opinion(site, part, found) is not found:
        return None
    # An element far smaller than the others may be what cancellation left of them.
    usual = quantile(site.gradient, 0.5) * float(abs(part).max()) * float(abs(found.dy).max())
    if abs(found.residual) < max(SMALLEST_FAULT, site.exactness) * usual:
        return None
    level = ratio(abs(found.residual), max(found.bulk, found.spread, usual))

    held = elements if elements.size == 1 or ties_kept else elements[:0]
    again = [_repeated(site, part, found, held, rng) for _ in range(REPEATS)]
    if not (_repeats(found, again) or (held.size == 1 and _only_here(found, again))):
        return Rounding(level) if _is_scattered(found, again) else None
    if found.significance < DECISIVE and _fades_among_other_kinks(site, part, found, held, rng):
        return None
    if level < PAST_ROUNDING and _flips_further_out(site, part, found, held, rng):
        return Rounding(level)
    unit = float(part[elements[0]]) if elements.size == 1 else float(abs(part).max())
    reason = "the gradient disagrees with finite differences"
    analytic, numeric = found.analytic / unit + 0.0, found.numeric / unit + 0.0
    return Fault(site, elements, analytic, numeric, found.step, reason, mismatch.noise)


def _narrow(site: Site, direction: Array, mismatch: Comparison) -> Array:
    """Halve the direction's support for as long as a part still disagrees clearly."""

    def measured(elements: Array) -> Comparison:
        part = directions.only(direction, site, elements)
        return measure(site, part, mismatch.step, mismatch.noise)

    elements, current = site.xp.flatnonzero(direction), mismatch
    while elements.size > 1:
        clear = max(1.0, min(3.0, current.significance / 1.5))
        half = elements.size // 2
        first = measured(elements[:half])
        at_most = abs(first.residual) + first.tolerance
        if first.significance > clear and 10 * abs(first.residual) > abs(current.residual):
            elements, current = elements[:half], first
        elif first.dy is current.dy and 20 * at_most < abs(current.residual):
            elements = elements[half:]  # the mismatch must be there, so no call is needed
        else:
            tried = ((part, measured(part)) for part in _other_parts(site, elements))
            parts = itertools.chain(itertools.islice(tried, 1), [(elements[:half], first)], tried)
            smaller = next((pair for pair in parts if pair[1].significance > clear), None)
            if smaller is None:
                break
            elements, current = smaller
    return elements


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


def _compared_like(found: Comparison, site: Site, direction: Array, step: float) -> Comparison:
    """A comparison with the dy and noise of `found`, so that their residuals are comparable."""
    return compare(site, direction, slopes_along(site, direction, step), found.dy, found.noise)


def _holds_at_a_shorter_step(site: Site, direction: Array, found: Comparison) -> bool:
    """A jump's mismatch grows there, and that of kinks nearby shrinks."""
    closer = _compared_like(found, site, direction, found.step / SHORTER)
    return 0.4 < closer.residual / found.residual < 1.8


def _repeated(
    site: Site, direction: Array, found: Comparison, held: Array, rng: np.random.Generator
) -> Comparison:
    """The same comparison with the other elements moved by less than a step.

    A fault repeats there. Rounding does not, and neither does a kink that several elements share.
    """
    step = found.step * rng.uniform(0.7, 1.2)
    nearby = jittered(site, held, step / 2, rng) or site
    if held.size > 1:  # tied elements stay tied along their direction, but leave any other kink
        nearby = nearby.shifted(direction, step / 3) or nearby
    return _compared_like(found, nearby, direction, step)


def _repeats(found: Comparison, again: Sequence[Comparison]) -> bool:
    alike = sum(0.5 < other.residual / found.residual < 1.5 for other in again)
    smooth = sum(_is_as_smooth(other, found) for other in again)
    clear = statistics.median(other.significance for other in again) > 1
    return clear and min(alike, smooth) >= REPEATS - 1


def _only_here(found: Comparison, again: Sequence[Comparison]) -> bool:
    """A backward that is wrong at special values only: it jumps where the function is smooth."""
    return all(
        max(abs(other.residual), abs(other.numeric - found.numeric), other.tolerance)
        < 1e-4 * abs(found.residual)
        for other in again
    )


def _is_as_smooth(other: Comparison, found: Comparison) -> bool:
    negligible = abs(found.residual) / 100
    no_kinks = other.scatter < max(other.bulk / 4, negligible)
    return no_kinks and other.tolerance < max(4 * found.tolerance, negligible)


def _is_scattered(found: Comparison, again: Sequence[Comparison]) -> bool:
    """The function is smooth all around, and the gradient is off now one way, now the other."""
    smooth = all(_is_as_smooth(other, found) for other in again)
    return smooth and any(
        other.disagrees and other.residual * found.residual < 0 for other in again
    )


def _fades_among_other_kinks(
    site: Site, direction: Array, found: Comparison, held: Array, rng: np.random.Generator
) -> bool:
    """Whether the mismatch belongs to the kinks within a step, which the repeats cross as well.

    Summed into one output, kinks can bias the slope and leave its five points looking smooth.
    """
    step, distance = found.step / SHORTER, min(3 * found.step, LONGEST / 2)
    kept = []
    for _ in range(2 * REPEATS):
        if held.size > 1:
            moved = site.shifted(directions.tied(site, rng), distance)
        else:
            moved = jittered(site, held[:0], distance, rng)
        if moved is None:
            continue
        there = _compared_like(found, moved, direction, step)
        if there.tolerance < 4 * found.tolerance:
            kept.append(there.residual / found.residual)
    return len(kept) >= REPEATS and statistics.median(kept) < 0.5


def _flips_further_out(
    site: Site, direction: Array, found: Comparison, held: Array, rng: np.random.Generator
) -> bool:
    """Whether a small mismatch changes sign when the inputs and dy are rounded anew."""
    point = site.point
    others = [k for k, x in enumerate(point.inputs) if is_float(x) and k not in site.positions]
    everything = Site(point, [*site.positions, *others])
    distance = min(32 * ratio(abs(found.residual), found.bulk), PAST_ROUNDING)
    for _ in range(TOSSES):
        offset = everything.size * site.xp.asarray(rng.uniform(-1, 1, everything.x.size))
        if held.size > 1:
            offset[held] = 0
        if (moved := everything.shifted(offset, distance)) is None:
            continue
        nearby = Site(moved.point, site.positions)
        slopes = slopes_along(nearby, direction, found.step)
        again = compare(nearby, direction, slopes, found.dy * rng.uniform(0.7, 1.4), found.noise)
        # A wrong factor changes sign too, along with the slope.
        same_slope = (again.numeric > 0) == (found.numeric > 0)
        flipped = (again.residual > 0) != (found.residual > 0)
        if same_slope and flipped and again.significance > 1 / MARGIN:
            return True
    return False


def jittered(site: Site, held: Array, step: float, rng: np.random.Generator) -> Site | None:
    """`site` with all but the `held` elements moved at random, zeros too if the domain allows."""
    offset = site.xp.asarray(rng.uniform(-1, 1, site.x.size))
    offset[held] = 0
    broadly = site.shifted(offset * directions.reach(site), step)
    return broadly or site.shifted(offset * site.size, step)
