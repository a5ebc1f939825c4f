"""The loop: choose a probe from the evidence so far, measure, and append to the log.

A plan does the choosing. It may read the evidence, and only the loop adds to it. The search ends
with the plan, at the first fault, or when the budget runs out.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ..budget import OutOfBudget
from ..log import Entry, Status
from ..options import Options
from ..precision import DOUBLE
from ..reductions import count, norm
from ..verdict import COARSEST, claiming, summary
from . import directions
from .bounds import GOAL, by_elements, by_level_directions, on_a_part
from .evidence import Evidence, Reading
from .probes import Prober, Readings, reading_of
from .rule import Rule
from .singular import kink_fault, nearby, non_finite_fault
from .steps import LONGEST

Plan = Callable[[Prober], Readings[None]]
NEARBY_POINT = "nearby point"
NEARBY = f"checked at a {NEARBY_POINT}"


def search(plan: Plan, prober: Prober) -> Evidence:
    evidence = prober.evidence
    subject = evidence.f.point.subject
    calls = subject.calls
    try:
        for reading in plan(prober):
            entry = replace(reading.entry, calls=subject.calls - calls)
            evidence.readings.append(replace(reading, entry=entry))
            calls = subject.calls
            if reading.fault:
                break
    except OutOfBudget as why:
        stop = Entry("budget", Status.STOPPED, reason=str(why), calls=subject.calls - calls)
        evidence.readings.append(Reading(stop))
    return evidence


def thorough(prober: Prober) -> Readings[None]:
    """For one input: at the point itself and, if that is rough, at a generic one too."""
    evidence = prober.evidence
    yield from _non_finite(prober)
    yield from prober.scan("relative", directions.relative)
    yield from by_level_directions(prober)
    if has_few_elements(evidence):
        yield from by_elements(prober)
    yield from prober.scan("tied", directions.tied)
    yield from _zero(evidence)
    if is_plainly_flat(evidence):
        return
    if evidence.is_extremum and not evidence.is_flat:
        yield from _nearby(prober)
        return
    if needs_patterns(evidence):
        yield from _patterns(prober)
    for name, group in directions.groups(evidence.f):
        if may_hide_an_error(evidence, norm(evidence.f.gradient[group])):
            yield from on_a_part(prober, name, directions.uphill(evidence.f, prober.rng) * group)
    if is_rough(evidence):
        if fault := kink_fault(evidence.f, prober.rng):
            yield reading_of("kinks", fault)
        yield from _nearby(prober)


def brief(prober: Prober) -> Readings[None]:
    """For an input that has passed in float64, with the same results there."""
    yield from _non_finite(prober)
    yield from prober.scan("relative", directions.relative)
    yield from prober.scan("level", directions.level)
    yield from prober.scan("tied", directions.tied)
    yield from _zero(prober.evidence)


def generic(prober: Prober) -> Readings[None]:
    """At a nearby point, which can tell nothing of `norm` at the given one."""
    yield from brief(prober)
    if needs_patterns_nearby(prober.evidence):
        yield from _patterns(prober)


def brief_joint(prober: Prober) -> Readings[None]:
    yield from _non_finite(prober)
    yield from by_level_directions(prober)
    yield from _zero(prober.evidence)


def joint(prober: Prober) -> Readings[None]:
    """For all the inputs of a net at once."""
    yield from brief_joint(prober)
    if needs_patterns_jointly(prober.evidence):
        yield from _patterns(prober)


def ties(prober: Prober) -> Readings[None]:
    """For ties between inputs, as in maximum(a, b), which no one input shows."""
    yield from prober.scan("tied", directions.tied)


def _non_finite(prober: Prober) -> Readings[None]:
    if fault := non_finite_fault(prober.evidence.f):
        yield reading_of("non-finite", fault)


def _zero(evidence: Evidence) -> Readings[None]:
    """What the random directions add up to, for a gradient that is zero or no number."""
    f = evidence.f
    is_zero, reason = not count(f.gradient), ""
    if f.non_finite.size and f.frozen.size == f.x.size:
        yield Reading(Entry("gradient", Status.UNCLEAR, reason="no element has a finite gradient"))
    elif evidence.is_flat:
        note = "the gradient is zero, and no slope shows in the outputs"
        if not is_zero:
            note = "the gradient and the slope are both as small as the outputs' rounding"
            reason = "" if f.point.precision == DOUBLE else "no relative error could show"
        remark = note if evidence.resolution.factor > COARSEST else ""
        yield Reading(Entry("gradient", Status.ZERO, note, reason), remark=remark)
    elif is_zero:
        reason = "the gradient is zero, but no step showed clearly that the slope is"
        yield Reading(Entry("gradient", Status.UNCLEAR, reason=reason))


def _patterns(prober: Prober) -> Readings[None]:
    """For terms that random signs all but cancel, as a normalisation's are."""
    f, rng = prober.evidence.f, prober.rng
    yield from prober.along("uphill", f, directions.uphill(f, rng))
    yield from prober.along("shift, dy > 0", f.weighted(abs(f.point.dy)), directions.shift(f, rng))
    f = prober.evidence.f.along_outputs()
    yield from prober.along("stretch, dy ~ y", f, directions.stretch(f, rng))
    yield from prober.along("uphill, dy ~ y", f, directions.uphill(f, rng))


