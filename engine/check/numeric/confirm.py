"""Whether a mismatch is a fault: one repeats when all else is drawn anew, and kinks do not."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ..reductions import count, dot, norm, quantile, ratio, thinned
from ..report import Witness
from . import directions
from .ladder import LONGEST, PAST_ROUNDING, RUNG, longer, natural_step, second_opinion, shorter
from .narrowing import narrowed
from .probe import DECISIVE, MARGIN, OUTLIER, Comparison, compare, measure, slopes_along
from .subject import Site

FALSE_ALARM = 1e-3
"""The most often that a suspect is confirmed though its sign is as likely to turn as to stay."""
STAKE = 0.8
"""The share of the evidence that each round bets: 12 wins confirm, and a loss costs about three."""
HOPELESS = 0.02
"""Three losses in a row, which a real fault seldom has."""
MOST_ROUNDS = 48
JITTER = 4
"""How many steps away each round is. Other kinks then lie within the step."""
RUNGS_DOWN = 4
"""A step this many rungs shorter crosses a thousandth as many jumps."""
SMALLEST_FAULT = 1.6e-6
"""Relative to a typical element. A backward that computes in float32 can be off by this."""
LISTED = 64
"""How many elements a witness names."""


@dataclass(frozen=True)
class Fault:
    """A confirmed mismatch."""

    site: Site
    elements: Array
    analytic: float
    numeric: float
    step: float
    reason: str = "the gradient disagrees with finite differences"
    is_certain: bool = True
    """Or else a right gradient could show the same, and `reason` says how."""

    def witness(self) -> Witness:
        places = [self.site.locate(int(k)) for k in to_host(self._listed())]
        position, index = places[0]
        indices = tuple(index for owner, index in places if owner == position)
        return Witness(position, index, self.analytic, self.numeric, indices, self.elements.size)

    def _listed(self) -> Array:
        """Of a large set, some from all over, and those that hold most of a sparse gradient."""
        xp, elements = self.site.xp, self.elements
        if elements.size <= LISTED:
            return elements
        largest = elements[xp.argsort(abs(self.site.gradient[elements]))[-LISTED // 2 :]]
        return xp.unique(xp.concatenate([thinned(elements, LISTED // 2), largest]))


@dataclass(frozen=True)
class Dismissed:
    """A mismatch that is no fault."""

    backward_error: float = 0.0
    """Its relative size, if it turned out to be rounding in backward."""


def investigate(
    site: Site,
    direction: Array,
    mismatch: Comparison,
    others: Sequence[int],
    rng: np.random.Generator,
) -> Fault | Dismissed | None:
    """None if it stays undecided. `others` are the positions of the other inputs that may move."""
    site = replace(site, noise=max(site.noise, mismatch.noise))
    trail = list(narrowed(site, direction, mismatch))
    fewest, strongest = trail[-1][0], max(significance for _, significance in trail)
    outcome = _confirm(site, direction, fewest, mismatch, others, rng)
    # A fault that is spread thin can be narrowed until little of it is left.
    clearest = [elements for elements, significance in trail if 2 * significance >= strongest][-1]
    if not isinstance(outcome, Fault) and strongest > DECISIVE and clearest is not fewest:
        again = _confirm(site, direction, clearest, mismatch, others, rng)
        return again if isinstance(again, Fault) else outcome
    return outcome


def _confirm(
    site: Site,
    direction: Array,
    elements: Array,
    mismatch: Comparison,
    others: Sequence[int],
    rng: np.random.Generator,
) -> Fault | Dismissed | None:
    """A sequential test of whether the mismatch at `elements` repeats."""
    part = directions.only(direction, site, elements)
    found = measure(site, part, mismatch.step)
    if not found.disagrees or second_opinion(site, part, found) is not found:
        return Dismissed()
    usual = _usual_slope(site, part) * float(abs(found.dy).max())
    level = ratio(abs(found.residual), max(found.numeric_norm, found.analytic_norm, usual))
    # An element far smaller than the others may be what cancellation left of them.
    if abs(found.residual) < max(SMALLEST_FAULT, site.backward_error) * usual:
        return Dismissed()

    # Many kinks within a step average out to a slope that is the same all around.
    is_smooth = DECISIVE * found.error_bar < max(found.numeric_norm, found.analytic_norm)
    is_special = is_smooth and _shows_with_ties_kept(site, part, found)
    evidence, scattered = 1.0, []
    for nearby, there in _redrawn(site, direction, part, found, level, others, rng):
        # A step across a jump is off the same way each time, but it is rough.
        is_clear = there.tolerance < max(JITTER * found.tolerance, abs(found.residual) / MARGIN)
        repeats = is_clear and there.residual / found.residual > 1 / 2
        # A backward that is wrong at special values only: it jumps where the slope does not.
        change = abs(there.numeric - found.numeric) + there.bound
        won = repeats or (
            is_special and not there.disagrees and MARGIN * change < abs(found.residual)
        )
        evidence *= 1 + STAKE if won else 1 - STAKE
        if there.disagrees and abs(there.residual) > DECISIVE * there.error_bar:
            scattered.append(there.residual / found.residual)
        if evidence > 1 / FALSE_ALARM:
            if _is_due_to_step(*((nearby, part, there) if repeats else (site, part, found))):
                return Dismissed()
            unit = float(part[elements[0]]) if elements.size == 1 else float(abs(part).max())
            slopes = found.analytic / unit + 0.0, found.numeric / unit + 0.0
            fault = Fault(site, elements, *slopes, found.step)
            return _unless_staircase(fault, direction)
        if evidence < HOPELESS:
            is_noisy = len(scattered) > 1 and min(scattered) < 0
            return Dismissed(level * statistics.median(map(abs, scattered)) if is_noisy else 0.0)
    return None


def _redrawn(
    site: Site,
    direction: Array,
    part: Array,
    found: Comparison,
    level: float,
    others: Sequence[int],
    rng: np.random.Generator,
) -> Iterator[tuple[Site, Comparison]]:
    """The comparison along `part` again and again, with point, step and rounding drawn anew."""
    xp, distance = site.xp, min(JITTER * found.step, max(LONGEST, found.step))
    distance, everything = max(distance, min(OUTLIER * found.noise, PAST_ROUNDING)), site
    if level < PAST_ROUNDING:  # it may be the rounding of any input to a narrower type
        distance = max(distance, min(OUTLIER * abs(found.residual) / found.size, PAST_ROUNDING))
        if not _sit_on_a_jump(site, part, found, others, rng):
            everything = replace(site, positions=[*site.positions, *others])
    sizes = everything.size
    sizes[: site.x.size] = xp.where(direction != 0, abs(direction), directions.room(site))
    for _ in range(MOST_ROUNDS):
        moved = everything.shifted(sizes * xp.asarray(rng.uniform(-1, 1, sizes.size)), distance)
        if moved is None:  # the suspects themselves are known to have room
            everything, sizes, distance = site, abs(part), distance / 2
            continue
        nearby, scale = replace(site, point=moved.point), rng.uniform(3 / 4, 3 / 2)
        slopes = slopes_along(nearby, part, found.step * rng.uniform(1 / 2, 1))
        dy = site.point.representable(found.dy * scale)
        there = compare(nearby, part, slopes, dy)
        there = replace(
            there,
            dy=found.dy,
            analytic=there.analytic / scale,
            numeric=there.numeric / scale,
            tolerance=there.tolerance / scale,
        )
        allowed = max(found.size, found.numeric_norm) / 2 + found.tolerance
        saturates = DECISIVE * there.size < min(found.numeric_norm, found.analytic_norm)
        is_alike = abs(there.numeric - found.numeric) < allowed and not saturates
        if is_alike and there.tolerance < np.inf:
            yield nearby, there
        elif distance > JITTER * found.step:  # so far that it is another problem
            distance = max(distance / RUNG, JITTER * found.step)
        elif there.bound < abs(found.residual) / MARGIN:  # the slope jumps, and backward with it
            yield nearby, there


def _sit_on_a_jump(
    site: Site, part: Array, found: Comparison, others: Sequence[int], rng: np.random.Generator
) -> bool:
    """Whether the least move of other inputs makes it another problem, as a label's does."""
    if not others:
        return False
    rest = replace(site, positions=others)
    signs = site.xp.asarray(rng.choice([-1.0, 1.0], rest.x.size))
    moved = rest.shifted(rest.size * signs, 2 * site.point.precision.eps)
    slopes = moved and slopes_along(replace(site, point=moved.point), part, found.step)
    return not slopes or abs(dot(found.dy, slopes.value) - found.numeric) > DECISIVE * found.bound


