"""One measurement: the gradient beside the slope, along one direction and at one step."""

import math
from dataclasses import dataclass, replace

from ....kernels.arrays import Array
from ..reductions import count, dot, norm, quantile, ratio
from .restriction import Restriction
from .rule import Rule
from .slopes import ROUNDOFF, OutputErrors, Slopes, balanced_dy, selection_bias, slopes_along

MARGIN = 3.0
"""How many error bars make a tolerance."""
MOST_NOISE = 2.0**-7
"""No type rounds more coarsely than bfloat16, so more roughness than this is not rounding."""


@dataclass(frozen=True)
class Measurement:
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
    is_extremum: bool = False
    """Both sides say that the point is a minimum or a maximum."""
    tested: int = 0
    """How many elements add to `analytic`."""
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

    def excused(self) -> "Measurement":
        """The same, with a tolerance wide enough to agree."""
        return replace(self, tolerance=self.bound, sharp=False)


def measure(f: Restriction, direction: Array, step: float) -> Measurement:
    """With the point's dy and, unless that is sharp, with a dy on the best outputs."""
    slopes = slopes_along(f, direction, step)
    best = compare(f, direction, slopes, f.point.dy)
    if slopes is None or not slopes.value.size or (best.sharp and not best.disagrees):
        return best
    errors = OutputErrors(f, slopes)
    if count(errors.rough):
        # Across a kink or a jump, a right gradient can be any distance from the slope.
        dy = f.point.dy * ~errors.rough
        best = compare(f, direction, slopes, dy) if count(dy) else best.excused()
    for dy in () if best.sharp else balanced_dy(f, errors) or ():
        other = compare(f, direction, slopes, dy)
        other = replace(other, tolerance=other.tolerance + selection_bias(errors, dy))
        if best.disagrees or other.disagrees:
            best = max(best, other, key=lambda found: found.significance)
        else:
            best = min(best, other, key=lambda c: ratio(c.tolerance, c.typical or c.size))
    return replace(best, rough=ratio(count(errors.rough), count(errors.moved | errors.rough)))


def measure_with(f: Restriction, direction: Array, step: float, dy: Array) -> Measurement:
    return compare(f, direction, slopes_along(f, direction, step), dy)


def compare(f: Restriction, direction: Array, slopes: Slopes | None, dy: Array) -> Measurement:
    if slopes is None or count(dy[slopes.lost]) or count(direction[f.frozen]):
        return Measurement(slopes.step if slopes else 0.0, dy)
    step, numeric_norm = slopes.step, norm(dy * slopes.value)
    analytic, analytic_norm, typical, tested, sensitivity = _analytic(f, direction, dy)
    if not math.isfinite(analytic_norm):
        return Measurement(step, dy)

    error_bar = max(norm(dy * slopes.kink), 2 * norm(dy * slopes.truncation))
    height = math.hypot(norm(dy * f.point.y), numeric_norm * step)
    output_rounding = max(ROUNDOFF * f.point.output_eps, f.noise) * height
    rounding = math.hypot(output_rounding, input_rounding(f, sensitivity)) / step
    error = MARGIN * max(error_bar, errors_of_one_sign(slopes, dy), rounding)
    noise = min(ratio(error_bar * step, height), MOST_NOISE)
    size = max(analytic_norm, abs(analytic))
    tolerance = max(error, f.backward_error * size)
    sharp = is_sharp(error, tolerance, size, numeric_norm, typical)
    allowed = (
        underflow(f, direction) + cancellation(f, direction) + accepted(f, direction, analytic)
    )
    sides = analytic, dot(dy, slopes.value), max(tolerance, allowed), analytic_norm, numeric_norm
    is_extremum = size < slopes.negligible
    return Measurement(step, dy, *sides, error_bar, typical, noise, sharp, is_extremum, tested)


def _analytic(
    f: Restriction, direction: Array, dy: Array
) -> tuple[float, float, float, int, float]:
    """The sum, norm, median and count of gradient · direction, and the norm of gradient · x."""
    gradient = f.gradient_for(dy)
    terms = gradient * direction
    f.xp.copyto(terms, 0, where=direction == 0)
    found = float(terms.sum()), norm(terms), quantile(terms, 0.5), count(terms)
    f.xp.multiply(gradient, f.x, out=terms)
    f.xp.copyto(terms, 0, where=direction == 0)
    return *found, norm(terms)


SHARP = 1e-3


@Rule
def is_sharp(error: float, tolerance: float, size: float, slope: float, typical: float) -> bool:
    """Seeing an error of about `SHARP` in a typical element is good enough to stop looking."""
    return error < SHARP * min(size / 10, slope) and tolerance < 2 * SHARP * typical


@Rule
def errors_of_one_sign(slopes: Slopes, dy: Array) -> float:
    """The error bar adds the outputs' errors as if their signs were random. They need not be."""
    return max(abs(dot(dy, slopes.kink)) / 2, abs(dot(dy, slopes.truncation)))


@Rule
def input_rounding(f: Restriction, sensitivity: float) -> float:
    """The moved inputs are rounded too, which moves the outputs."""
    return ROUNDOFF * f.point.precision.eps * sensitivity


@Rule
def underflow(f: Restriction, direction: Array) -> float:
    """A gradient below the least number of its type is rightly zero."""
    return f.shipped.tiny * max(norm(direction), abs(float(direction.sum())))


@Rule
def cancellation(f: Restriction, direction: Array) -> float:
    """Under a dy with a pattern, a gradient may be only what rounding leaves of its terms."""
    terms = f.uncancelled
    return 0.0 if terms is None else f.backward_error * dot(abs(terms), abs(direction))


def accepted(f: Restriction, direction: Array, analytic: float) -> float:
    """What an error of the size that the user accepts can add."""
    if not f.accept:
        return 0.0
    by_chance = MARGIN * f.gradient_norm * float(abs(direction).max())
    return f.accept * min(f.gradient_norm * norm(direction), by_chance + 2 * abs(analytic))
