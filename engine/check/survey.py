"""Checking one site: which directions to try, when to stop, and what the evidence adds up to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...kernels.arrays import Array
from . import directions
from .ladder import LONGEST, natural_step, walk
from .probe import SHARP, Comparison
from .reductions import count, norm, ratio
from .report import Resolution
from .subject import Site
from .witness import Fault, find_fault, non_finite_fault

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
        doubt = max(self.doubts, default=0.0)
        return Resolution(max(self.factor, doubt), max(self.element, doubt))

    @property
    def settled(self) -> bool:
        """Nothing here calls for a second look at a generic point."""
        smooth = self.rough < 1e-3 and not self.coarse and not self.site.non_finite.size
        return self.is_flat or (smooth and not self.doubts)

    def add(self, direction: Array, found: Comparison) -> None:
        self.flat.append(_is_flat(self.site, found))
        self.rough = max(self.rough, found.rough)
        self.coarse |= found.blur > SHARP
        seen = found.tolerance + abs(found.residual)
        self.factor = min(self.factor, ratio(seen, abs(found.analytic)))
        self.element = min(self.element, ratio(seen, found.typical))
        if found.blur < 0.1:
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
    first = step or natural_step(site)
    for number, draw in enumerate((*draws, *EXTRA)):
        enough = result.is_flat or (result.factor <= goal and not result.doubts)
        if result.fault or (number >= len(draws) and enough):
            break
        direction = draw(site, rng)
        if not count(direction):
            continue
        # A tensor of tiny values may need a step far longer than they are.
        longest = (
            LONGEST if draw is directions.relative else LONGEST / min(1, max(site.scales) * 10)
        )
        found = walk(site, direction, first, longest)
        if found.disagrees and not _is_flat(site, found):
            result.fault = find_fault(site, direction, found, rng, draw is directions.tied)
            if found.significance > 2:
                result.doubts.append(ratio(abs(found.residual), found.size))
        else:
            result.add(direction, found)
        if found.blur < 0.1 and not found.still and found.step < first:
            first = found.step
    return result


def _is_flat(site: Site, found: Comparison) -> bool:
    """Both sides are zero: exactly, or to within the rounding of outputs of ordinary size."""
    if found.tolerance == math.inf:
        return False
    if not found.spread:
        return not found.disagrees
    point = site.point
    eps = max(point.precision.eps, point.subject.precision.eps)
    rounding = min(256 * eps, 0.01) * min(norm(found.dy), norm(found.dy * point.y))
    return found.size < rounding and found.blur > 0.1


def nearby(site: Site, rng: np.random.Generator) -> Site | None:
    """A generic point, far enough away for a step not to reach back to the kinks."""
    distance = min(300 * natural_step(site), 0.25)
    offset = directions.jitter(site, rng)
    return site.shifted(offset, distance) or site.shifted(offset, distance / 100)