def _nearby(prober: Prober) -> Readings[None]:
    """A search of its own, since kinks here may have been taken for rounding."""
    f, rng = prober.evidence.fresh, prober.rng
    if prober.others and any(x.is_rough_in_backward for x in prober.evidence.readings):
        rest = replace(f, positions=prober.others)
        moved = rest.shifted(rest.size * f.xp.asarray(rng.uniform(-1, 1, rest.x.size)), LONGEST)
        f = replace(f, point=moved.point) if moved else f
    if not (there := nearby(f, rng)):
        yield Reading(Entry(NEARBY_POINT, Status.UNCLEAR, "none lies inside the domain"))
        return
    found = search(generic, replace(prober, evidence=Evidence(there), rng=prober.nearby_rng))
    entry = summary(NEARBY_POINT, found.log, Options(accept=f.accept))
    if found.fault:
        reading = reading_of(entry.probe, found.fault)
        entry = replace(reading.entry, details=found.log)
        yield replace(reading, entry=entry, remark=f"found when {NEARBY}")
        return
    if entry.status == Status.AGREES and not found.is_flat:
        entry = claiming(entry, replace(found.resolution, norm=math.inf, formula=math.inf))
    yield Reading(replace(entry, reason=""), remark=f"also {NEARBY}")


FEW, SMALL_ELEMENT = 16, 1e-2


@Rule
def has_few_elements(evidence: Evidence) -> bool:
    """Up to `FEW` elements move one by one, if an error of `SMALL_ELEMENT` in one could hide."""
    f = evidence.f
    if f.x.size > FEW or evidence.unweighted is None:
        return False
    is_small = abs(f.gradient[f.gradient != 0]) < evidence.hidden / SMALL_ELEMENT
    return evidence.resolution.norm > GOAL or bool(count(is_small))


@Rule
def is_plainly_flat(evidence: Evidence) -> bool:
    """Patterns add nothing to a zero in float64, and on stairs they add up jumps to a slope."""
    return evidence.is_flat and (evidence.is_staircase or evidence.f.point.precision == DOUBLE)


@Rule
def needs_patterns(evidence: Evidence) -> bool:
    """A small term that random directions miss adds up along a pattern."""
    return evidence.resolution.norm > GOAL or evidence.doubt > 0


@Rule
def needs_patterns_nearby(evidence: Evidence) -> bool:
    """There is no `norm` at a nearby point, so there `factor` must reach the goal."""
    return evidence.resolution.factor > GOAL or evidence.doubt > 0


JOINT_GOAL = 1e-3


@Rule
def needs_patterns_jointly(evidence: Evidence) -> bool:
    """A net's ops are checked one by one, so for the whole a factor of `JOINT_GOAL` will do."""
    return evidence.resolution.factor > JOINT_GOAL or evidence.doubt > 0


GROUP_GOAL = 1e-2


@Rule
def may_hide_an_error(evidence: Evidence, length: float) -> bool:
    """A group gets a probe of its own if `GROUP_GOAL` of its gradient's length could be hidden."""
    return evidence.hidden > GROUP_GOAL * length


@Rule
def is_rough(evidence: Evidence) -> bool:
    """Kinks hide much at the point itself, so a generic point nearby is checked too."""
    return not evidence.is_flat and (not evidence.is_smooth or evidence.doubt > 0)
