"""One measurement: the slope along a direction at one step, with its own error bar."""

import math
from dataclasses import dataclass, replace

from ....kernels.arrays import Array
from ..reductions import count, dot, norm, quantile, ratio
from .subject import Site, flatten, unflatten

OUTER = math.sqrt(5)
"""The outer pair of points, in steps. Irrational, so that rounding cannot look like a line."""

MARGIN = 3.0
"""How many error bars make a tolerance."""

SHARP = 1e-3
"""Seeing an error of this size in a typical element is good enough to stop looking."""


@dataclass(frozen=True)
class Slopes:
    """Every output's slope along a direction, from five points on a line."""

    step: float
    value: Array
    bend: Array
    """What a parabola cannot explain on the even side: at a kink, half the change of slope."""
    skew: Array
    """The same on the odd side: the error of a plain central difference."""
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
    spread: float = 0.0
    """The size that `analytic` would have without lucky cancellation."""
    bulk: float = 0.0
    """The same for `numeric`."""
    scatter: float = 0.0
    """The error bar on `numeric` that the five points themselves give."""
    typical: float = 0.0
    """What a typical element adds to `analytic`."""
    noise: float = 0.0
    """The outputs' measured roughness, relative to their size."""
    still: bool = False
    """No output moved."""
    sharp: bool = False
    """Another step or another dy has little to add."""
    rough: float = 0.0
    """The share of the outputs that met a kink, a jump or the domain's edge."""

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
        return max(self.spread, abs(self.analytic), abs(self.numeric))

    @property
    def blur(self) -> float:
        """The tolerance, relative to what is being measured."""
        return ratio(self.tolerance, self.size)

    def excused(self) -> "Comparison":
        """The same, with a tolerance wide enough to agree."""
        return replace(self, tolerance=self.tolerance + abs(self.residual), sharp=False)


def measure(site: Site, direction: Array, step: float, noise: float = 0.0) -> Comparison:
    """Compare with the point's dy and, if that is not decisive, with dy on the best outputs.

    `noise` is a relative rounding error that the outputs are already known to have.
    """
    slopes = slopes_along(site, direction, step)
    whole = compare(site, direction, slopes, site.point.dy, noise)
    if slopes is None or not slopes.value.size or (whole.sharp and not whole.disagrees):
        return whole
    sorted_out = _sort_outputs(site, slopes, noise)
    if sorted_out.rough:
        # Across a kink or a jump, a right gradient can be any distance from the slope.
        dy = site.point.dy * sorted_out.smooth
        whole = compare(site, direction, slopes, dy, noise) if count(dy) else whole.excused()
    best = whole
    if sorted_out.focus is not None and not whole.sharp and whole.significance < 10:
        focused = compare(site, direction, slopes, sorted_out.focus, noise)
        if whole.disagrees or focused.disagrees:
            best = max(whole, focused, key=lambda comparison: comparison.significance)
        else:
            best = min(whole, focused, key=lambda c: ratio(c.tolerance, c.typical or c.size))
    return replace(best, rough=sorted_out.rough)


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
    (value, inner_bend), (skew, bend) = pairs
    skew -= value
    skew /= OUTER**2 - 1
    value -= skew
    inner_bend *= OUTER
    bend -= inner_bend
    bend /= 1 - OUTER
    lost = xp.flatnonzero(~(xp.isfinite(value) & xp.isfinite(bend)))
    value[lost] = bend[lost] = skew[lost] = 0
    return Slopes(step, value, bend, skew, lost)


def compare(
    site: Site, direction: Array, slopes: Slopes | None, dy: Array, noise: float = 0.0
) -> Comparison:
    if slopes is None or count(dy[slopes.lost]):
        return Comparison(slopes.step if slopes else 0.0, dy)
    gradient = site.gradient_for(dy)
    moving = direction != 0
    terms = site.xp.where(moving, gradient * direction, 0)
    analytic, spread = float(terms.sum()), norm(terms)
    if not math.isfinite(spread):
        return Comparison(slopes.step, dy)

    # Errors of random sign add up as a length; the plain sums catch those that do not.
    scatter = max(norm(dy * slopes.bend), 2 * norm(dy * slopes.skew))
    drift = max(abs(dot(dy, slopes.bend)), 2 * abs(dot(dy, slopes.skew)))
    bulk = norm(dy * slopes.value)
    height = math.hypot(norm(dy * site.point.y), bulk * slopes.step)
    lever = norm(site.xp.where(moving, gradient * site.size, 0))
    eps = site.point.precision.eps
    rounding = math.hypot(max(0.4 * eps, noise) * height, 0.4 * eps * lever) / slopes.step
    measured = min(ratio(scatter * slopes.step, height), 2.0**-7)
    error = max(MARGIN * max(scatter, rounding), MARGIN / 2 * drift)
    size = max(spread, abs(analytic))
    exactness = max(site.exactness, 2 * measured)
    tolerance = max(error, exactness * size)
    typical = quantile(terms, 0.5)
    return Comparison(
        slopes.step,
        dy,
        analytic,
        numeric=dot(dy, slopes.value),
        tolerance=tolerance,
        spread=spread,
        bulk=bulk,
        scatter=scatter,
        typical=typical,
        noise=measured,
        still=scatter == bulk == 0,
        sharp=error < SHARP * min(size / 10, bulk) and tolerance < 2 * SHARP * typical,
    )


@dataclass(frozen=True)
class _Outputs:
    smooth: Array
    """Which outputs met no kink, jump or edge of the domain."""
    rough: float
    """The share of the moving outputs that did."""
    focus: Array | None
    """A dy on the smooth outputs that moved, which lets no one's error drown the others."""


def _sort_outputs(site: Site, slopes: Slopes, noise: float) -> _Outputs:
    xp, point = site.xp, site.point
    slope = abs(slopes.value)
    error = xp.maximum(abs(slopes.bend), 2 * abs(slopes.skew))
    moved = (slope > 0) | (error > 0)
    rounding = abs(point.y) * (max(0.4 * point.precision.eps, noise) / slopes.step)
    kinked = error > 0.1 * slope + 30 * rounding
    error = xp.maximum(error, rounding) * moved
    allowed = max(16 * quantile(error, 0.05), 1e-100 * float(error.max()))
    excess = error > allowed
    rough = kinked & (error > 0.1 * quantile(slope, 0.5))
    if 2 * count(rough) > count(moved):  # then the rest may look smooth by mere luck
        rough |= error > 1e-3 * slope
    rough[slopes.lost] = True
    kept = moved & ~rough & ~(kinked & excess)
    focus = None
    if count(kept) and (count(kept) < count(point.dy) or count(excess)):
        # Powers of two keep dy exact in every type.
        weights = xp.where(excess, xp.exp2(xp.floor(xp.log2(allowed / error))), 1.0)
        focus = flatten(unflatten(point.dy * weights * kept, point.floats))
    return _Outputs(~rough, ratio(count(rough), count(moved | rough)), focus)
