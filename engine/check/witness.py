"""From a mismatch along a whole direction to a few elements that prove it."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array, to_host
from . import directions
from .ladder import PAST_ROUNDING, second_opinion
from .probe import MARGIN, Comparison, compare, measure, slopes_along
from .reductions import quantile, ratio, thinned
from .report import Witness
from .subject import Site, is_float

FEW = 64
REPEATS = 4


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
    if not found.disagrees or second_opinion(site, part, found) is not found:
        return None
    # An element far smaller than the others may be what cancellation left of them.
    usual = quantile(site.gradient, 0.5) * float(abs(part).max()) * float(abs(found.dy).max())
    level = ratio(abs(found.residual), max(found.bulk, found.spread, usual))
    if level < site.exactness:
        return Rounding(level)

    held = elements if elements.size == 1 or ties_kept else elements[:0]
    again = [_repeated(site, part, found, held, rng) for _ in range(REPEATS)]
    if not _confirm(found, again):
        return Rounding(level) if _is_scattered(found, again) else None
    if level < PAST_ROUNDING and _fades_further_out(site, part, found, held, 16 * level, rng):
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
        if first.significance > clear:
            elements, current = elements[:half], first
        elif first.dy is current.dy and 20 * first.tolerance < abs(current.residual):
            elements = elements[half:]  # the first half is sound, so no call is needed
        else:
            for part in _other_parts(site, elements):
                if (found := measured(part)).significance > clear:
                    elements, current = part, found
                    break
            else:
                break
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
    slopes = slopes_along(nearby, direction, step)
    return compare(nearby, direction, slopes, found.dy, found.noise)


def _confirm(found: Comparison, again: Sequence[Comparison]) -> bool:
    residual = statistics.median(other.residual for other in again)
    alike = sum(abs(other.residual - residual) < abs(residual) / 2 for other in (found, *again))
    tolerance = statistics.median(other.tolerance for other in again)
    if alike >= REPEATS and abs(residual) > tolerance and _as_smooth(found, tolerance):
        return True
    # A backward that is wrong at special values only: it jumps where the function is smooth.
    return all(
        max(abs(other.residual), abs(other.numeric - found.numeric), other.tolerance)
        < 1e-4 * abs(found.residual)
        for other in again
    )


def _as_smooth(found: Comparison, tolerance: float) -> bool:
    return tolerance < max(4 * found.tolerance, abs(found.residual) / 100)


def _is_scattered(found: Comparison, again: Sequence[Comparison]) -> bool:
    """The function is smooth all around, and the gradient is off now one way, now the other."""
    smooth = all(_as_smooth(found, other.tolerance) for other in again)
    return smooth and any(
        other.disagrees and other.residual * found.residual < 0 for other in again
    )


def _fades_further_out(
    site: Site,
    direction: Array,
    found: Comparison,
    held: Array,
    distance: float,
    rng: np.random.Generator,
) -> bool:
    """Whether a small mismatch changes when all inputs move far enough to be rounded anew."""
    point = site.point
    others = [k for k, x in enumerate(point.inputs) if is_float(x) and k not in site.positions]
    everything = Site(point, [*site.positions, *others])
    unlike = 0
    for _ in range(6):
        offset = everything.size * site.xp.asarray(rng.uniform(-1, 1, everything.x.size))
        if held.size > 1:
            offset[held] = 0
        moved = everything.shifted(offset, min(distance, PAST_ROUNDING))
        if moved is None:
            continue
        nearby = Site(moved.point, site.positions)
        slopes = slopes_along(nearby, direction, found.step)
        again = compare(nearby, direction, slopes, found.dy, found.noise)
        as_factor = found.residual * again.numeric / (found.numeric or 1)
        gap = min(abs(again.residual - found.residual), abs(again.residual - as_factor))
        unlike += gap > abs(found.residual) / 4 + again.tolerance / MARGIN
        if unlike > 1:
            return True
    return False


def jittered(site: Site, held: Array, step: float, rng: np.random.Generator) -> Site | None:
    """`site` with all but the `held` elements moved at random, zeros too if the domain allows."""
    offset = site.xp.asarray(rng.uniform(-1, 1, site.x.size))
    offset[held] = 0
    broadly = site.shifted(offset * directions.reach(site), step)
    return broadly or site.shifted(offset * site.size, step)
