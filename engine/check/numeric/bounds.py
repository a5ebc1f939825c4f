"""The probes that bound an error of any pattern, and so give the resolution in norm."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ....kernels.arrays import Array
from ..log import Entry, Status
from ..reductions import count, norm, ratio
from . import directions
from .confirm import SMALLEST_FAULT
from .coverage import cover
from .evidence import Reading
from .measurement import MARGIN, Measurement
from .probes import Prober, Readings, longest_step
from .restriction import Restriction
from .rule import Rule
from .steps import PROGRESS, longer, shorter

GOAL = 1e-5
"""A norm this fine needs no further probes."""
CHANCE = 10
"""An error this many bounds long hides from one random direction 8% of the time, from two 0.6%."""


@dataclass(frozen=True)
class Bound:
    """What one direction leaves open, as norms of errors in the gradient."""

    step: float
    hidden: float
    unweighted: Array
    """The outputs that had no clear slope."""
    unseen: float = 0.0
    """What backward gives for those."""

    @property
    def total(self) -> float:
        return self.hidden + self.unseen


def by_level_directions(prober: Prober) -> Readings[None]:
    unit, bounds = float(directions.reach(prober.evidence.f).min()) / CHANCE, list[Bound]()
    for _ in range(2):
        if bound := (yield from _level(prober, unit, bounds[0] if bounds else None)):
            bounds.append(bound)
    if len(bounds) == 2:
        hidden = max(bound.hidden for bound in bounds)
        how = f"scale {CHANCE * unit:.1e}"
        yield _norm(prober.evidence.f, hidden, bounds, how)


def by_elements(prober: Prober) -> Readings[None]:
    f, bounds = prober.evidence.f, []
    sizes = f.xp.where(f.size > 0, f.size, 1)
    sizes[f.frozen] = 0
    for k in range(f.x.size):
        name, direction = f"element {k}", directions.only(sizes, f, k)
        if found := (yield from on_a_part(prober, name, direction)):
            unit = float(sizes[k]) / MARGIN
            bounds.append((yield from _bound(prober, name, direction, unit, found)))
    if bounds:
        hidden = math.hypot(*(bound.hidden for bound in bounds))
        yield _norm(f, hidden, bounds, "the elements moved one by one")


def on_a_part(prober: Prober, name: str, direction: Array) -> Readings[Measurement | None]:
    evidence = prober.evidence
    found = yield from prober.along(name, evidence.f, direction)
    if found and is_drowned(found, evidence.resolution.norm):
        yield from prober.along(f"{name}, dy ~ y", evidence.f.along_outputs(), abs(direction))
    return found


def _level(prober: Prober, unit: float, first: Bound | None) -> Readings[Bound | None]:
    scanned = yield from prober.scan("level", directions.level)
    if not scanned or prober.evidence.is_flat or prober.evidence.is_extremum:
        return None
    direction, found = scanned
    if first and first.step != found.step:
        return (yield from _covered(prober, "level", direction, unit, first.step))
    best = yield from _bound(prober, "level", direction, unit, found)
    f, start = prober.evidence.f, best.step
    for steps in longer(start, longest_step(max(f.scales))), shorter(f, start):
        for step in steps:
            if first or not another_step_may_do_better(f, best):
                return best
            other = yield from _covered(prober, "level", direction, unit, step)
            if not PROGRESS * other.total < best.total:
                break
            best = other
        if best.step != start:
            break
    return best


def _bound(
    prober: Prober, name: str, direction: Array, unit: float, found: Measurement
) -> Readings[Bound]:
    f, step = prober.evidence.f, found.step or prober.evidence.step
    if found.dy is f.point.dy and found.sharp:  # it has covered every output already
        return Bound(step, found.bound / unit, f.xp.zeros(f.point.y.size, bool))
    return (yield from _covered(prober, name, direction, unit, step))


def _covered(
    prober: Prober, name: str, direction: Array, unit: float, step: float
) -> Readings[Bound]:
    """`unit` is the residual that an error of norm 1 almost surely exceeds."""
    f = prober.evidence.f
    bound, unweighted = 0.0, f.point.dy != 0
    for found in cover(f, direction, step):
        found = yield from prober.weigh(f"{name}, all outputs", prober.evidence.f, direction, found)
        if found.tolerance < math.inf:
            bound, unweighted = bound + found.bound, unweighted & (found.dy == 0)
    return Bound(step, bound / unit, unweighted, _unseen(f, unweighted))


def _unseen(f: Restriction, unweighted: Array) -> float:
    """The norm of what backward gives for these outputs."""
    dy = f.point.dy
    if not count(unweighted):
        return 0.0
    return norm(f.gradient_for(dy * unweighted)) if count(dy * ~unweighted) else math.inf


def _norm(f: Restriction, hidden: float, bounds: Sequence[Bound], how: str) -> Reading:
    """What backward gives for the outputs and elements that were not seen adds to it."""
    unweighted = functools.reduce(operator.or_, (bound.unweighted for bound in bounds))
    unmoved = f.claimed[f.no_numbers]
    unseen = _unseen(f, unweighted) + norm(unmoved[f.xp.isfinite(unmoved)])
    entry = Entry("bound", Status.UNCLEAR, "no part of the gradient was seen clearly")
    if unseen < f.gradient_norm:
        found = max(ratio(hidden + unseen, f.gradient_norm), SMALLEST_FAULT)
        shares = f"{hidden:.1e} hidden and {unseen:.1e} unseen, of {f.gradient_norm:.1e}"
        entry = Entry("bound", Status.AGREES, f"{shares}; {how}", norm=found)
    return Reading(entry, unweighted=unweighted)


@Rule
def another_step_may_do_better(f: Restriction, bound: Bound) -> bool:
    """The step that suits the whole gradient need not suit a typical element."""
    return not bound.total < GOAL * f.gradient_norm


DROWNED_PART = 1e-2


@Rule
def is_drowned(found: Measurement, resolution: float) -> bool:
    """A part that is not seen to `DROWNED_PART` gets a dy under which its terms add up."""
    return found.relative_tolerance > DROWNED_PART and resolution > GOAL
