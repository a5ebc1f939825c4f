"""Choosing the step: walk a ladder of steps until one gives a clear answer."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ....kernels.arrays import Array
from ..reductions import norm, ratio
from .probe import SHARP, Comparison, compare, measure, slopes_along
from .subject import Site

RUNG = 6.0
LONGEST = 0.2
"""The longest step at which the outer points of a relative direction keep their signs."""
PAST_ROUNDING = 2.0**-6
"""A step this long moves even a bfloat16."""
USABLE = 0.03
"""A rung with less blur than this is in the right region of the ladder."""
FINE_STAIRS = 0.25


def natural_step(site: Site) -> float:
    """Where rounding and curvature balance, for a tame function in the type that runs."""
    return math.cbrt(site.point.precision.eps) / 2


def longer(step: float, longest: float = LONGEST) -> Iterator[float]:
    while step < longest / 1.3:
        step = min(step * RUNG, longest)
        yield step


def shorter(step: float, shortest: float) -> Iterator[float]:
    while (step := step / RUNG) >= shortest:
        yield step


def walk(
    site: Site, direction: Array, first: float, longest: float = LONGEST, enough: float = 0.0
) -> Comparison:
    """The most telling comparison along `direction`. A blur of `enough` ends the walk."""
    start = measure(site, direction, first)
    if is_flat(site, start) or _is_stationary(start):
        top = measure(site, direction, longest)
        if is_flat(site, start) and is_flat(site, top):
            return top
        if _is_stationary(start) and _is_stationary(top) and start.scatter < 100 * top.tolerance:
            return start  # nothing drowns it, so no other step would say more
    rungs = [start]
    ways = [longer(first, longest), shorter(first, max(4 * site.point.precision.eps, 1e-13))]
    if start.noise > 1e3 * site.point.precision.eps:
        ways.reverse()  # more likely kinks or curvature than rounding
    for steps in ways:
        previous = start
        for step in steps:
            best = min(rungs, key=_murk)
            if _settles(best, enough) or (step < first and previous.still):
                break
            rung = measure(site, direction, step)
            if _is_same_kink(rung, previous):
                return rung.excused()
            rungs.append(rung)
            if min(_murk(best), _murk(rung)) < USABLE and not _murk(rung) < _murk(previous) / 1.5:
                break
            previous = rung
        if min(map(_murk, rungs)) < min(USABLE, _murk(start) / 1.5):
            break
    best = min(rungs, key=_murk)
    flat = [rung for rung in rungs if is_flat(site, rung)]
    if flat and not (best.disagrees and _murk(best) < SHARP):
        # Zero is right for a staircase, but fine stairs may be a slope, rounded.
        fine_stairs = best.disagrees and _murk(best) < FINE_STAIRS
        return replace(best, tolerance=math.inf) if fine_stairs else flat[0]
    return second_opinion(site, direction, best) if best.disagrees else best


def is_flat(site: Site, found: Comparison) -> bool:
    """Both sides are zero: exactly, or to within the rounding of outputs of ordinary size."""
    point = site.point
    if found.tolerance == math.inf:
        return False
    if not found.spread:
        return not found.disagrees and found.noise < 256 * point.precision.eps
    if found.blur < 0.1 and found.bulk > 10 * found.scatter:
        return False
    eps = max(point.precision.eps, point.subject.precision.eps)
    rounding = min(256 * eps, 0.01) * norm(found.dy)
    if not found.still:  # where nothing moves, the outputs may be what is left of larger terms
        rounding *= min(1, ratio(norm(found.dy * point.y), norm(found.dy)))
    return max(found.spread, abs(found.numeric) * found.step / LONGEST) < rounding


def _is_stationary(found: Comparison) -> bool:
    return not found.spread and not found.disagrees and found.tolerance < math.inf


def _murk(rung: Comparison) -> float:
    """How little a rung says. One where nothing moved may have been lost in rounding."""
    if rung.still:
        return 1 / (1 + rung.step) if rung.step > PAST_ROUNDING else 1e300 / (1 + rung.step)
    return rung.blur


def _settles(rung: Comparison, enough: float) -> bool:
    clear_fault = rung.significance > 100 and rung.blur < SHARP
    return not rung.still and (rung.sharp or clear_fault or rung.blur < enough)


def _is_same_kink(rung: Comparison, other: Comparison) -> bool:
    """A kink at the point itself looks the same at every step."""
    visible = rung.scatter > SHARP * rung.bulk
    return visible and math.isclose(rung.scatter, other.scatter, rel_tol=1e-3)


def second_opinion(site: Site, direction: Array, suspect: Comparison) -> Comparison:
    """`suspect`, unless another step sees a different slope that explains the gradient better.

    A part of the function that rounds to a narrower type is flat at short steps, and a small
    ripple is flat at long ones. In both cases the step is at fault and not the gradient.
    """
    seen = slopes_along(site, direction, suspect.step)
    if seen is None:
        return suspect
    steps = [
        *longer(max(suspect.step, 1e-5)),
        *shorter(suspect.step, max(suspect.step / 50, 1e-6)),
    ]
    opinions = []
    for step in steps:
        slopes = slopes_along(site, direction, step)
        other = compare(site, direction, slopes, suspect.dy)
        if slopes is None or other.still:
            continue
        apart = max(
            norm(suspect.dy * (slopes.value - seen.value)), abs(other.numeric - suspect.numeric)
        )
        differs = apart > other.tolerance + suspect.tolerance
        # A step that is merely too long differs too, but then it is rough and sees less slope.
        credible = other.scatter < other.bulk / 12 or other.bulk > 2 * suspect.bulk
        explains = abs(other.residual) < max(other.tolerance, abs(suspect.residual) / 2)
        if differs and credible and explains:
            opinions.append(other)
    return min(opinions, key=lambda other: other.tolerance, default=suspect)
