"""The verdict on a JAX step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from ....kernels.arrays import Array
from ..closeness import index_of_largest
from ..definitions import Definition
from ..functions.formula import FLOOR
from ..functions.regions import diagnose
from ..reductions import ratio
from ..replay.base import Unreplayable
from ..replay.jax_interpreter import equations, is_inexact, iterates, line_of
from ..report import InputReport, Report, Resolution, Verdict, Witness
from .jax_blame import blame_on, culprit, plain_culprit
from .jax_comparison import Agreement, Comparison, usable
from .jax_differences import CHANCE, length, measure, size_of
from .jax_programs import Programs
from .jax_step import Step
from .ledger import Blame, Judgement, listed

MOST_ROUNDING = 0.1
"""Beyond this, a right formula is of little use."""
MOST_CUTS = 3
PROLONGED = 4


@dataclass(frozen=True)
class Slack:
    """An error that may be no mistake. Between the two limits nothing is settled."""

    passes: float
    fails: float
    cause: str

    def applied_to(self, finding: Agreement) -> Agreement:
        if not finding.differs or finding.error > self.fails:
            return finding
        if finding.error <= self.passes:
            return Agreement(finding.error, 2 * finding.error)
        return Agreement(finding.error, why_not=f"it is {_share(finding.error)} off, {self.excuse}")

    @property
    def excuse(self) -> str:
        return f"which {self.cause} may explain"


SOLVER = Slack(1e-3, 5e-3, "a solver's tolerance")
"""For a loop whose error more iterations do not show, such as an adaptive integrator's."""
UNTRIED_SOLVER = replace(SOLVER, fails=0.1)
EARLY_END = Slack(0.05, math.inf, "a solver that ends early")


