"""Checking one site: which probes to make, and what their evidence adds up to."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array
from ..reductions import count, norm, quantile, ratio
from ..report import Resolution
from . import directions
from .confirm import SMALLEST_FAULT, Dismissed, Fault, investigate
from .coverage import cover
from .ladder import (
    LONGEST,
    NOT_ROUNDING,
    PROGRESS,
    USABLE,
    is_flat,
    longer,
    natural_step,
    shorter,
    walk,
)
from .probe import DECISIVE, MARGIN, SHARP, Comparison, compare, slopes_along
from .singular import non_finite_fault
from .subject import Site

Draw = Callable[[Site, np.random.Generator], Array]

COARSEST = 0.1
"""A run that could not have seen this factor on the whole gradient is inconclusive."""
GOAL = 1e-5
"""A norm this fine needs no further probes."""
GROUP_GOAL = 1e-2
"""A group gets a probe of its own if an error of this share of its gradient could be hidden."""
CHANCE = 10
"""An error this many bounds long hides from one random direction 8% of the time, from two 0.6%."""
HEADROOM = 4
"""Rounding that was seen at one element may be this much larger at another."""
FEW = 16
"""Up to this many elements can be moved one by one."""
FURTHEST = 0.5
"""Tiny values say nothing of where a function bends, so a step may move them by this much."""


@dataclass(frozen=True)
class _Covered:
    """What one direction showed of the whole gradient, as norms of errors that it leaves open."""

    step: float
    hidden: float
    unweighted: Array
    unseen: float = 0.0

    @property
    def total(self) -> float:
        return self.hidden + self.unseen


class Survey:
    """The evidence at one site. Each method adds to it, and does nothing once there is a fault."""

    def __init__(
        self, site: Site, others: Sequence[int], rng: np.random.Generator, step: float = 0.0
    ) -> None:
        self.site, self.others, self.rng = site, others, rng
        self.fault: Fault | None = non_finite_fault(site)
        self.factor = self.element = self.norm = math.inf
        self.abs_error = self.rel_error = self.doubt = 0.0
        """`doubt` is the largest mismatch that was neither confirmed nor dismissed."""
        self._usable: list[Comparison] = []
        self.is_flat = not site.non_finite.size
        """Gradient and slope were zero in every random direction, to within rounding."""
        self.is_staircase = False
        """The gradient is zero and some outputs jumped. Sums of many jumps look like a slope."""
        self.is_smooth = not site.non_finite.size
        self.is_backward_rough = False
        """A clear mismatch on smooth outputs did not repeat, as rounding in backward would not."""
        self.unweighted = site.xp.zeros(site.point.y.size, bool)
        """The outputs that `norm` does not cover."""
        self._step, self._enough = step or natural_step(site), 0.0

    @property
    def resolution(self) -> Resolution:
        floor = max(SMALLEST_FAULT, self.doubt)
        return Resolution(max(self.factor, floor), max(self.element, floor), max(self.norm, floor))

    @property
    def hidden_rounding(self) -> float:
        """The outputs' roughness, if it is beyond their type's and forced long steps."""
        long = all(found.step > PROGRESS * natural_step(self.site) for found in self._usable)
        noise = min((found.noise for found in self._usable), default=0.0)
        return noise if long and noise > NOT_ROUNDING * self.site.point.precision.eps else 0.0

    def scan(self, draw: Draw) -> tuple[Array, Comparison] | None:
        """Along one random direction of the whole tensor."""
        if self.fault or not count(direction := draw(self.site, self.rng)):
            return None
        longest = LONGEST if draw is directions.relative else self._longest(max(self.site.scales))
        site = replace(self.site, noise=0.0) if self.site.noise else self.site  # it may be a fluke
        found = walk(site, direction, self._step, longest, self._enough)
        if found.relative_tolerance < USABLE and not found.is_constant:
            self._step = min(found.step, LONGEST)
            if not (found.sharp or found.disagrees):  # the next is unlikely to do much better
                self._enough = MARGIN * found.relative_tolerance
        found = self._weigh(site, direction, found)
        self.is_flat &= is_flat(self.site, found)
        self.is_staircase |= found.rough > 0 and not count(site.gradient)
        self.is_smooth &= found.rough < SHARP and found.relative_tolerance <= SHARP
        if found.relative_tolerance < COARSEST:
            self._usable.append(found)
            if self.site.noise != self.hidden_rounding:
                self.site = replace(self.site, noise=self.hidden_rounding)
        return direction, found

    def bound(self) -> None:
        """Find `norm`, from two level directions or, if that is coarse, element by element."""
        site, parts = self.site, list[_Covered]()
        unit = float(directions.reach(site).min()) / CHANCE
        for _ in range(2):
            if part := self._level_part(unit, parts[0] if parts else None):
                parts.append(part)
        if len(parts) < 2:
            return
        self._claim(max(part.hidden for part in parts), parts)
        if site.x.size <= FEW:
            small = abs(site.gradient[site.gradient != 0]) < self._hidden / GROUP_GOAL
            if self.norm > GOAL or count(small):
                self._bound_each()

    def look_for_patterns(self) -> None:
        """Terms that random signs all but cancel, as a normalisation's are."""
        site, dy = self.site, abs(self.site.point.dy)
        self._probe(site, directions.uphill(site, self.rng))
        self._probe(site.weighted(dy), directions.shift(site, self.rng))
        along_y = self._along_y()
        for draw in directions.stretch, directions.uphill:
            self._probe(along_y, draw(along_y, self.rng))

    def look_at_groups(self) -> None:
        site = self.site
        for group in directions.groups(site):
            if not self.fault and self._hidden > GROUP_GOAL * norm(site.gradient[group]):
                self._probe_group(directions.uphill(site, self.rng) * group)

    @property
    def _hidden(self) -> float:
        """The norm of the largest error that may have gone unseen."""
        return self.norm * self.site.gradient_norm if self.site.gradient_norm else math.inf

    def _longest(self, scale: float) -> float:
        return max(LONGEST, FURTHEST / scale)

    def _along_y(self) -> Site:
        point = self.site.point
        return self.site.weighted(self.site.xp.copysign(point.dy, point.y))

    def _probe(self, site: Site, direction: Array) -> Comparison | None:
        if self.fault or not count(direction):
            return None
        longest = self._longest(quantile(direction, 0.5))
        found = walk(site, direction, self._step, longest, max(self._enough, SHARP))
        return self._weigh(site, direction, found)

    def _probe_group(self, direction: Array) -> Comparison | None:
        found = self._probe(self.site, direction)
        if found and found.relative_tolerance > GROUP_GOAL and self.norm > GOAL:
            self._probe(self._along_y(), abs(direction))
        return found

    def _level_part(self, unit: float, first: _Covered | None) -> _Covered | None:
        if not (scanned := self.scan(directions.level)) or self.is_flat:
            return None
        direction, found = scanned
        if first and first.step != found.step:
            return self._covered(direction, unit, first.step)
        return self._best_covered(direction, unit, found, climb=not first)

    def _bound_each(self) -> None:
        site, parts = self.site, []
        sizes = site.xp.where(site.size > 0, site.size, 1)
        sizes[site.frozen] = 0
        for element in range(site.x.size):
            direction = directions.only(sizes, site, element)
            if found := self._probe_group(direction):
                parts.append(self._best_covered(direction, float(sizes[element]) / MARGIN, found))
        if parts:
            self._claim(math.hypot(*(part.hidden for part in parts)), parts)

    def _best_covered(
        self, direction: Array, unit: float, found: Comparison, climb: bool = False
    ) -> _Covered:
        """From the step that suits the whole gradient, which need not suit a typical element."""
        site, step = self.site, found.step or self._step
        if found.dy is site.point.dy and found.sharp:
            best = _Covered(step, found.bound / unit, site.xp.zeros_like(self.unweighted))
        else:
            best = self._covered(direction, unit, step)
        ways = longer(step, self._longest(max(site.scales))), shorter(site, step)
        for steps in ways if climb else ():
            for other in steps:
                if best.total < GOAL * site.gradient_norm:
                    return best
                covered = self._covered(direction, unit, other)
                if not PROGRESS * covered.total < best.total:
                    break
                best = covered
            if best.step != step:
                break
        return best

    def _covered(self, direction: Array, unit: float, step: float) -> _Covered:
        """`unit` is the residual that an error of norm 1 almost surely exceeds."""
        site, bound, unweighted = self.site, 0.0, self.site.point.dy != 0
        for found in () if self.fault else cover(site, direction, step):
            found = self._weigh(self.site, direction, found)
            if found.tolerance < math.inf:
                bound, unweighted = bound + found.bound, unweighted & (found.dy == 0)
        return _Covered(step, bound / unit, unweighted, self._unseen(unweighted))

    def _unseen(self, unweighted: Array) -> float:
        """The norm of what backward gives for these outputs."""
        dy = self.site.point.dy
        if not count(unweighted):
            return 0.0
        return (
            norm(self.site.gradient_for(dy * unweighted)) if count(dy * ~unweighted) else math.inf
        )

    def _claim(self, hidden: float, parts: Sequence[_Covered]) -> None:
        """What backward gives for the outputs and elements that were not seen adds to `norm`."""
        site, unweighted = self.site, functools.reduce(operator.or_, (p.unweighted for p in parts))
        unmoved = site.claimed[site.no_numbers]
        unseen = self._unseen(unweighted) + norm(unmoved[site.xp.isfinite(unmoved)])
        found = (
            ratio(hidden + unseen, site.gradient_norm) if unseen < site.gradient_norm else math.inf
        )
        if found < self.norm or self.norm == math.inf:
            self.norm, self.unweighted = found, unweighted

    def _weigh(self, site: Site, direction: Array, found: Comparison) -> Comparison:
        """Take in a comparison, and get to the bottom of it if it disagrees."""
        while found.disagrees and not (self.fault or is_flat(site, found)):
            outcome = investigate(site, direction, found, self.others, self.rng)
            if isinstance(outcome, Fault):
                self.fault = outcome
            elif isinstance(outcome, Dismissed):
                self.is_smooth = False
                self.is_backward_rough |= found.significance > DECISIVE and not found.rough
                if site.backward_error < outcome.backward_error * HEADROOM < 1:
                    # A fault may still stand out above the rounding.
                    site = replace(site, backward_error=HEADROOM * outcome.backward_error)
                    self.site = replace(self.site, backward_error=site.backward_error)
                    found = compare(
                        site, direction, slopes_along(site, direction, found.step), found.dy
                    )
                    continue
            elif found.significance > 2:
                whole = max(found.size, norm(site.gradient * directions.reach(site)))
                self.doubt = max(self.doubt, ratio(abs(found.residual), whole))
            return found.excused()
        if count(direction) < count(site.gradient) / 2:  # the figures are on the whole gradient
            return found
        if found.analytic:
            self.factor = min(self.factor, ratio(found.bound, abs(found.analytic)))
            self.element = min(self.element, ratio(found.bound, found.typical))
        if found.relative_tolerance < COARSEST:
            self.abs_error = max(self.abs_error, abs(found.residual) / norm(direction))
            self.rel_error = max(self.rel_error, ratio(abs(found.residual), found.size))
        return found
