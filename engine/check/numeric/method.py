"""Check a backward against its forward, for any function of arrays."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ....kernels import errors
from ....kernels.arrays import Array, module_of
from ....kernels.errors import InputError, UserCodeError
from ..closeness import Difference
from ..precision import Precision, is_float
from ..reductions import count, norm, ratio
from ..report import InputReport, Report, Verdict
from .judge import Judge
from .subject import Backward, Forward, Point, Subject, flatten

UNREPEATABLE = "forward is random or keeps state: two calls on the same inputs differ"


def check_arrays(
    forward: Forward,
    inputs: Sequence[Array],
    backward: Backward,
    seed: int = 0,
    *,
    names: Sequence[str] | None = None,
    wrt: Sequence[int] | None = None,
    widen: bool = True,
    precision: Precision | None = None,
    joint: bool = False,
    require: float | None = None,
) -> Report:
    """Check two functions that take arrays and return lists of arrays.

    `backward` gets one dy per output, and zeros for an output that is not floating-point.

    wrt: the positions to check; by default every floating-point input.
    widen: whether narrower inputs may be run in float64, which judges the formula more sharply.
    precision: the real type of arrays that only carry it, such as bfloat16 in float32. The two
        functions round what they get. It rules out `widen`.
    joint: move all inputs together, at a slightly jittered point, so that the number of calls
        does not grow with theirs. The report has one entry: all inputs, or the one found wrong.
    """
    names = names or [f"input {position}" for position in range(len(inputs))]
    for name, array in zip(names, inputs):
        errors.require(array.dtype.kind != "c", f"{name} is complex; only real inputs work")
    errors.require(seed >= 0, f"the seed must not be negative, but is {seed}")
    errors.require(require is None or require > 0, f"require must be above 0, but is {require}")
    positions = [k for k in (range(len(inputs)) if wrt is None else wrt) if is_float(inputs[k])]
    if not positions:
        return Report.of([])

    declared = precision or Precision.coarsest(inputs)
    subject = Subject(forward, backward, seed, declared)
    # Probes leave domains and overflow by design.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        given = Judge(Point(subject, inputs, declared), names, require)
        reports = _reports(given, positions, widen and precision is None, joint)
    return Report.of(reports, subject.calls)


def _reports(given: Judge, positions: Sequence[int], widen: bool, joint: bool) -> list[InputReport]:
    point = given.point
    point.subject.precision = point.precision
    malformed = {k: report for k in positions if (report := given.malformed(k))}
    if joint and malformed:
        return list(malformed.values())
    pending = [k for k in positions if k not in malformed]
    if not (obstacle := _obstacle(point, pending)):
        wide = _widened(given, pending) if widen else None
        if joint:
            report = (wide or given).together(pending)
            found = {pending[0]: replace(report, forward_calls=point.subject.calls)}
        else:
            found = _one_by_one(given, wide, pending)
        # State can drift slowly, and two random calls can agree by luck.
        passed = all(report.verdict == Verdict.PASS for report in found.values())
        if all(_repeats_itself(point) for _ in range(1 if passed else 6)):
            reports = found | malformed
            return [reports[k] for k in positions if k in reports]
        obstacle = UNREPEATABLE
    return [malformed.get(k) or given.blank(k, Verdict.INCONCLUSIVE, obstacle) for k in positions]


def _one_by_one(
    given: Judge, wide: Judge | None, positions: Sequence[int]
) -> dict[int, InputReport]:
    subject, reports = given.point.subject, {}
    for position in positions:
        before = subject.calls
        report = _in_both_types(given, wide, position) if wide else given.alone(position)
        reports[position] = replace(report, forward_calls=subject.calls - before)
    sound = all(report.verdict != Verdict.FAIL for report in reports.values())
    if sound and (failure := (wide or given).across_ties()) and failure.witness:
        blamed = failure.witness.input
        reports[blamed] = replace(failure, forward_calls=reports[blamed].forward_calls)
    return reports


def _obstacle(point: Point, positions: Sequence[int]) -> str:
    """Why finite differences can say nothing here; empty if they can."""
    if not any(point.inputs[position].size for position in positions):
        return "there are no elements to check"
    if point.y.size and not count(point.dy):
        return "no output is finite"
    return "" if _repeats_itself(point) else UNREPEATABLE


def _repeats_itself(point: Point) -> bool:
    """Sums in varying order may differ by rounding, which the probes measure as noise."""
    again = point.flat(point.subject.forward(point.copies()))
    point.subject.last_point = point
    limit = max(1e-3, 8 * point.precision.eps)
    return again is not None and Difference(again, point.y).relative <= limit


def _widened(given: Judge, positions: Sequence[int]) -> Judge | None:
    """The same function in float64, if it is narrower and really runs in float64."""
    point = given.point
    if not any(is_float(x) and x.dtype.itemsize < 8 for x in point.inputs):
        return None
    inputs = [x.astype(np.float64) if is_float(x) else x for x in point.inputs]
    with suppress(UserCodeError, InputError):
        double = Precision.coarsest(inputs)
        wide = replace(given, point=Point(point.subject, inputs, double))
        same = wide.point.precision == double and wide.point.y.size == point.y.size
        if same and not any(map(wide.malformed, positions)):
            return wide
    return None


def _in_both_types(given: Judge, wide: Judge, position: int) -> InputReport:
    """Judge the formula in float64, and the accuracy of the given type apart."""
    report = wide.alone(position)
    if report.verdict == Verdict.FAIL:
        return report
    narrow, exact = (flatten([judge.point.gradients[position]]) for judge in (given, wide))
    known = module_of(exact).isfinite(exact)
    error = ratio(norm((narrow - exact)[known]), norm(exact[known]))
    precision = given.point.precision
    if error > min(100 * precision.eps, 0.01) or report.verdict != Verdict.PASS:
        # The narrow type may run other code, or overflow.
        as_given = given.alone(position)
        if as_given.verdict == Verdict.FAIL or (as_given.verdict == Verdict.PASS != report.verdict):
            return as_given
    note = f"the {precision.name} gradient is within {error:.1e} of the float64 one"
    return replace(report, notes=(*report.notes, note))
