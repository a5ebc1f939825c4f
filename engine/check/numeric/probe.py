"""One measurement: the slope along a direction at one step, with its own error bar."""

import math
from dataclasses import dataclass, replace

from ....kernels.arrays import Array
from ..reductions import count, dot, norm, quantile, ratio
from .subject import Site

OUTER = math.sqrt(5)
"""The outer pair of points, in steps. Irrational, so that rounding cannot look like a line."""
MARGIN = 3.0
"""How many error bars make a tolerance."""
ROUNDOFF = 0.4
"""The deviation of a value that was rounded a few times, in machine epsilons."""
MOST_NOISE = 2.0**-7
"""No type rounds more coarsely than bfloat16, so more roughness than this is not rounding."""
SHARP = 1e-3
"""Seeing an error of this size in a typical element is good enough to stop looking."""
DECISIVE = 10
"""This many times another quantity leaves no doubt which is the larger."""
OUTLIER = 30
"""An output whose error is this many times its rounding, or the others' error, stands apart."""


@dataclass(frozen=True)
class Slopes:
    """Every output's slope along a direction, from five points on a line."""

    step: float
    value: Array
    kink: Array
    """The even part that a parabola cannot explain: at a kink, half the change of slope."""
    truncation: Array
    """The odd part that a line cannot explain: the error of a plain central difference."""
    lost: Array
    """The outputs that left the domain. Their entries above are zero."""


@dataclass(frozen=True)
class Comparison:
    """⟨gradient, direction⟩ beside ⟨dy, slopes⟩."""

    step: float
    dy: Array
    analytic: float = 0.0
    numeric: float = 0.0
    tolerance: float = math.inf
    analytic_norm: float = 0.0
    """The norm of the terms of `analytic`: its size without lucky cancellation."""
    numeric_norm: float = 0.0
    error_bar: float = 0.0
    """On `numeric`, from the five points themselves."""
    typical: float = 0.0
    """What a typical element adds to `analytic`."""
    noise: float = 0.0
    """The outputs' measured roughness, relative to their size."""
    sharp: bool = False
    """Another step or another dy has little to add."""
    rough: float = 0.0
    """The share of the moving outputs that had no clear slope."""

    @property
    def residual(self) -> float:
        return self.analytic - self.numeric

    @property
    def significance(self) -> float:
        return ratio(abs(self.residual), self.tolerance) if self.tolerance < math.inf else 0.0

    @property
    def disagrees(self) -> bool:
        return self.significance > 1

    @property
    def size(self) -> float:
        return max(self.analytic_norm, abs(self.analytic), abs(self.numeric))

    @property
    def relative_tolerance(self) -> float:
        return ratio(self.tolerance, self.size)

    @property
    def bound(self) -> float:
        """The largest error in `analytic` that is consistent with what was seen."""
        return self.tolerance + abs(self.residual)

    @property
    def is_constant(self) -> bool:
        return self.error_bar == self.numeric_norm == 0 and self.tolerance < math.inf

    def excused(self) -> "Comparison":
        """The same, with a tolerance wide enough to agree."""
        return replace(self, tolerance=self.bound, sharp=False)


def measure(site: Site, direction: Array, step: float) -> Comparison:
    """Compare with the point's dy and, if that is not decisive, with dy on the best outputs."""
    slopes = slopes_along(site, direction, step)
    best = compare(site, direction, slopes, site.point.dy)
    if slopes is None or not slopes.value.size or (best.sharp and not best.disagrees):
        return best
    errors = OutputErrors(site, slopes)
    if count(errors.rough):
        # Across a kink or a jump, a right gradient can be any distance from the slope.
        dy = site.point.dy * ~errors.rough
        best = compare(site, direction, slopes, dy) if count(dy) else best.excused()
    if not best.sharp and best.significance < DECISIVE and (dy := errors.balanced()) is not None:
        other = compare(site, direction, slopes, dy)
        other = replace(other, tolerance=other.tolerance + errors.selection_bias(dy))
        if best.disagrees or other.disagrees:
            best = max(best, other, key=lambda found: found.significance)
        else:
            best = min(best, other, key=lambda c: ratio(c.tolerance, c.typical or c.size))
    return replace(best, rough=ratio(count(errors.rough), count(errors.moved | errors.rough)))


def slopes_along(site: Site, direction: Array, step: float) -> Slopes | None:
    """Four forward calls. None if forward refuses one of the points."""
    xp, y = site.xp, site.point.y
    pairs = []
    for distance in (step, OUTER * step):
        ahead = site.evaluate(direction, distance)
        behind = None if ahead is None else site.evaluate(direction, -distance)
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
    lost = xp.flatnonzero(~(xp.isfinite(value) & xp.isfinite(kink)))
    value[lost] = kink[lost] = truncation[lost] = 0
    return Slopes(step, value, kink, truncation, lost)


