"""Checking one site: which directions to try, when to stop, and what the evidence adds up to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ....kernels.arrays import Array
from ..reductions import count, norm, ratio
from ..report import Resolution
from . import directions
from .ladder import LONGEST, USABLE, is_flat, natural_step, walk
from .probe import SHARP, Comparison, measure
from .singular import non_finite_fault
from .subject import Site
from .witness import SMALLEST_FAULT, Fault, Rounding, investigate

COARSEST = 0.1
"""A run that could not have seen this error in the whole gradient is inconclusive."""

Draw = Callable[[Site, np.random.Generator], Array]

STANDARD: tuple[Draw, ...] = (directions.relative, directions.broad, directions.tied)
EXTRA: tuple[Draw, ...] = (directions.uphill, directions.relative, directions.uphill)
"""For when the standard directions leave the resolution coarse."""


@dataclass
class Survey:
    """The evidence gathered at one site."""

    site: Site
    fault: Fault | None = None
    factor: float = math.inf
    element: float = math.inf
    abs_error: float = 0.0
    rel_error: float = 0.0
    rough: float = 0.0
    hidden_rounding: float = 0.0
    """The outputs' relative noise, where it is far more than their type explains."""
    coarse: bool = False
    """Some direction had no good step."""
    flat: list[bool] = field(default_factory=list)
    """For each direction, whether gradient and slope were both zero, to within rounding."""
    doubts: list[float] = field(default_factory=list)
    """The relative sizes of the mismatches that could not be confirmed."""

    @property
    def is_flat(self) -> bool:
        return bool(self.flat) and all(self.flat)

    @property
    def resolution(self) -> Resolution:
        floor = max([SMALLEST_FAULT, *self.doubts])
        return Resolution(max(self.factor, floor), max(self.element, floor))

    @property
    def settled(self) -> bool:
        """Nothing here calls for a second look at a generic point."""
        smooth = self.rough < 1e-3 and not self.coarse and not self.site.non_finite.size
        return self.is_flat or (smooth and not self.doubts)

    def weigh(
        self, direction: Array, found: Comparison, rng: np.random.Generator, ties_kept: bool
    ) -> None:
        """Take in one direction's comparison, and get to the bottom of it if it disagrees."""
        site = self.site
        while found.disagrees and not is_flat(site, found):
            outcome = investigate(site, direction, found, rng, ties_kept)
            if isinstance(outcome, Fault):
                self.fault = outcome
                return
            if not isinstance(outcome, Rounding) or site.exactness > 1:
                if found.significance > 2:
                    self.doubts.append(ratio(abs(found.residual), found.size))
                return
            # A fault may still stand out above the rounding.
            site.exactness = 4 * max(outcome.level, site.exactness)
            found = measure(site, direction, found.step)
        self._add(direction, found)

    def _add(self, direction: Array, found: Comparison) -> None:
        self.flat.append(is_flat(self.site, found))
        self.rough = max(self.rough, found.rough)
        self.coarse |= found.blur > SHARP
        longer = found.blur < COARSEST and found.step > 5 * natural_step(self.site)
        if longer and found.noise > 1e3 * self.site.point.precision.eps:
            self.hidden_rounding = min(self.hidden_rounding or 1, found.noise)
        seen = found.tolerance + abs(found.residual)
        if found.analytic:
            self.factor = min(self.factor, ratio(seen, abs(found.analytic)))
            self.element = min(self.element, ratio(seen, found.typical))
        if found.blur < COARSEST:
            self.abs_error = max(self.abs_error, abs(found.residual) / norm(direction))
            self.rel_error = max(self.rel_error, ratio(abs(found.residual), found.size))


def survey(
    site: Site,
    rng: np.random.Generator,
    goal: float,
    draws: Sequence[Draw] = STANDARD,
    step: float | None = None,
) -> Survey:
    """Try `draws`, and then more directions until a factor of `goal` would show."""
    result = Survey(site, non_finite_fault(site))
    first, enough = step or natural_step(site), 0.0
    for number, draw in enumerate((*draws, *EXTRA)):
        done = (
            result.is_flat
            or not count(site.gradient)
            or (result.factor <= goal and not result.doubts)
        )
        if result.fault or (number >= len(draws) and done):
            break
        direction = draw(site, rng)
        if not count(direction):
            continue
        # A tensor of tiny values may need a step far longer than they are.
        longest = (
            LONGEST if draw is directions.relative else LONGEST / min(1, max(site.scales) * 10)
        )
        found = walk(site, direction, first, longest, enough)
        result.weigh(direction, found, rng, ties_kept=draw is directions.tied)
        if found.blur < USABLE and not (found.still or found.sharp or found.disagrees):
            enough = 3 * found.blur  # the next direction is unlikely to do much better
        if found.blur < USABLE and not found.still:
            first = min(found.step, LONGEST)
    return result


def nearby(site: Site, rng: np.random.Generator) -> Site | None:
    """A generic point, far enough away for a step not to reach back to the kinks."""
    distance = min(300 * natural_step(site), 0.25)
    offset = directions.jitter(site, rng)
    if found := site.shifted(offset, distance) or site.shifted(offset, distance / 100):
        return found
    # Values on both edges of a domain stay inside it when they move towards their mean.
    inward = (site.x[site.ordinary].mean() - site.x) * abs(offset / directions.reach(site))
    return site.shifted(site.xp.where(site.ordinary, inward, 0), distance)
