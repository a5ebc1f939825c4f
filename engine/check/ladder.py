"""Choosing the step: walk a ladder of steps until one gives a clear answer."""

import math
from collections.abc import Iterator

from ...kernels.arrays import Array
from .probe import Comparison, compare, measure, slopes_along
from .reductions import norm
from .subject import Site

RUNG = 6.0
LONGEST = 0.2
"""The longest step at which the outer points of a relative direction keep their signs."""
PAST_ROUNDING = 2.0**-6
"""A step this long moves even a bfloat16."""
USABLE = 0.03
STAIRCASE = 0.2
"""Stairs fine enough to show a slope to within this are taken for rounding."""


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


def walk(site: Site, direction: Array, first: float, longest: float = LONGEST) -> Comparison:
    """The most telling comparison along `direction`."""
    start = best = measure(site, direction, first)
    shortest = max(4 * site.point.precision.eps, 1e-13)
    ways = [longer(first, longest), shorter(first, shortest)]
    if start.noise > 1e3 * site.point.precision.eps and not start.still:
        ways.reverse()  # more likely kinks or curvature than rounding
    for steps in ways:
        previous = start
        for step in steps:
            if _settles(best) or (step < first and start.still):
                break
            rung = measure(site, direction, step)
            best = min(best, rung, key=_murk)
            # A kink at the point itself looks the same at every step.
            level = not rung.still and 0.8 < rung.tolerance / (previous.tolerance or 1) < 1.25
            if level or (_murk(best) < USABLE and not _murk(rung) < _murk(previous) / 1.5):
                break
            previous = rung
        if _murk(best) < min(USABLE, _murk(start) / 1.5):
            break
    if not start.spread and _is_agreed(start) and not best.blur < STAIRCASE:
        return start  # flat between its jumps, like floor, and so a zero gradient is right
    return second_opinion(site, direction, best) if best.disagrees else best


def _murk(rung: Comparison) -> float:
    """How little a rung says. One where nothing moved may have been lost in rounding."""
    if rung.still:
        return 1 / (1 + rung.step) if rung.step > PAST_ROUNDING else 1e300 / (1 + rung.step)
    return rung.blur


def _is_agreed(rung: Comparison) -> bool:
    return rung.tolerance < math.inf and not rung.disagrees


def _settles(rung: Comparison) -> bool:
    return not rung.still and (rung.sharp or (rung.significance > 100 and rung.blur < 1e-3))


def second_opinion(site: Site, direction: Array, suspect: Comparison) -> Comparison:
    """`suspect`, unless another step sees a different slope that explains the gradient better.

    A part of the function that rounds to a narrower type is flat at short steps, and a small
    ripple is flat at long ones. In both cases the step is at fault and not the gradient.
    """
    seen = slopes_along(site, direction, suspect.step)
    if seen is None:
        return suspect
    best = suspect
    for step in (
        *longer(max(suspect.step, 1e-5)),
        *shorter(suspect.step, max(suspect.step / 50, 1e-6)),
    ):
        slopes = slopes_along(site, direction, step)
        other = compare(site, direction, slopes, suspect.dy)
        if slopes is None or other.still:
            continue
        apart = norm(suspect.dy * (slopes.value - seen.value))
        differs = (
            max(apart, abs(other.numeric - suspect.numeric)) > other.tolerance + suspect.tolerance
        )
        explains = abs(other.residual) < max(other.tolerance, abs(suspect.residual) / 2)
        if differs and explains and (best is suspect or other.tolerance < best.tolerance):
            best = other
    return best
