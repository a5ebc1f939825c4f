"""Check a backward against its forward, for any function of arrays, in the given type."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import InputError, UserCodeError
from ..closeness import Difference, Results
from ..options import Options
from ..patching import warnings_ignored
from ..precision import DOUBLE, Precision, is_float, widened
from ..reductions import count, norm
from ..report import InputReport, Report, Resolution, Verdict
from .confirm import Fault
from .judge import Judge, Judgement
from .probe import DECISIVE, SHARP
from .subject import Backward, Forward, Point, Subject, flatten
from .survey import COARSEST

UNREPEATABLE = "forward is random or keeps state: two calls on the same inputs differ"
SAME_OUTPUTS = 8
"""Two runs of one function are this many machine epsilons apart, or else 0.1%, at most."""
SAME_CODE = 100
"""Results this many machine epsilons from those in float64 come from the same formula."""
EMPTY = "it has no elements"
REPEATS = 6
"""Before a failure stands. Two calls of a random forward can agree by luck."""


def check_arrays(
    forward: Forward,
    inputs: Sequence[Array],
    backward: Backward,
    seed: int = 0,
    options: Options | None = None,
    *,
    names: Sequence[str] | None = None,
    wrt: Sequence[int] | None = None,
    precision: Precision | None = None,
    joint: bool = False,
    wide: tuple[Forward, Backward] | None = None,
) -> Report:
    """Check two functions that take arrays and return lists of arrays.

    `backward` gets one dy per output, and zeros for an output that is not floating-point.

    wrt: the positions to check; by default every floating-point input.
    precision: the real type of arrays that only carry it, such as bfloat16 in float32. The two
        functions round what they get.
    joint: move all inputs together, at a slightly jittered point, so that the number of calls
        does not grow with theirs. The report has one entry: all inputs, or the one found wrong.
    wide: the same two functions for float64, if they are not to be handed that themselves.
    """
    names = names or [f"input {position}" for position in range(len(inputs))]
    wrt = [k for k in (range(len(inputs)) if wrt is None else wrt) if is_float(inputs[k])]
    if not wrt:
        return Report.of([])
    subject, options = Subject(forward, backward), options or Options()
    in_float64 = Subject(*wide) if wide else subject if options.widen else None
    # Probes leave domains and overflow by design.
    with np.errstate(all="ignore"), warnings_ignored():
        point = Point.at(subject, inputs, seed, precision)
        reports = _reports(
            Judge(point, names, wrt, seed, options, point.precision), joint, in_float64
        )
    return Report.of(map(options.applied_to, reports), subject.calls)


def _reports(given: Judge, joint: bool, in_float64: Subject | None) -> list[InputReport]:
    point, positions = given.point, given.wrt
    known = {k: report for k in positions if (report := given.malformed(k))}
    if joint and known:
        return list(known.values())
    pending = [k for k in positions if k not in known and point.inputs[k].size]
    if not (obstacle := _obstacle(point, pending)):
        given = replace(given, wrt=pending)
        wide = _widened(given, in_float64) if in_float64 else None
        if joint:
            found = {pending[0]: _in_both_types(given, wide, pending, joint).report}
        else:
            found = _one_by_one(given, wide)
        # State can drift slowly.
        passed = all(report.verdict == Verdict.PASS for report in found.values())
        if all(_repeats_itself(point) for _ in range(1 if passed else REPEATS)):
            if joint:
                return [replace(found[pending[0]], forward_calls=point.subject.calls)]
            empty = {k: replace(given.blank(k, Verdict.PASS), notes=(EMPTY,)) for k in positions}
            return list((empty | found | known).values())
        obstacle = UNREPEATABLE
    return [known.get(k) or given.blank(k, Verdict.INCONCLUSIVE, obstacle) for k in positions]


def _one_by_one(given: Judge, wide: Judge | None) -> dict[int, InputReport]:
    subject, reports, rough = given.point.subject, {}, []
    for position in given.wrt:
        before = subject.calls
        found = _in_both_types(given, wide, [position], joint=False)
        reports[position] = replace(found.report, forward_calls=subject.calls - before)
        rough += [] if found.is_smooth else [position]
    sound = all(report.verdict != Verdict.FAIL for report in reports.values())
    if sound and len(rough) > 1 and (failure := given.across_ties(rough)) and failure.witness:
        blamed = failure.witness.input
        reports[blamed] = replace(failure, forward_calls=reports[blamed].forward_calls)
    return reports


def _obstacle(point: Point, positions: Sequence[int]) -> str:
    """Why finite differences can say nothing here; empty if they can."""
    if not positions:
        return "there are no elements to check"
    if point.y.size and not count(point.dy):
        return "every output is NaN, infinite or a mask"
    return "" if _repeats_itself(point) else UNREPEATABLE


def _repeats_itself(point: Point) -> bool:
    """Sums in varying order may differ by rounding, which the probes measure as noise."""
    return _gives_the_same(point, point.flat(point.subject.forward(point.inputs)))


def _gives_the_same(point: Point, y: Array | None) -> bool:
    limit = max(SHARP, SAME_OUTPUTS * point.precision.eps)
    return y is not None and Difference(y, point.y).relative <= limit


def _widened(given: Judge, subject: Subject) -> Judge | None:
    """The same function in float64, if it is narrower, runs there, and is the same there."""
    point = given.point
    is_narrow = Precision.coarsest(point.inputs).eps > DOUBLE.eps
    if is_narrow and not point.carried:
        with suppress(UserCodeError, InputError, MemoryError):
            there = Point.at(subject, widened(point.inputs), point.dy, None)
            y = point.flat(there.outputs)
            if there.precision == DOUBLE and _gives_the_same(point, y):
                wide = replace(given, point=replace(there, y=y, left_out=point.left_out))
                return None if any(map(wide.malformed, given.wrt)) else wide
    return None


def _in_both_types(
    given: Judge, wide: Judge | None, positions: Sequence[int], joint: bool
) -> Judgement:
    """The verdict in the given type, which float64 may sharpen but never overrule."""

    def judged(judge: Judge, brief: bool = False) -> Judgement:
        return judge.together(positions, brief) if joint else judge.alone(positions[0], brief)

    if wide is None:
        return judged(given)

    def between(*results: Results) -> Difference:
        return Difference(*(flatten([each[k] for k in positions]) for each in results))

    gradients = between(given.point.gradients, wide.point.gradients)
    outputs = Difference(given.point.y, wide.point.y)
    gap = max(gradients.relative, outputs.relative)
    in_float64 = judged(wide)
    evidence = in_float64.report
    if in_float64.fault and _is_shared(in_float64.fault, gradients, outputs):
        note = f"found in float64; backward gives the same there as in {given.shipped.name}"
        return replace(in_float64, report=replace(evidence, notes=(*evidence.notes, note)))
    vouches = evidence.verdict == Verdict.PASS
    summed = between(given.point.summed_gradients, wide.point.summed_gradients)
    is_same_code = max(gap, summed.relative) < SAME_CODE * given.shipped.eps
    as_given = judged(given, brief=vouches and is_same_code)
    report = as_given.report
    if not vouches or report.verdict == Verdict.FAIL:
        return as_given
    if seen := evidence.resolution:
        sharper = Resolution(seen.factor + gap, seen.element + gap, seen.norm + gap)
        own = report.resolution
        if sharper.factor < COARSEST and (own is None or sharper.norm <= own.norm):
            report = replace(evidence, resolution=sharper)
    elif (as_given.is_flat or not count(gradients.given)) and not report.resolution:  # flat in both
        report = evidence
    note = f"in float64: pass, with results {gap:.1e} from those in {given.shipped.name}"
    report = replace(report, notes=(*report.notes, note))
    return Judgement(report, is_smooth=as_given.is_smooth and in_float64.is_smooth)


def _is_shared(fault: Fault, gradients: Difference, outputs: Difference) -> bool:
    """Whether a fault in float64 is far larger than all that sets the two types apart."""
    error, gap = abs(fault.analytic - fault.numeric), norm(gradients.gaps[fault.elements])
    size = max(abs(fault.analytic), abs(fault.numeric))
    # The gap is from the given point. At a nearby one, the gradient may be on a far smaller scale.
    there, here = (norm(g[fault.elements]) for g in (fault.site.gradient, gradients.given))
    gap *= there / here if DECISIVE * there < here < math.inf else 1
    return (not gap and math.isnan(error)) or error > max(
        2 * gap, DECISIVE * outputs.relative * size
    )
