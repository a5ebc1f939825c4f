"""Every output's slope along a direction, with its own error bar, from five points on a line."""

import math
from dataclasses import dataclass

from ....kernels.arrays import Array
from ..reductions import count, dot, norm, quantile
from .restriction import Restriction
from .rule import Rule

OUTER = math.sqrt(5)
"""The outer pair of points, in steps. Irrational, so that rounding cannot look like a line."""
ROUNDOFF = 0.4
"""The deviation of a value that was rounded a few times, in machine epsilons."""
BEYOND_ROUNDING = 30
"""An error bar this many times an output's rounding comes from the function's shape."""
KINKED = 0.1
"""An output is rough if its error bar is this share of its own slope, and of a typical one."""


@dataclass(frozen=True)
class Slopes:
    step: float
    value: Array
    kink: Array
    """The even part that a parabola cannot explain: at a kink, half the change of slope."""
    truncation: Array
    """The odd part that a line cannot explain: the error of a plain central difference."""
    lost: Array
    """The outputs that left the domain. Their entries above are zero."""
    negligible: float
    """At an extremum of every output, the slope that cannot be told from none; elsewhere 0."""


def slopes_along(f: Restriction, direction: Array, step: float) -> Slopes | None:
    """Four forward calls. None if forward refuses one of the points."""
    xp, y = f.xp, f.point.y
    pairs = []
    for distance in (step, OUTER * step):
        ahead = f.evaluate(direction, distance)
        behind = None if ahead is None else f.evaluate(direction, -distance)
        if ahead is None or behind is None:
            return None
        ahead -= y
        behind -= y
        central = ahead - behind
        central /= 2 * distance
        ahead += behind
        ahead /= 2 * distance
        pairs.append((central, ahead))
    (value, inner_even), (truncation, kink) = pairs
    truncation -= value
    truncation /= OUTER**2 - 1
    value -= truncation  # Richardson extrapolation
    inner_even *= OUTER
    kink -= inner_even
    kink /= 1 - OUTER
    negligible = at_an_extremum(value, inner_even, kink, OUTER * step)
    lost = xp.flatnonzero(~(xp.isfinite(value) & xp.isfinite(kink)))
    value[lost] = kink[lost] = truncation[lost] = 0
    return Slopes(step, value, kink, truncation, lost, negligible)


class OutputErrors:
    """Each output's error bar, and which of them met a kink, a jump or the domain's edge."""

    def __init__(self, f: Restriction, slopes: Slopes) -> None:
        self.slopes, slope = slopes, abs(slopes.value)
        measured = f.xp.maximum(abs(slopes.kink), 2 * abs(slopes.truncation))
        noise = max(ROUNDOFF * f.point.output_eps, f.noise)
        self.rounding = rounding = abs(f.point.y) * (noise / slopes.step)
        self.moved = (slope > 0) | (measured > 0)
        self.error = f.xp.maximum(measured, rounding) * self.moved
        self.curved = measured > BEYOND_ROUNDING * rounding
        """Where a shorter step would do better."""
        self.kinked = measured > KINKED * slope + BEYOND_ROUNDING * rounding
        self.rough = self.kinked & (measured > KINKED * quantile(slope, 0.5))
        self.rough |= smooth_by_luck(self)
        self.rough[slopes.lost] = True


NEAR, PARABOLIC = 1e-7, 1e-2


@Rule
def at_an_extremum(value: Array, even: Array, kink: Array, distance: float) -> float:
    """Each output is a parabola, to `PARABOLIC`, and has its vertex within a step of `NEAR`.

    No step can measure a relative error in so small a slope, so a nearby point is checked instead.
    """
    share = NEAR / distance
    if not norm(value) < (negligible := share * norm(even)):
        return 0.0
    is_off = (abs(value) > share * abs(even)) | (abs(kink) > PARABOLIC * abs(even))
    return 0.0 if count(is_off) else negligible


LUCKY = 1e-3


@Rule
def smooth_by_luck(errors: OutputErrors) -> Array:
    """Where most outputs are rough, another counts as smooth only with a `LUCKY` error bar."""
    is_mostly_rough = 2 * count(errors.rough) > count(errors.moved)
    return is_mostly_rough and errors.error > LUCKY * abs(errors.slopes.value)


DROWNING = 15


@Rule
def balanced_dy(f: Restriction, errors: OutputErrors) -> list[Array]:
    """A dy on the smooth outputs, in which none weighs `DROWNING` times the error of the best."""
    xp, point, error = f.xp, f.point, errors.error
    allowed = max(DROWNING * quantile(error, 0.05), 1e-100 * float(error.max()))
    excess = error > allowed
    kept = errors.moved & ~errors.rough & ~(errors.kinked & excess)
    if not count(kept) or (count(kept) >= count(point.dy) and not count(excess)):
        return []
    # Powers of two keep dy exact in every type.
    weights = xp.where(excess, xp.exp2(xp.floor(xp.log2(allowed / error))), 1.0)
    return [point.representable(point.dy * weights * kept)]


BARELY = 3


@Rule
def selection_bias(errors: OutputErrors, dy: Array) -> float:
    """Of the outputs that move by under `BARELY` roundings, `dy` has those that rounding helped."""
    slope = errors.slopes.value
    return abs(dot(dy, slope * (abs(slope) < BARELY * errors.rounding)))
