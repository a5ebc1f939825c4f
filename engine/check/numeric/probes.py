"""The probes. Each measures something, and yields its readings for the log."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ....kernels.arrays import Array
from ..log import Entry, Status
from ..reductions import count, norm, quantile, ratio
from ..verdict import COARSEST
from . import directions
from .confirm import SMALLEST_FAULT, Decision, Suspect, decide
from .evidence import Evidence, Reading, without_dy
from .fault import Fault
from .measurement import Measurement, measure_with
from .restriction import Restriction
from .rule import Rule
from .steps import LONGEST, is_flat, walk

Result = TypeVar("Result")
Readings = Generator[Reading, None, Result]
Draw = Callable[[Restriction, np.random.Generator], Array]

GOOD_ENOUGH = 1e-3
"""The relative tolerance that ends the walk of a probe with a pattern."""


@dataclass(frozen=True)
class Prober:
    """`others` are the inputs that are checked too, and so may move."""

    evidence: Evidence
    others: Sequence[int]
    rng: np.random.Generator
    nearby_rng: np.random.Generator
    """So that what is drawn at a nearby point does not depend on how much was drawn here."""

    def scan(self, name: str, draw: Draw) -> Readings[tuple[Array, Measurement] | None]:
        """Along one random direction of the whole tensor."""
        evidence = self.evidence
        f = evidence.f.with_rounding(0.0, evidence.f.backward_error)  # noise may be a fluke
        if not count(direction := draw(f, self.rng)):
            return None
        longest = LONGEST if draw is directions.relative else longest_step(max(f.scales))
        found = walk(f, direction, evidence.step, longest, evidence.enough)
        found = yield from self.weigh(name, f, direction, found, is_scan=True)
        return direction, found

    def along(self, name: str, f: Restriction, direction: Array) -> Readings[Measurement | None]:
        """Along a direction with a pattern, or on a part of the tensor."""
        if not count(direction):
            return None
        step, enough = self.evidence.step, max(self.evidence.enough, GOOD_ENOUGH)
        found = walk(f, direction, step, longest_step(quantile(direction, 0.5)), enough)
        return (yield from self.weigh(name, f, direction, found))

    def weigh(
        self, name: str, f: Restriction, direction: Array, found: Measurement, is_scan: bool = False
    ) -> Readings[Measurement]:
        """Log a measurement, and get to the bottom of it if it disagrees."""

        def marked(reading: Reading, found: Measurement) -> Reading:
            scan = without_dy(found) if is_scan else None
            return replace(reading, scan=scan, is_flat=is_scan and is_flat(f, found))

        while found.disagrees and not is_flat(f, found):
            yield Reading(_entry(name, Status.MISMATCH, found))
            decision = decide(Suspect(f, direction, self.others, self.rng), found)
            reading = _decided(f, found, decision)
            if not (error := room_for_rounding(f, decision)):
                yield marked(reading, found.excused())
                return found.excused()
            # A fault may still stand out above the rounding.
            yield replace(reading, backward_error=error)
            f = f.with_rounding(f.noise, error)
            found = measure_with(f, direction, found.step, found.dy)
        yield marked(_agreement(name, f, direction, found), found)
        return found


def longest_step(scale: float) -> float:
    return max(LONGEST, beyond_tiny_values(scale))


def reading_of(probe: str, fault: Fault, note: str = "") -> Reading:
    if fault.is_certain:
        return Reading(Entry(probe, Status.FAULT, note, fault.reason), fault=fault)
    return Reading(Entry(probe, Status.UNDECIDED, note, fault.reason, doubt=math.inf), fault=fault)


def _entry(name: str, status: Status, found: Measurement) -> Entry:
    entry = Entry(name, status, step=found.step, slope=found.analytic)
    return replace(entry, residual=found.residual, tolerance=found.tolerance)


def _agreement(name: str, f: Restriction, direction: Array, found: Measurement) -> Reading:
    if found.tolerance == math.inf:
        return Reading(Entry(name, Status.UNCLEAR, "no step gives a slope"))
    entry = _entry(name, Status.AGREES, found)
    if is_flat(f, found):
        entry = replace(entry, note="both sides are zero, to within rounding")
    elif found.is_extremum:
        entry = replace(entry, note="both sides are nearly zero, as at a minimum")
    elif found.rough:
        entry = replace(entry, note=f"{found.rough:.1%} of the outputs are rough, and left out")
    half = count(f.gradient) / 2
    if count(direction) < half:  # the figures are on the whole gradient
        return Reading(entry)
    if found.analytic:
        sizes = abs(found.analytic), found.typical
        factor, element = (max(ratio(found.bound, size), SMALLEST_FAULT) for size in sizes)
        # A factor shows in any part of the gradient, but one element only in the part that has it.
        entry = replace(entry, factor=factor, element=element if found.tested >= half else math.inf)
    error = abs(found.residual) if found.relative_tolerance < COARSEST else 0.0
    return Reading(entry, abs_error=error / norm(direction), rel_error=ratio(error, found.size))


def _decided(f: Restriction, found: Measurement, decision: Decision) -> Reading:
    if decision.fault:
        return reading_of("confirm", decision.fault, decision.note)
    entry = Entry("confirm", decision.status, decision.note)
    if decision.status == Status.DISMISSED:
        return Reading(entry, is_rough_in_backward=is_rough_in_backward(found))
    whole = max(found.size, norm(f.gradient * directions.reach(f)))
    doubt = ratio(abs(found.residual), whole)
    reason = f"gradient and slope differ by up to {doubt:.1e}, "
    reason += "which could be neither confirmed nor explained"
    return Reading(replace(entry, reason=reason, doubt=doubt))


FURTHEST = 0.5


@Rule
def beyond_tiny_values(scale: float) -> float:
    """Tiny values say nothing of where a function bends, so a step may move them by `FURTHEST`."""
    return FURTHEST / scale


HEADROOM = 4


@Rule
def room_for_rounding(f: Restriction, decision: Decision) -> float:
    """Rounding that backward showed at one element may be `HEADROOM` times larger at another."""
    error = HEADROOM * decision.backward_error
    return error if f.backward_error < error < 1 else 0.0


UNEXPLAINED = 10


@Rule
def is_rough_in_backward(dismissed: Measurement) -> bool:
    """Forgetting a weight near 1 looks like rounding it, until the weight moves away.

    So a dismissed mismatch of `UNEXPLAINED` tolerances moves the other inputs of the nearby point.
    """
    return dismissed.significance > UNEXPLAINED and not dismissed.rough
