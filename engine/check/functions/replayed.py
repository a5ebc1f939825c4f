"""Verdicts from a replay: a row for each input, and the contracts that only a replay can try."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from ....kernels.arrays import Array, module_of, to_host
from ....kernels.errors import UserCodeError
from ..budget import Budget
from ..closeness import Difference, index_of_largest
from ..log import Entry, Log, Status
from ..numeric.method import UNREPEATABLE, check_arrays
from ..numeric.rows import FINEST
from ..numeric.widening import SAME_EPSILONS
from ..options import KERNEL_CONTRACTS, ROUNDING, WRITTEN_FIRST, Options
from ..pair import results_of
from ..precision import SINGLE, widened
from ..reductions import quantile, ratio
from ..replay.base import Unreplayable, Widened
from ..report import Contract, InputReport, Resolution, Verdict, Witness
from ..verdict import claiming, judged, obstructed, stop_in, summary
from . import rounding
from .formula import FLOOR, MOST_ROUNDING, Gaps, ReplayedFormula, beyond_floor
from .function import FunctionPair
from .recording import record
from .reference import ReferenceWitness

FORMULA_AT_FAULT = "the formula is at fault, not rounding: in float64"
ZERO_WOULD_PASS = "a gradient of zero would have passed too"
IS_ZERO = "the gradient is zero, and so is the true one"
UNCONFIRMED = "finite differences do not side with the true gradient"
Differences = Callable[[Sequence[int]], list[InputReport]]
"""Finite differences in the function's own types, for some inputs."""