def compare(site: Site, direction: Array, slopes: Slopes | None, dy: Array) -> Comparison:
    if slopes is None or count(dy[slopes.lost]) or count(direction[site.frozen]):
        return Comparison(slopes.step if slopes else 0.0, dy)
    point, step, numeric_norm = site.point, slopes.step, norm(dy * slopes.value)
    analytic, analytic_norm, typical, sensitivity = _analytic(site, direction, dy)
    if not math.isfinite(analytic_norm):
        return Comparison(step, dy)

    # Errors of random sign add up as a norm; the plain sums catch those that do not.
    error_bar = max(norm(dy * slopes.kink), 2 * norm(dy * slopes.truncation))
    bias = max(abs(dot(dy, slopes.kink)) / 2, abs(dot(dy, slopes.truncation)))
    height = math.hypot(norm(dy * point.y), numeric_norm * step)
    output_rounding = max(ROUNDOFF * point.output_eps, site.noise) * height
    input_rounding = ROUNDOFF * point.precision.eps * sensitivity
    error = MARGIN * max(error_bar, bias, math.hypot(output_rounding, input_rounding) / step)
    noise = min(ratio(error_bar * step, height), MOST_NOISE)
    size = max(analytic_norm, abs(analytic))
    # A backward is no more exact than its forward.
    tolerance = max(error, max(site.backward_error, 2 * noise) * size)
    sharp = error < SHARP * min(size / DECISIVE, numeric_norm) and tolerance < 2 * SHARP * typical
    tolerance = max(tolerance, _allowance(site, direction, analytic))
    numeric = dot(dy, slopes.value)
    norms = analytic_norm, numeric_norm
    return Comparison(
        step, dy, analytic, numeric, tolerance, *norms, error_bar, typical, noise, sharp
    )


def _analytic(site: Site, direction: Array, dy: Array) -> tuple[float, float, float, float]:
    """The sum, norm and median of gradient · direction, and the norm of gradient · x there."""
    gradient = site.gradient_for(dy)
    terms = gradient * direction
    site.xp.copyto(terms, 0, where=direction == 0)
    found = float(terms.sum()), norm(terms), quantile(terms, 0.5)
    site.xp.multiply(gradient, site.x, out=terms)
    site.xp.copyto(terms, 0, where=direction == 0)
    return *found, norm(terms)


def _allowance(site: Site, direction: Array, analytic: float) -> float:
    """What underflow, cancellation under a dy with a pattern, and `accept` may add."""
    length = norm(direction)
    allowed = site.shipped.tiny * max(length, abs(float(direction.sum())))
    if site.uncancelled is not None:
        allowed += site.backward_error * dot(abs(site.uncancelled), abs(direction))
    if site.accept:
        by_chance = MARGIN * site.gradient_norm * float(abs(direction).max())
        allowed += site.accept * min(site.gradient_norm * length, by_chance + 2 * abs(analytic))
    return allowed


class OutputErrors:
    """Each output's error bar, and which of them met a kink, a jump or the domain's edge."""

    def __init__(self, site: Site, slopes: Slopes) -> None:
        self._site, self.slopes, xp, slope = site, slopes, site.xp, abs(slopes.value)
        measured = xp.maximum(abs(slopes.kink), 2 * abs(slopes.truncation))
        noise = max(ROUNDOFF * site.point.output_eps, site.noise)
        rounding = self._rounding = abs(site.point.y) * (noise / slopes.step)
        self.moved = (slope > 0) | (measured > 0)
        self.error = xp.maximum(measured, rounding) * self.moved
        self.curved = measured > OUTLIER * rounding
        """Where a shorter step would do better."""
        self._kinked = measured > slope / DECISIVE + OUTLIER * rounding
        self.rough = self._kinked & (measured > quantile(slope, 0.5) / DECISIVE)
        if 2 * count(self.rough) > count(self.moved):  # then the rest may look smooth by luck
            self.rough |= self.error > SHARP * slope
        self.rough[slopes.lost] = True

    def balanced(self) -> Array | None:
        """A dy on the smooth outputs that moved, which lets no one's error drown the others."""
        xp, point, error = self._site.xp, self._site.point, self.error
        allowed = max(OUTLIER / 2 * quantile(error, 0.05), 1e-100 * float(error.max()))
        excess = error > allowed
        kept = self.moved & ~self.rough & ~(self._kinked & excess)
        if not count(kept) or (count(kept) >= count(point.dy) and not count(excess)):
            return None
        # Powers of two keep dy exact in every type.
        weights = xp.where(excess, xp.exp2(xp.floor(xp.log2(allowed / error))), 1.0)
        return point.representable(point.dy * weights * kept)

    def selection_bias(self, dy: Array) -> float:
        """Of the outputs that barely move, `balanced` keeps those that rounding helped along."""
        slope = self.slopes.value
        return abs(dot(dy, slope * (abs(slope) < MARGIN * self._rounding)))
