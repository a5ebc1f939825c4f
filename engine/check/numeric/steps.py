"""Choosing the step: walk a ladder of steps until one gives a clear answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....kernels.arrays import Array
from ..reductions import norm
from .measurement import MOST_NOISE, Measurement, compare, measure
from .restriction import Restriction
from .rule import Rule
from .slopes import slopes_along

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


def natural_step(f: Restriction) -> float:
    """Where rounding and truncation balance, for a tame function in the type that runs."""
    return math.cbrt(f.point.precision.eps) / 2


def longer(step: float, longest: float = LONGEST) -> Iterator[float]:
    while step < longest / PROGRESS:
        step = min(step * RUNG, longest)
        yield step


def shorter(f: Restriction, step: float, rung: float = RUNG) -> Iterator[float]:
    shortest = 4 * f.point.precision.eps  # a few units in the last place
    while (step := step / rung) >= shortest:
        yield step


def walk(
    f: Restriction, direction: Array, first: float, longest: float = LONGEST, enough: float = 0.0
) -> Measurement:
    """The most telling measurement along `direction`. A relative tolerance of `enough` ends it."""
    start = measure(f, direction, first)
    if _is_stationary(start) or is_flat(f, start):
        top = measure(f, direction, longest)
        if found := flat_at_both_ends(f, start, top) or stationary_at_both_ends(start, top):
            return found
    if start.is_extremum and start.analytic_norm and not start.disagrees:
        return start
    rungs = [start]
    ways = [longer(first, longest), shorter(f, first)]
    for steps in reversed(ways) if is_too_rough_for_rounding(f, start) else ways:
        previous = start
        for step in steps:
            best = min(rungs, key=_uncertainty)
            is_futile = step < first and (nothing_moves(previous) or is_within_one_stair(f, step))
            if _settles(best, enough) or is_futile:
                break
            rung = measure(f, direction, step)
            if is_same_kink(rung, previous):
                return rung.excused()
            rungs.append(rung)
            gains = _uncertainty(rung) < _uncertainty(previous) / PROGRESS
            if min(_uncertainty(best), _uncertainty(rung)) < USABLE and not gains:
                break
            previous = rung
        if min(map(_uncertainty, rungs)) < min(USABLE, _uncertainty(start) / PROGRESS):
            break
    best = min(rungs, key=_uncertainty)
    if found := staircase(f, rungs, best):
        return found
    return (best.disagrees and second_opinion(f, direction, best)) or best


def is_flat(f: Restriction, found: Measurement) -> bool:
    """Both sides are zero: exactly, or to within the rounding of outputs of ordinary size."""
    if found.tolerance == math.inf:
        return False
    if not found.analytic_norm:
        return not found.disagrees and found.noise < CANCELLED * f.point.precision.eps
    rounding = left_of_larger_terms(f, found) or below_rounding(f, found)
    size = max(found.analytic_norm, abs(found.numeric) * found.step / LONGEST)
    return size < rounding and not has_a_clear_slope(found)


def _is_stationary(found: Measurement) -> bool:
    return not found.analytic_norm and not found.disagrees and found.tolerance < math.inf


def _uncertainty(rung: Measurement) -> float:
    """A rung where nothing moved may have been lost in rounding, unless its step was long."""
    if rung.is_constant:
        return (1 if rung.step > PAST_ROUNDING else 1e300) / (1 + rung.step)
    return rung.relative_tolerance


def _settles(rung: Measurement, enough: float) -> bool:
    return (rung.sharp or rung.relative_tolerance < enough) and not rung.is_constant


ROUNDED_SLOPE = 0.25
"""Stairs that give a slope to within this at a long step may be a smooth function, rounded."""


def _shows_a_slope(found: Measurement) -> bool:
    return found.tolerance < ROUNDED_SLOPE * min(abs(found.analytic), abs(found.numeric))


CANCELLED = 256


@Rule
def below_rounding(f: Restriction, found: Measurement) -> float:
    """Terms of the outputs' size that cancel leave `CANCELLED` epsilons. That is still zero."""
    eps = max(f.point.precision.eps, f.shipped.eps)
    return min(CANCELLED * eps, MOST_NOISE) * min(norm(found.dy), norm(found.dy * f.point.y))


STEEP = 4096


@Rule
def left_of_larger_terms(f: Restriction, found: Measurement) -> float:
    """Constant outputs may hide terms `STEEP` times larger, as a normalised single value does."""
    eps = max(f.point.precision.eps, f.shipped.eps)
    return found.is_constant and min(STEEP * eps, MOST_NOISE) * norm(found.dy)


CLEAR_SLOPE = 10