class Replayed:
    """Making one raises `Unreplayable`, unless the replay is the function that ran."""

    def __init__(self, function: FunctionPair, seed: int, options: Options, budget: Budget) -> None:
        self.function, self.seed, self.options, self.budget = function, seed, options, budget
        self.formula = ReplayedFormula(record(function, seed))
        self.replay = self.formula.replay
        self.breaches = dict(self.replay.breaches)
        self.wide = Widened(self.replay, function.wrt, len(function.inputs))
        if not (self.breaches or self.formula.output_rounding <= MOST_ROUNDING):
            raise Unreplayable("its outputs in float64 are far from those in its own types")
        self.has_tf32 = rounding.has_tf32(function, self.formula)

    @cached_property
    def gaps(self) -> dict[int, Gaps | None]:
        return {k: self.formula.gaps(j) for j, k in enumerate(self.function.wrt)}

    @property
    def zeros(self) -> list[int]:
        return [k for k, gaps in self.gaps.items() if gaps and gaps.is_zero and gaps.shipped.any()]

    @cached_property
    def probed(self) -> FunctionPair:
        """What finite differences call: a compiled twin, if that gives the results that ran."""
        function, shipped = self.function, self.formula.shipped
        with suppress(UserCodeError):
            if twin := function.compiled():
                outputs: Sequence[Array] = results_of(twin.forward, function.inputs, "forward")
                dys = (
                    module_of(y).asarray(dy, y.dtype) for dy, y in zip(self.formula.dys, outputs)
                )
                gradients = results_of(twin.backward, [*function.inputs, *dys], "backward")
                given = map(to_host, [*outputs, *(gradients[k] for k in function.wrt)])
                gaps = map(Difference, given, [*shipped.outputs, *shipped.gradients])
                if all(gap.relative <= SAME_EPSILONS * function.precision.eps for gap in gaps):
                    return twin
        return function

    def rows(self, by_differences: Differences) -> list[InputReport]:
        wrt = self.function.wrt
        rows = {k: row for k in wrt if (row := self._alone(k))}
        pending = [k for k in wrt if k not in rows]
        for k, row in zip(pending, by_differences(pending) if pending else ()):
            rows[k] = self._beside(k, row)
        return [rows[k] for k in wrt]

    def first_mistake(self) -> InputReport | None:
        each = (self._mistake(k, self.formula.gaps(j)) for j, k in enumerate(self.function.wrt))
        return next(filter(None, each), None)

    def contracts(self) -> Iterator[Contract]:
        strict, waived = self.options.strict, self.options.waived
        for name in KERNEL_CONTRACTS if self.replay.has_kernels else ():
            problem = self.breaches.get(name, "")
            # Kernels often load a whole block, and then drop the part that was never written.
            is_harmless = name == WRITTEN_FIRST and not self._has_unwritten_results
            if name not in waived:
                yield Contract(name, problem, bool(problem) and is_harmless and not strict)
        if ROUNDING not in waived and not any(gaps and gaps.mistake for gaps in self.gaps.values()):
            problem = rounding.excess(self.function, self.formula, self.gaps)
            yield Contract(ROUNDING, problem, bool(problem) and not strict)

    def against(
        self, reference: FunctionPair, rows: Sequence[InputReport]
    ) -> list[InputReport] | None:
        """A comparison's rows, sharpened. None unless the forwards are the same in float64."""
        inputs, what = widened(self.function.inputs), "the reference in float64"
        outputs = map(to_host, results_of(reference.forward, inputs, what))
        pairs = zip(self.formula.run.outputs, outputs)
        if any(a.shape != b.shape or beyond_floor(a, b).any() for a, b in pairs):
            return None
        dys = map(module_of(inputs[self.function.wrt[0]]).asarray, self.formula.dys)
        true = results_of(reference.backward, [*inputs, *dys], what)
        return [self._against(k, row, to_host(true[k])) for k, row in zip(self.function.wrt, rows)]

    # Each way to a row

    def _alone(self, k: int) -> InputReport | None:
        """None where finite differences in its own types have a say."""
        gaps, has_kernels = self.gaps[k], self.replay.has_kernels
        if failure := self._mistake(k, gaps):
            return failure
        if has_kernels:  # whose interpreter is slow, so the method is spared where it can be
            j = self.function.wrt.index(k)
            if gaps and gaps.agrees and (gaps.is_zero or self.formula.is_borne_out(j)):
                return self._passed(k, gaps)
            if not gaps and self._has_unwritten_results:
                reason = "it depends on memory that nothing has written"
                return obstructed(self.function.row(k), "formula", reason, self.options)
        elif not (self._is_coarse and gaps) or gaps.is_staircase:
            return None
        row = self._in_float64(k)
        is_final = row.verdict != Verdict.INCONCLUSIVE or has_kernels or stop_in(row.log)
        return row if is_final else None

    def _in_float64(self, k: int) -> InputReport:
        """The whole method, which knows what to make of kinks and ties, on the replay."""
        function, gaps = self.function, self.gaps[k]
        constants = self.replay.precision.eps * bool(self.replay.narrow_constants)
        if gaps and gaps.agrees and not gaps.is_zero:
            constants = min(gaps.resolution, 2 * gaps.disagreement)
        accept = max(self.options.accept or 0.0, constants * (constants > FINEST))
        options = Options(accept=min(accept, 0.5))
        given = self.wide.forward, widened(function.inputs), self.wide.backward, self.seed, options
        (row,) = check_arrays(*given, names=function.names, wrt=[k], budget=self.budget).inputs
        entry = summary("float64 replay", row.log, options)
        if entry.status == Status.FAULT:
            entry = replace(entry, reason=f"{FORMULA_AT_FAULT} {entry.reason}")
        notes = tuple(note for note in row.notes if note != options.acceptance)
        row = replace(row, dtype=function.precision.name, notes=notes)
        if gaps and (row.verdict == Verdict.PASS or stop_in(row.log)):
            return self._passed(k, gaps, replace(row, log=(entry,)))
        if row.verdict == Verdict.PASS:
            seen = row.resolution
            entry = claiming(entry, seen) if seen else replace(entry, status=Status.ZERO)
        return judged(row, [entry], self.options)

    def _beside(self, k: int, row: InputReport) -> InputReport:
        """A row from finite differences in its own types, with what the replay adds to it."""
        gaps = self.gaps[k]
        if not gaps or gaps.is_staircase or gaps.is_zero or row.reason == UNREPEATABLE:
            return row
        row, entry = replace(row, rounding=gaps.rounding), _formula_entry(gaps)
        if row.verdict == Verdict.FAIL:
            is_rounding = gaps.agrees and gaps.rounding > gaps.resolution
            return self._blaming_rounding(row, gaps) if is_rounding else row
        if row.verdict == Verdict.PASS and not row.resolution:
            blind = Entry("formula", Status.OBSTACLE, reason=ZERO_WOULD_PASS)
            entry = claiming(entry, _resolution(gaps)) if gaps.agrees else blind
        return judged(row, [*row.log, entry, *_too_much_rounding(gaps)], self.options)

    def _against(self, k: int, row: InputReport, true: Array) -> InputReport:
        if not (gaps := self.gaps[k]) or gaps.is_zero or self.replay.narrow_constants:
            return row
        row, wrong = replace(row, rounding=gaps.rounding), beyond_floor(gaps.formula, true)
        if not wrong.any():
            if row.verdict == Verdict.FAIL and not self.has_tf32:
                return self._blaming_rounding(row, gaps)
            entry = Entry("formula", Status.AGREES)
            row = replace(row, log=(summary("as shipped", row.log, self.options),))
            return self._passed(k, replace(gaps, resolution=2 * FLOOR, entry=entry), row)
        if self.options.accept:
            return row
        index = index_of_largest(np.where(wrong, abs(gaps.formula - true), 0))
        witness = ReferenceWitness(
            k, index, float(gaps.formula[index]), float(true[index]), (index,)
        )
        diagnosis = self.formula.diagnosis(self.function.wrt.index(k), true, wrong)
        failure = replace(self._failed(k, witness, "the reference"), diagnosis=diagnosis)
        return replace(failure, rounding=gaps.rounding)

    def _mistake(self, k: int, gaps: Gaps | None) -> InputReport | None:
        if not (gaps and gaps.mistake and gaps.disagreement > (self.options.accept or 0.0)):
            return None
        index, slope, diagnosis = gaps.mistake
        witness = Witness(k, index, float(gaps.formula[index]), slope, (index,))
        failure = self._failed(k, witness, "finite differences", gaps.entry)
        return replace(
            failure, diagnosis=diagnosis, rounding=None if gaps.is_zero else gaps.rounding
        )

    def _passed(self, k: int, gaps: Gaps, evidence: InputReport | None = None) -> InputReport:
        """The formula has, by agreeing or by `evidence`. What is left to judge is its rounding."""
        row = replace(evidence or self.function.row(k), witness=None, diagnosis=None)
        log = [
            replace(x, status=Status.DISMISSED) if x.status == Status.FAULT else x for x in row.log
        ]
        log.append(_formula_entry(gaps))
        if gaps.is_zero:
            row = replace(row, notes=row.notes or (IS_ZERO,))
            return judged(row, [*log, Entry("gradient", Status.ZERO, IS_ZERO)], self.options)
        error, note = float(abs(gaps.shipped - gaps.formula).max()), f"it is {gaps.rounding:.1e}"
        entry = Entry("rounding", Status.AGREES, f"{note} of the gradient", ZERO_WOULD_PASS)
        log += claiming(entry, _resolution(gaps, row.resolution)), *_too_much_rounding(gaps)
        row = replace(
            row,
            max_abs_error=error,
            max_rel_error=ratio(error, float(abs(gaps.formula).max())),
            rounding=gaps.rounding,
            notes=(*row.notes, *["it multiplies in TF32, which is no fault"] * self.has_tf32),
        )
        return judged(row, log, self.options)

    def _failed(self, k: int, witness: Witness, other: str, *log: Entry) -> InputReport:
        error = abs(witness.analytic - witness.numeric)
        row = replace(
            self.function.row(k),
            max_abs_error=error,
            max_rel_error=ratio(error, max(abs(witness.analytic), abs(witness.numeric))),
            witness=witness,
        )
        reason = f"{FORMULA_AT_FAULT} the gradient disagrees with {other}"
        fault = Entry("confirm", Status.FAULT, reason=reason, residual=error)
        return judged(row, [*log, fault], self.options)

    def _blaming_rounding(self, row: InputReport, gaps: Gaps) -> InputReport:
        reason = f"{rounding.at_fault(gaps)}, so that {row.reason}"
        return judged(row, [*row.log, Entry("rounding", Status.FAULT, "", reason)], self.options)

    @property
    def _is_coarse(self) -> bool:
        """Whether finite differences in its own types would only measure its rounding."""
        is_narrow = self.replay.precision.eps > SINGLE.eps or self.has_tf32
        return is_narrow and self.formula.is_as_shipped

    @cached_property
    def _has_unwritten_results(self) -> bool:
        run, dys = self.formula.run, self.formula.dys
        results = *(y[dy != 0] for y, dy in zip(run.outputs, dys)), *run.gradients
        return WRITTEN_FIRST in self.breaches and any(np.isnan(x).any() for x in results)


def _resolution(gaps: Gaps, measured: Resolution | None = None) -> Resolution:
    """That of the shipped gradient: the formula's, and then its rounding."""
    if gaps.agrees or not measured:
        measured = Resolution(gaps.resolution, gaps.resolution, gaps.resolution)
    flat, errors = gaps.formula.reshape(-1), (gaps.shipped - gaps.formula).reshape(-1)
    bias = min(gaps.rounding, ratio(abs(float(errors @ flat)), float(flat @ flat)))
    typical = ratio(quantile(errors, 0.9), quantile(flat, 0.5))
    factor, element = measured.factor + bias, measured.element + typical
    return Resolution(factor, element, measured.norm + gaps.rounding, measured.norm)


def _formula_entry(gaps: Gaps) -> Entry:
    """Where no mistake in it was confirmed."""
    if gaps.entry.status == Status.MISMATCH:
        return replace(gaps.entry, status=Status.DISMISSED, note=UNCONFIRMED)
    return replace(gaps.entry, formula=gaps.resolution)


def _too_much_rounding(gaps: Gaps) -> Log:
    entry = Entry("rounding", Status.OBSTACLE, reason=rounding.at_fault(gaps))
    return (entry,) if gaps.rounding > MOST_ROUNDING else ()