def _unless_staircase(fault: Fault, direction: Array) -> Fault:
    """A zero gradient is right for a staircase, and wrong for a slope that is coarsely rounded."""
    site = fault.site
    if count(site.gradient):
        return fault
    short, long = (slopes_along(site, direction, h) for h in (natural_step(site), fault.step))
    if not (short and long and MARGIN * count(short.value) < count(long.value)):
        return fault
    reason = "the gradient is zero, which fits short steps but not long ones"
    return replace(fault, reason=reason, is_certain=False)


def _is_due_to_step(site: Site, part: Array, found: Comparison) -> bool:
    """Whether another step rules out an error of this size.

    A jump at the given point spoils every step there, but only the long ones at another. A step
    that spans few roundings to a hidden narrower type is biased, wherever it is taken.
    """
    steps = list(shorter(site, found.step))[:RUNGS_DOWN]
    if found.step < OUTLIER * site.noise:
        steps += longer(found.step)
    site = replace(site, noise=0.0)  # what seemed noise may have been the jump
    others = (compare(site, part, slopes_along(site, part, h), found.dy) for h in steps)
    return any(not (c.is_constant or c.disagrees) and c.bound < abs(found.residual) for c in others)


def _shows_with_ties_kept(site: Site, part: Array, found: Comparison) -> bool:
    """Parting tied elements can cross a kink that five points on a line do not show."""
    xp, moving = site.xp, part != 0
    values, first = xp.unique(site.x[moving], return_index=True)
    nearest = xp.minimum(xp.searchsorted(values, site.x), values.size - 1)
    kept = xp.where(values[nearest] == site.x, part[moving][first][nearest], 0)
    kept[site.frozen] = 0
    return not count(kept != part) or measure(site, kept, found.step).disagrees


def _usual_slope(site: Site, part: Array) -> float:
    """Along `part`, if its gradients were typical: in size, or else, if far less, in effect."""
    gradient = site.gradient if site.uncancelled is None else site.uncancelled
    by_size, sizes = (
        quantile(gradient, 0.5) * norm(part),
        site.xp.where(site.size > 0, site.size, 1),
    )
    return min(
        by_size, DECISIVE**2 * quantile(gradient * sizes, 0.5) * norm(part / sizes) or by_size
    )
