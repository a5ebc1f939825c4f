"""From a mismatch along a whole direction to a few elements that prove it."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array, to_host
from . import directions
from .ladder import PAST_ROUNDING, natural_step, second_opinion
from .probe import MARGIN, Comparison, compare, measure, slopes_along
from .reductions import dot, norm, ratio, thinned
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


def find_fault(
    site: Site, direction: Array, mismatch: Comparison, rng: np.random.Generator, ties_kept: bool
) -> Fault | None:
    """Narrow a mismatch down and confirm it. None if it is a kink or rounding after all."""
    elements = _narrow(site, direction, mismatch)
    part = directions.only(direction, site, elements)
    found = measure(site, part, mismatch.step, mismatch.noise)
    if not found.disagrees or second_opinion(site, part, found) is not found:
        return None
    held = elements if elements.size == 1 or (ties_kept and elements.size <= FEW) else elements[:0]
    if not _repeats(site, part, found, held, rng) or _is_rounding_elsewhere(site, part, found, rng):
        return None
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


def _repeats(
    site: Site, direction: Array, found: Comparison, held: Array, rng: np.random.Generator
) -> bool:
    """Whether the mismatch survives moving all elements but the `held` ones a little.

    A fault repeats. Rounding does not, and neither does a kink that several elements share.
    """
    again = []
    for _ in range(REPEATS):
        step = found.step * rng.uniform(0.7, 1.2)
        nearby = _jittered(site, held, step / 2, rng)
        if nearby is None:
            nearby = site
        slopes = slopes_along(nearby, direction, step)
        again.append(compare(nearby, direction, slopes, found.dy, found.noise))
    residual = statistics.median(other.residual for other in again)
    alike = [
        other for other in (found, *again) if abs(other.residual - residual) < abs(residual) / 2
    ]
    if len(alike) >= REPEATS and abs(residual) > statistics.median(o.tolerance for o in again):
        return True
    # A backward that is wrong at special values only: it jumps where the function is smooth.
    return all(
        max(abs(other.residual), abs(other.numeric - found.numeric), other.tolerance)
        < 1e-4 * abs(found.residual)
        for other in again
    )


def _is_rounding_elsewhere(
    site: Site, direction: Array, found: Comparison, rng: np.random.Generator
) -> bool:
    """Whether a small mismatch is the rounding of something made from the other inputs.

    That is the same at every step and wherever this input is, but not once the others move.
    """
    share = ratio(abs(found.residual), found.bulk)
    point = site.point
    others = [k for k, x in enumerate(point.inputs) if is_float(x) and k not in site.positions]
    if share > PAST_ROUNDING or not others:
        return False
    rest = Site(point, others)
    unlike = 0
    for _ in range(6):
        offset = rest.size * site.xp.asarray(rng.uniform(-1, 1, rest.x.size))
        if (moved := rest.shifted(offset, min(16 * share, PAST_ROUNDING))) is None:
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


def _jittered(site: Site, held: Array, step: float, rng: np.random.Generator) -> Site | None:
    offset = site.xp.asarray(rng.uniform(-1, 1, site.x.size))
    offset[held] = 0
    return site.shifted(offset * directions.reach(site), step) or site.shifted(
        offset * site.size, step
    )


def non_finite_fault(site: Site) -> Fault | None:
    """An element whose gradient is NaN or infinite although the function is smooth there."""
    point, step = site.point, natural_step(site)
    for element in to_host(thinned(site.non_finite, 6)).tolist():
        direction = directions.only(directions.reach(site), site, element)
        slopes = slopes_along(site, direction, step)
        if slopes is None or slopes.lost.size:
            continue
        slope = norm(slopes.value)
        if point.left_out.size and not slope:  # it may feed only outputs that are not finite
            continue
        rounding = point.precision.eps * norm(point.y * (slopes.bend != 0)) / step
        if max(norm(slopes.bend), norm(slopes.skew)) <= step * slope + MARGIN * rounding:
            claimed = float(site.claimed[element])
            numeric = dot(point.dy, slopes.value) / float(direction[element])
            reason = f"the gradient is {claimed} where the function is smooth"
            return Fault(site, site.xp.asarray([element]), claimed, numeric, step, reason)
    return None
