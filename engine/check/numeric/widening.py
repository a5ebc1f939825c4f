"""A second search in float64, which may sharpen the verdict on a narrower type."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ....kernels.arrays import Array
from ....kernels.errors import InputError, UserCodeError
from ..closeness import Difference, Results
from ..log import Status
from ..precision import DOUBLE, Precision, widened
from ..reductions import count, norm
from ..report import Resolution, Verdict
from ..verdict import COARSEST, claiming, judged, stop_in, summary
from . import search
from .fault import Fault
from .rows import Searched, Targets, malformed
from .rule import Rule
from .subject import Point, Subject, flatten

SAME_OUTPUTS, SAME_EPSILONS = 1e-3, 8
"""Two runs of one function are this far apart at most, or this many machine epsilons."""


def gives_the_same(point: Point, y: Array | None) -> bool:
    limit = max(SAME_OUTPUTS, SAME_EPSILONS * point.precision.eps)
    return y is not None and Difference(y, point.y).relative <= limit


def in_float64(given: Targets, subject: Subject) -> Targets | None:
    """The same function in float64, if it is narrower, runs there, and is the same there."""
    point = given.point
    if Precision.coarsest(point.inputs).eps > DOUBLE.eps and not point.emulated:
        with suppress(UserCodeError, InputError, MemoryError):
            there = Point.at(subject, widened(point.inputs), point.dy, None)
            y = point.flat(there.outputs)
            if there.precision == DOUBLE and gives_the_same(point, y):
                there = replace(there, y=y, left_out=point.left_out)
                if not any(malformed(there.gradients[k], point.inputs[k]) for k in given.wrt):
                    return replace(given, point=there)
    return None


def in_both_types(
    given: Targets, wide: Targets | None, positions: Sequence[int], is_joint: bool
) -> Searched:
    """The verdict in the given type, which float64 may sharpen but never overrule."""

    def searched(inputs: Targets, is_brief: bool = False) -> Searched:
        if is_joint:
            return inputs.search_jointly(
                search.brief_joint if is_brief else search.joint, positions
            )
        return inputs.search(search.brief if is_brief else search.thorough, positions)

    if wide is None:
        return searched(given)

    def between(*results: Results) -> Difference:
        return Difference(*(flatten([each[k] for k in positions]) for each in results))

    options, dtype = given.options, given.shipped.name
    gradients = between(given.point.gradients, wide.point.gradients)
    outputs = Difference(given.point.y, wide.point.y)
    gap, there = max(gradients.relative, outputs.relative), searched(wide)
    entry = summary("float64", there.row.log, options)
    if there.fault and is_shared(there.fault, gradients, outputs):
        note = f"found in float64; backward gives the same there as in {dtype}"
        row = replace(there.row, notes=(*there.row.notes, note))
        return replace(there, row=judged(row, [entry], options))
    vouches = entry.status == Status.AGREES
    summed = between(given.point.summed_gradients, wide.point.summed_gradients)
    here = searched(given, vouches and is_same_code(given, max(gap, summed.relative)))
    row, own, seen = here.row, here.row.resolution, there.row.resolution
    entry = replace(entry, reason="", note=f"its gap to {dtype} is {gap:.1e}")
    if entry.status == Status.FAULT:
        entry = replace(entry, status=Status.DISMISSED)
    elif row.verdict != Verdict.FAIL and (vouches or stop_in(entry.details)):
        sharper = seen and Resolution(seen.factor + gap, seen.element + gap, seen.norm + gap)
        if sharper and sharper.factor < COARSEST and (own is None or sharper.norm <= own.norm):
            row, entry = there.row, claiming(entry, sharper)
        elif vouches and not (seen or own) and (here.is_flat or not count(gradients.given)):
            row, entry = there.row, replace(entry, status=Status.ZERO)
        note = f"in float64: pass, with results {gap:.1e} from those in {dtype}"
        row = replace(row, notes=(*row.notes, *[note] * vouches))
    row = judged(row, [entry, *here.row.log], options)
    return replace(here, row=row, is_smooth=here.is_smooth and (there.is_smooth or not vouches))


SAME_CODE = 100


@Rule
def is_same_code(given: Targets, gap: float) -> bool:
    """Results within `SAME_CODE` epsilons of float64's come from a formula that has passed."""
    return gap < SAME_CODE * given.shipped.eps


BEYOND_OUTPUTS = 10


@Rule
def is_shared(fault: Fault, gradients: Difference, outputs: Difference) -> bool:
    """A fault in float64 counts if it is far larger than all that sets the two types apart."""
    error, gap = abs(fault.analytic - fault.numeric), norm(gradients.gaps[fault.elements])
    gap *= smaller_nearby(fault, gradients) or 1
    size = max(abs(fault.analytic), abs(fault.numeric))
    is_nan_in_both = not gap and math.isnan(error)
    return is_nan_in_both or error > max(2 * gap, BEYOND_OUTPUTS * outputs.relative * size)


SHRUNK = 10


@Rule
def smaller_nearby(fault: Fault, gradients: Difference) -> float:
    """The gap is from the given point. Where a gradient is `SHRUNK` times smaller, so is that."""
    there, here = (norm(g[fault.elements]) for g in (fault.f.gradient, gradients.given))
    return max(there / here, 1e-300) if SHRUNK * there < here < math.inf else 0.0