@Rule
def has_a_clear_slope(found: Measurement) -> bool:
    """A slope of `CLEAR_SLOPE` error bars is no rounding, however small it is."""
    has_slope = max(found.numeric_norm, abs(found.numeric)) > CLEAR_SLOPE * found.error_bar
    return has_slope and found.relative_tolerance < 1 / CLEAR_SLOPE


@Rule
def flat_at_both_ends(f: Restriction, start: Measurement, top: Measurement) -> Measurement | None:
    """What is flat at the first step and at the longest needs no ladder."""
    if is_flat(f, start) and is_flat(f, top) and not _shows_a_slope(top):
        return top if top.tolerance <= start.tolerance else start
    return None


DROWNED = 100


@Rule
def stationary_at_both_ends(start: Measurement, top: Measurement) -> Measurement | None:
    """Nor does a zero gradient that agrees at both, unless the first is `DROWNED` in noise."""
    is_clear = start.error_bar < DROWNED * top.tolerance
    return start if _is_stationary(start) and _is_stationary(top) and is_clear else None


NOT_ROUNDING = 1e3


@Rule
def is_too_rough_for_rounding(f: Restriction, start: Measurement) -> bool:
    """Roughness of `NOT_ROUNDING` epsilons is likely a kink, so shorter steps are tried first."""
    return start.noise > NOT_ROUNDING * f.point.precision.eps


@Rule
def nothing_moves(rung: Measurement) -> bool:
    """Where a step moves no output, a shorter one will not either."""
    return rung.is_constant


STAIR = 2


@Rule
def is_within_one_stair(f: Restriction, step: float) -> bool:
    """A narrower type inside has stairs `STAIR` times its noise. Their jumps are no slope."""
    return step < STAIR * f.noise


SAME_KINK = 1e-3


@Rule
def is_same_kink(rung: Measurement, other: Measurement) -> bool:
    """A kink at the point itself gives the same error bar at every step, to `SAME_KINK`."""
    visible = rung.error_bar > SAME_KINK * rung.numeric_norm
    return visible and math.isclose(rung.error_bar, other.error_bar, rel_tol=SAME_KINK)


NO_STAIRS = 1e-3


@Rule
def staircase(
    f: Restriction, rungs: Sequence[Measurement], best: Measurement
) -> Measurement | None:
    """Zero is right for a staircase, unless long steps give a slope to within `NO_STAIRS`."""
    flat = [rung for rung in rungs if is_flat(f, rung) and not is_too_blunt(rung, best)]
    if not flat or (_uncertainty(best) < NO_STAIRS if best.disagrees else _shows_a_slope(best)):
        return None
    return replace(best, tolerance=math.inf) if may_be_a_rounded_slope(best) else flat[0]


@Rule
def may_be_a_rounded_slope(best: Measurement) -> bool:
    """Fine stairs with a steady slope prove nothing either way."""
    return best.disagrees and _uncertainty(best) < ROUNDED_SLOPE


@Rule
def is_too_blunt(rung: Measurement, best: Measurement) -> bool:
    """A rung shows no staircase if it would look flat even with the slope that `best` sees."""
    return best.disagrees and not rung.is_constant and rung.tolerance > abs(best.numeric) / 2


@Rule
def second_opinion(f: Restriction, direction: Array, suspect: Measurement) -> Measurement | None:
    """Another step that sees a different slope, and one that explains the gradient better.

    A part of the function that rounds to a narrower type is flat at short steps, and a small
    ripple is flat at long ones. In both cases the step is at fault and not the gradient.
    """
    seen = slopes_along(f, direction, suspect.step)
    if seen is None:
        return None
    opinions = []
    for step in (*longer(suspect.step), *list(shorter(f, suspect.step))[:2]):
        slopes = slopes_along(f, direction, step)
        other = compare(f, direction, slopes, suspect.dy)
        if slopes is None or other.is_constant or is_merely_too_long(other, suspect):
            continue
        change = max(
            norm(suspect.dy * (slopes.value - seen.value)), abs(other.numeric - suspect.numeric)
        )
        explains = abs(other.residual) < max(other.tolerance, abs(suspect.residual) / 2)
        if explains and change > other.tolerance + suspect.tolerance:
            opinions.append(other)
    return min(opinions, key=lambda other: other.tolerance, default=None)


CREDIBLE = 10


@Rule
def is_merely_too_long(other: Measurement, suspect: Measurement) -> bool:
    """Such a step differs too, but it sees no more slope, and under `CREDIBLE` error bars of it."""
    return not other.numeric_norm > min(CREDIBLE * other.error_bar, 2 * suspect.numeric_norm)
