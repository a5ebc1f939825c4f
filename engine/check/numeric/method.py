"""Check a backward against its forward, for any function of arrays, in the given type."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array
from ..budget import Budget
from ..log import Entry, Status
from ..options import Options
from ..patching import warnings_ignored
from ..precision import Precision, is_float
from ..reductions import count
from ..report import InputReport, Report, Verdict
from ..verdict import judged, stop_in, summary
from . import search
from .rows import Targets, malformed
from .subject import Backward, Forward, Point, Subject
from .widening import gives_the_same, in_both_types, in_float64

UNREPEATABLE = "forward is random or keeps state: two calls on the same inputs differ"
EMPTY = Entry("gradient", Status.ZERO, "it has no elements")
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
    budget: Budget | None = None,
) -> Report:
    """Check two functions that take arrays and return lists of arrays.

    `backward` gets one dy per output, and zeros for an output that is not floating-point.

    wrt: the positions to check; by default every floating-point input.
    precision: the type that runs, if the arrays only hold its values, as float32 does bfloat16's.
        The two functions round what they get.
    joint: move all inputs together, at a slightly jittered point, so that the number of calls
        does not grow with theirs. The report has one entry: all inputs, or the one found wrong.
    wide: the same two functions for float64, if they are not to be handed that themselves.
    budget: one that is shared with other checks.
    """
    names = names or [f"input {position}" for position in range(len(inputs))]
    wrt = [k for k in (range(len(inputs)) if wrt is None else wrt) if is_float(inputs[k])]
    if not wrt:
        return Report.of([])
    options = options or Options()
    subject = Subject(forward, backward, budget or Budget(options, len(wrt)))
    widened = Subject(*wide, subject.budget) if wide else subject if options.widen else None
    # Probes leave domains and overflow by design.
    with np.errstate(all="ignore"), warnings_ignored():
        point = Point.at(subject, inputs, seed, precision)
        rows = _rows(Targets(point, names, wrt, seed, options, point.precision), joint, widened)
    return Report.of(rows, subject.calls)


def _rows(given: Targets, joint: bool, widened: Subject | None) -> list[InputReport]:
    point, positions = given.point, given.wrt
    faults = ((k, malformed(point.gradients[k], point.inputs[k])) for k in positions)
    known = {k: given.row(k, fault) for k, fault in faults if fault}
    if joint and known:
        return list(known.values())
    pending = [k for k in positions if k not in known and point.inputs[k].size]
    if not (obstacle := _obstacle(point, pending)):
        given = replace(given, wrt=pending)
        wide = in_float64(given, widened) if widened else None
        if joint:
            found = {pending[0]: in_both_types(given, wide, pending, is_joint=True).row}
        else:
            found = _one_by_one(given, wide)
        # State can drift slowly.
        passed = all(row.verdict == Verdict.PASS for row in found.values())
        if all(_repeats_itself(point) for _ in range(1 if passed else REPEATS)):
            if joint:
                return [replace(found[pending[0]], forward_calls=point.subject.calls)]
            empty = {k: replace(given.row(k, EMPTY), notes=(EMPTY.note,)) for k in positions}
            return list((empty | found | known).values())
        obstacle = UNREPEATABLE
    entry = Entry("forward", Status.OBSTACLE, reason=obstacle)
    return [known.get(k) or given.row(k, entry) for k in positions]


def _one_by_one(given: Targets, wide: Targets | None) -> dict[int, InputReport]:
    subject, rows, rough = given.point.subject, {}, []
    for position in given.wrt:
        before = subject.calls
        found = in_both_types(given, wide, [position], is_joint=False)
        rows[position] = replace(found.row, forward_calls=subject.calls - before)
        rough += [] if found.is_smooth else [position]
    if len(rough) < 2 or any(row.verdict == Verdict.FAIL for row in rows.values()):
        return rows
    tied = given.search(search.ties, rough).row
    entry = summary("ties across inputs", tied.log, given.options)
    if tied.witness:
        own = rows[tied.witness.input]
        row = replace(tied, forward_calls=own.forward_calls)
        return rows | {tied.witness.input: judged(row, [*own.log, entry], given.options)}
    if stop_in(tied.log):
        return rows | {k: judged(rows[k], [*rows[k].log, entry], given.options) for k in rough}
    return rows


def _obstacle(point: Point, positions: Sequence[int]) -> str:
    """Why finite differences can say nothing here; empty if they can."""
    if not positions:
        return "there are no elements to check"
    if point.y.size and not count(point.dy):
        return "every output is NaN, infinite or a mask"
    return "" if _repeats_itself(point) else UNREPEATABLE


def _repeats_itself(point: Point) -> bool:
    """Sums in varying order may differ by rounding, which the probes measure as noise."""
    return gives_the_same(point, point.flat(point.subject.forward(point.inputs)))
