"""Choosing the step: walk a ladder of steps until one gives a clear answer."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ....kernels.arrays import Array
from ..reductions import norm
from .probe import DECISIVE, MOST_NOISE, SHARP, Comparison, compare, measure, slopes_along
from .subject import Site

RUNG = 6.0
"""From one step to the next. Truncation then changes 36-fold, and rounding 6-fold."""
LONGEST = 0.2
"""The longest step at which the outer points of a relative direction keep their signs."""
PAST_ROUNDING = 2 * MOST_NOISE
"""A step this long moves even a bfloat16."""
USABLE = 0.03
"""A rung with a relative tolerance below this is in the right region of the ladder."""
PROGRESS = 1.5
"""Error bars vary by about this factor, so a smaller gain is chance."""
ROUNDED_SLOPE = 0.25
"""Stairs that give a slope to within this at a long step may be a smooth function, rounded."""
CANCELLATION = 256
"""What is left when terms of ordinary size cancel, in machine epsilons."""
STEEP_CANCELLATION = 16 * CANCELLATION
"""The same for terms that were divided by √1e-5, as in a normalisation of a single value."""
NOT_ROUNDING = 1e3
"""Roughness of this many machine epsilons has some other cause than the type's own rounding."""


def natural_step(site: Site) -> float:
    """Where rounding and truncation balance, for a tame function in the type that runs."""
    return math.cbrt(site.point.precision.eps) / 2


def longer(step: float, longest: float = LONGEST) -> Iterator[float]:
    while step < longest / PROGRESS:
        step = min(step * RUNG, longest)
        yield step


def shorter(site: Site, step: float, rung: float = RUNG) -> Iterator[float]:
    shortest = 4 * site.point.precision.eps  # a few units in the last place
    while (step := step / rung) >= shortest:
        yield step


def walk(
    site: Site, direction: Array, first: float, longest: float = LONGEST, enough: float = 0.0
) -> Comparison:
    """The most telling comparison along `direction`. A relative tolerance of `enough` ends it."""
    start = measure(site, direction, first)
    if _is_stationary(start) or is_flat(site, start):
        top = measure(site, direction, longest)
        if is_flat(site, start) and is_flat(site, top) and not _shows_a_slope(top):
            return top if top.tolerance <= start.tolerance else start
        undrowned = start.error_bar < DECISIVE**2 * top.tolerance
        if _is_stationary(start) and _is_stationary(top) and undrowned:
            return start
    rungs = [start]
    ways = [longer(first, longest), shorter(site, first)]
    if start.noise > NOT_ROUNDING * site.point.precision.eps:
        ways.reverse()
    for steps in ways:
        previous = start
        for step in steps:
            best = min(rungs, key=_uncertainty)
            if _settles(best, enough) or (step < first and previous.is_constant):
                break
            rung = measure(site, direction, step)
            if _is_same_kink(rung, previous):
                return rung.excused()
            rungs.append(rung)
            gains = _uncertainty(rung) < _uncertainty(previous) / PROGRESS
            if min(_uncertainty(best), _uncertainty(rung)) < USABLE and not gains:
                break
            previous = rung
        if min(map(_uncertainty, rungs)) < min(USABLE, _uncertainty(start) / PROGRESS):
            break
    best = min(rungs, key=_uncertainty)
    flat = [rung for rung in rungs if is_flat(site, rung) and not _is_too_blunt(rung, best)]
    if flat and not (_uncertainty(best) < SHARP if best.disagrees else _shows_a_slope(best)):
        # Zero is right for a staircase.
        may_be_a_slope = best.disagrees and _uncertainty(best) < ROUNDED_SLOPE
        return replace(best, tolerance=math.inf) if may_be_a_slope else flat[0]
    return second_opinion(site, direction, best) if best.disagrees else best


def is_flat(site: Site, found: Comparison) -> bool:
    """Both sides are zero: exactly, or to within the rounding of outputs of ordinary size."""
    point = site.point
    if found.tolerance == math.inf:
        return False
    if not found.analytic_norm:
        return not found.disagrees and found.noise < CANCELLATION * point.precision.eps
    has_slope = max(found.numeric_norm, abs(found.numeric)) > DECISIVE * found.error_bar
    if has_slope and found.relative_tolerance < 1 / DECISIVE:
        return False
    eps = max(point.precision.eps, site.shipped.eps)
    if found.is_constant:  # the outputs may be what is left of far larger terms
        rounding = min(STEEP_CANCELLATION * eps, MOST_NOISE) * norm(found.dy)
    else:
        height = min(norm(found.dy), norm(found.dy * point.y))
        rounding = min(CANCELLATION * eps, MOST_NOISE) * height
    return max(found.analytic_norm, abs(found.numeric) * found.step / LONGEST) < rounding


def second_opinion(site: Site, direction: Array, suspect: Comparison) -> Comparison:
    """`suspect`, unless another step sees a different slope that explains the gradient better.

    A part of the function that rounds to a narrower type is flat at short steps, and a small
    ripple is flat at long ones. In both cases the step is at fault and not the gradient.
    """
    seen = slopes_along(site, direction, suspect.step)
    if seen is None:
        return suspect
    opinions = []
    for step in (*longer(suspect.step), *list(shorter(site, suspect.step))[:2]):
        slopes = slopes_along(site, direction, step)
        other = compare(site, direction, slopes, suspect.dy)
        if slopes is None or other.is_constant:
            continue
        change = norm(suspect.dy * (slopes.value - seen.value))
        differs = (
            max(change, abs(other.numeric - suspect.numeric)) > other.tolerance + suspect.tolerance
        )
        # A step that is merely too long differs too, but then it is rough and sees less slope.
        credible = other.numeric_norm > min(DECISIVE * other.error_bar, 2 * suspect.numeric_norm)
        explains = abs(other.residual) < max(other.tolerance, abs(suspect.residual) / 2)
        if differs and credible and explains:
            opinions.append(other)
    return min(opinions, key=lambda other: other.tolerance, default=suspect)


def _shows_a_slope(found: Comparison) -> bool:
    return found.tolerance < ROUNDED_SLOPE * min(abs(found.analytic), abs(found.numeric))


def _is_too_blunt(rung: Comparison, best: Comparison) -> bool:
    """Whether it would look flat even with the slope that a mismatch at `best` rests on."""
    return best.disagrees and not rung.is_constant and rung.tolerance > abs(best.numeric) / 2


def _is_stationary(found: Comparison) -> bool:
    return not found.analytic_norm and not found.disagrees and found.tolerance < math.inf


def _uncertainty(rung: Comparison) -> float:
    """A rung where nothing moved may have been lost in rounding, unless its step was long."""
    if rung.is_constant:
        return (1 if rung.step > PAST_ROUNDING else 1e300) / (1 + rung.step)
    return rung.relative_tolerance


def _settles(rung: Comparison, enough: float) -> bool:
    clear_fault = rung.significance > DECISIVE**2 and rung.relative_tolerance < SHARP
    return not rung.is_constant and (rung.sharp or clear_fault or rung.relative_tolerance < enough)


def _is_same_kink(rung: Comparison, other: Comparison) -> bool:
    """A kink at the point itself looks the same at every step."""
    visible = rung.error_bar > SHARP * rung.numeric_norm
    return visible and math.isclose(rung.error_bar, other.error_bar, rel_tol=SHARP)