class Judge:
    def __init__(self, step: Step, programs: Programs, accept: float, largest: list[float]) -> None:
        """`largest` is the norm of each parameter's gradient in earlier steps."""
        self.step, self.programs, self.accept, self.largest = step, programs, accept, largest
        self.names, self.sites = step.function.names, programs.sites
        self.shipped, inputs = list(map(_wide, step.gradients)), list(map(_wide, step.inputs))
        self.exact = Comparison(programs, inputs, list(map(_wide, step.dys)))
        self.notes, self.warnings = step.omissions, list[str]()
        self.blame: Blame | None = None
        self.carriers: set[Definition] = set()

    def judgement(self) -> Judgement:
        report, taken = self._report(), self.programs.taken
        unchecked = {site.definition for site in self.sites.all if not site.is_checked}
        surrogates = {x.definition for x in taken if x.is_surrogate and not x.is_declared}
        covered = self.step.function.differentiated | {x.definition for x in self.sites.all}
        with suppress(Exception):
            covered |= self.programs.differentiated()
        return Judgement(
            self.step.number,
            report,
            self.step.function.place,
            self.blame,
            tuple(self.notes),
            tuple(self.warnings),
            covered=frozenset(covered - unchecked if report.inputs else ()),
            surrogates=frozenset(surrogates),
            carriers=frozenset(self.carriers),
            trusted=frozenset({x.definition for x in taken if x.definition.file} - surrogates),
        )

    def _report(self) -> Report:
        if any(np.any(~np.isfinite(y) & (dy != 0)) for y, dy in zip(self._outputs, self.exact.dys)):
            return Report(Verdict.INCONCLUSIVE, (), "the loss is not finite")
        if not all(np.isfinite(x).all() for x in self.shipped):
            return self._not_finite()
        if not (self.sites.reach.at_all or self.sites.all):
            return Report(Verdict.INCONCLUSIVE, (), "the loss depends on none of the parameters")
        findings = self._findings()
        rows = [self._row(j, finding) for j, finding in enumerate(findings)]
        self.notes += self._cuts()
        self.warnings += self._lost()
        if wrong := [j for j, row in enumerate(rows) if row.verdict == Verdict.FAIL]:
            return self._failure(rows, wrong)
        return Report.of(rows)

    # What is compared

    @cached_property
    def _outputs(self) -> list[Array]:
        return list(map(_wide, self.step.outputs))

    @cached_property
    def _eps(self) -> float:
        """Of the coarsest type that the forward computes in."""
        avals = [y.aval for x in equations(self.programs.forward) for y in x.outvars]
        return max(float(jnp.finfo(x.dtype).eps) for x in [*avals, *self.step.dys] if is_inexact(x))

    @cached_property
    def _usual_rounding(self) -> float:
        return min(1000 * self._eps, max(4 * self._eps, 1e-3))

    @cached_property
    def _comparison(self) -> Comparison:
        """Of the formula, if that is what ran. Else of the shipped gradient, more coarsely."""
        try:
            formula = self.exact.claim
            if not all(np.isfinite(x).all() for x in formula):
                raise Unreplayable("its backward is not finite in float64")
            if not self._is_rounding(formula):
                raise Unreplayable("its backward gave other values when it was traced again")
        except Unreplayable as error:
            self.notes.append(f"the gradient was compared as the script got it, since {error}")
            return replace(self.exact, given=self.shipped)
        return self.exact

    @property
    def _settled(self) -> Comparison:
        return self._comparison.outcome.comparison

    def _is_rounding(self, formula: Sequence[Array]) -> bool:
        """Whether a replay in the script's own types strays about as far as the script did."""
        far = [j for j, x in enumerate(formula) if self._rounding(j, x) > self._usual_rounding]
        if not far:
            return True
        narrow = usable(self.programs.formula(False, 1)).run(*self.step.inputs, *self.step.dys)
        again = list(map(_wide, narrow[len(self.step.dys) :]))
        each = ((length(self.shipped[j] - formula[j]), length(again[j] - formula[j])) for j in far)
        return not any(shipped > 10 * replayed for shipped, replayed in each)

    def _rounding(self, j: int, formula: Array) -> float:
        """A gradient that has all but vanished is measured against what it was, or the others."""
        others = max(length(x) / math.sqrt(x.size or 1) for x in self.shipped)
        is_tiny = length(formula) <= self._eps * others * math.sqrt(formula.size)
        size = others * math.sqrt(formula.size) if is_tiny else length(formula)
        natural = self.exact.loss / size_of(self.exact.inputs[j])
        size = max(size, self.largest[j], natural * self.exact.is_negligible(j, formula))
        return ratio(length(self.shipped[j] - formula), size)

    def _findings(self) -> list[Agreement]:
        findings, settled = self._comparison.outcome
        self.notes += [
            "the loss has a kink here, so a point nearby was checked"
        ] * settled.is_nearby
        if lines := listed(sorted({cut.line for cut in settled.made_up_for})):
            self.notes.append(f"the backward makes up for the stop_gradient at {lines}")
        if not self._is_the_loss():
            why = "its replay computes another loss than the script did"
            return [Agreement(why_not=why)] * len(findings)
        for slack in self._slacks():
            findings = self._excused(findings, slack)
        return self._blamed(findings) if any(x.differs for x in findings) else findings

    def _blamed(self, findings: list[Agreement]) -> list[Agreement]:
        """Solvers are slow to try, so a rule that is plainly wrong is looked for first."""
        if not (site := plain_culprit(self._settled, _worst(findings))):
            later = self._prolonged()
            findings = self._beyond_tolerance(findings, later) if later else findings
            if not any(x.differs for x in findings):
                return findings
            site = culprit(self._settled, _worst(findings))
            loops = equations(site.forward if site else self.programs.forward)
            if any(x.primitive.name == "while" for x in loops):
                findings = self._excused(findings, SOLVER if later else UNTRIED_SOLVER)
        if site and site.carries_gradient:
            self.carriers.add(site.definition)
            why = f"{site.definition.name} gives a gradient to an input that it never reads"
            return [Agreement(x.error, why_not=why) if x.differs else x for x in findings]
        if site and any(x.differs for x in findings):
            self.blame = blame_on(site, "its rule is not the derivative of its forward")
        return findings

    def _is_the_loss(self) -> bool:
        """A custom function and its forward rule may part, and Python state may have moved."""
        comparison, dys = self._comparison, self.exact.dys
        others = self._outputs if comparison.given else comparison.formula
        each = zip(comparison.outputs, others, dys)
        gap = sum(length(np.where(dy != 0, dy * (a - b), 0)) for a, b, dy in each)
        return gap <= max(SOLVER.passes, self._usual_rounding) * max(comparison.loss, self._eps)

    def _slacks(self) -> Iterator[Slack]:
        if self.accept:
            yield Slack(self.accept, self.accept, "the accepted error")
        made = [self.programs.differences(None, 1)]
        if self._comparison.given:
            limit = max(5e-3, 4 * self._eps)
            is_sure = self._eps < 1e-6 and not self.programs.taken
            yield Slack(limit, 5 * limit if is_sure else math.inf, "rounding or Python state")
        else:
            made.append(formula := usable(self.programs.formula(True, 1)))
            known = getattr(made[0], "rounded_constants", {})
            if typed := [eps for x, eps in formula.rounded_constants.items() if x not in known]:
                yield Slack(max(typed), 2 * max(typed), "a constant in half precision")
        if eps := max(getattr(program, "opaque_eps", 0.0) for program in made):
            limit = max(4 * eps, min(100 * eps, 1e-4))
            yield Slack(limit, 2 * limit, "the rounding of an opaque call")

    def _excused(self, findings: list[Agreement], slack: Slack) -> list[Agreement]:
        after = list(map(slack.applied_to, findings))
        if errors := [b.error for a, b in zip(findings, after) if a.differs and _agrees(b)]:
            self.notes.append(f"it is up to {_share(max(errors))} off, {slack.excuse}")
        return after

    def _prolonged(self) -> Comparison | None:
        """With the solvers run for longer, unless that makes another function of it."""
        settled = self._settled
        if settled.given or not any(map(iterates, equations(self.programs.backward))):
            return None
        with suppress(Unreplayable):
            longer = replace(settled, prolonged=PROLONGED)
            is_same = _distance(settled, longer) <= MOST_ROUNDING
            if is_same and not any(x.why_not for x in longer.outcome.findings):
                return longer
        return None

    def _beyond_tolerance(self, findings: list[Agreement], longer: Comparison) -> list[Agreement]:
        """An error that goes away when the solvers run for longer is their tolerance. So is one
        of the order by which they still wander."""
        later = longer.outcome.findings
        gone = [j for j, x in enumerate(findings) if later[j].error < x.error / PROLONGED]
        excused = dict(zip(gone, self._excused([findings[j] for j in gone], EARLY_END)))
        findings = [excused.get(j, finding) for j, finding in enumerate(findings)]
        if not any(x.differs for x in findings):
            return findings
        moves = longer.probe(_worst(findings)).directions
        early, late = (replace(longer, prolonged=n * PROLONGED).slopes(moves) for n in (1, 2))
        limit = CHANCE * float(np.nan_to_num(ratio(length(late - early), length(early))))
        wandering = Slack(min(limit, EARLY_END.passes), 3 * limit, "a solver that never settles")
        return self._excused(findings, wandering)

    # What is reported

    def _row(self, j: int, finding: Agreement) -> InputReport:
        row, claim = self._blank(j, Verdict.INCONCLUSIVE), self._comparison.claim[j]
        rounding = None if self._comparison.given else self._rounding(j, claim)
        row = replace(row, max_rel_error=finding.error, rounding=rounding)
        if finding.differs:
            reason = f"the gradient is {_share(finding.error)} off the derivative of the loss"
            return replace(row, verdict=Verdict.FAIL, reason=reason)
        if finding.why_not:
            return replace(row, reason=finding.why_not)
        if rounding and rounding > MOST_ROUNDING:
            reason = f"its formula is right, but rounding changes it by {_share(rounding)}"
            return replace(row, reason=reason)
        if self._comparison.is_negligible(j, claim):
            notes = ("the gradient is zero, and so is the true one",)
            return replace(row, verdict=Verdict.PASS, notes=notes)
        norm = finding.resolution + (rounding or 0.0)
        resolution = Resolution(norm, norm * math.sqrt(claim.size), norm, finding.resolution)
        return replace(row, verdict=Verdict.PASS, resolution=resolution)

    def _failure(self, rows: list[InputReport], wrong: list[int]) -> Report:
        worst = max(wrong, key=lambda j: rows[j].max_rel_error)
        with suppress(Unreplayable):
            rows[worst] = self._explained(worst, rows[worst])
        return self._failed(rows, wrong, f"is up to {_share(rows[worst].max_rel_error)} off")

    def _failed(self, rows: list[InputReport], wrong: list[int], how: str) -> Report:
        reason = f"the gradient of {listed([self.names[j] for j in wrong])} {how}"
        return replace(Report.of(rows), reason=reason)

    def _explained(self, j: int, row: InputReport) -> InputReport:
        comparison, x = self._settled, self._settled.inputs[j]
        claim, true = comparison.claim[j], comparison.true[j] if comparison.true else None
        if np.iscomplexobj(x):
            return row
        index = index_of_largest(abs(claim if true is None else claim - true))
        move = np.zeros(x.shape)
        move[index] = scale = abs(x[index]) or size_of(x)
        unit = scale * length(claim) or comparison.loss or 1.0
        found = measure(comparison.changes(), [{j: move}], comparison.claim, unit)
        if not found.differs:
            return row
        witness = Witness(j, index, float(claim[index]), found.slope / scale, (index,))
        error = abs(witness.analytic - witness.numeric)
        row = replace(row, witness=witness, max_abs_error=error)
        if true is None or abs(true[index] - witness.numeric) > error / 4:
            return row

        def claim_for(factor: float) -> Array:
            scaled = replace(comparison, dys=[factor * dy for dy in comparison.dys])
            return factor * claim if comparison.given else scaled.claim[j]

        wrong = comparison.wrong_elements(j, claim, true)
        return replace(row, diagnosis=diagnose(x, claim, true, wrong, claim_for))

    def _not_finite(self) -> Report:
        avals = (y.aval for x in equations(self.programs.forward) for y in x.outvars)
        if any(getattr(x, "dtype", None) == np.float16 for x in avals):
            with suppress(Unreplayable):
                if all(np.isfinite(x).all() for x in self.exact.claim):
                    why = "the gradient overflows float16, as it may while a loss scale settles"
                    return Report(Verdict.SKIPPED, (), why)
        with suppress(Exception):
            narrow = usable(self.programs.formula(False, 1))
            with self.step.function.tracing():
                equation = narrow.first_not_finite(*self.step.inputs, *self.step.dys)
            if equation:
                why = "the NaN or infinity starts here"
                self.blame = Blame(equation.primitive.name, line_of(equation), why=why)
        wrong = [j for j, x in enumerate(self.shipped) if not np.isfinite(x).all()]
        reason = "is not finite, though the loss is"
        rows = [
            replace(self._blank(j, Verdict.FAIL), reason=f"the gradient {reason}") for j in wrong
        ]
        return self._failed(rows, wrong, reason)

    def _cuts(self) -> list[str]:
        sizes = sorted(self._settled.cut_sizes().items(), key=lambda pair: -pair[1])
        return [
            f"the stop_gradient at {cut.line} changes the gradient by about {_share(size)}"
            for cut, size in sizes[:MOST_CUTS]
        ]

    def _lost(self) -> list[str]:
        reach = self.sites.reach
        lost = reach.stepped & ~(reach.moving | reach.cut)
        if not (names := [name for j, name in enumerate(self.names) if lost >> j & 1]):
            return []
        how = "only through a rounding, a comparison or an index"
        return [f"no gradient reaches {listed(names)}, on which the loss depends {how}"]

    def _blank(self, j: int, verdict: Verdict) -> InputReport:
        x = self.step.inputs[j]
        return InputReport(self.names[j], x.shape, str(x.dtype), verdict)


def _distance(one: Comparison, other: Comparison) -> float:
    """Between their formulas' gradients."""
    gaps = [length(a - b) for a, b in zip(one.claim, other.claim)]
    return ratio(length(gaps), length(list(map(length, one.claim))))


def _worst(findings: Sequence[Agreement]) -> int:
    return max(range(len(findings)), key=lambda j: (findings[j].differs, findings[j].error))


def _agrees(finding: Agreement) -> bool:
    return finding.resolution < math.inf


def _wide(array: Array) -> Array:
    if not is_inexact(array):
        return array
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def _share(error: float) -> str:
    return f"{100 * error:.3g}%" if error >= 100 * FLOOR else f"{error:.1e}"
