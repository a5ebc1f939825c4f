"""One verdict from the checks of steps and of functions, in which a step has the last word."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..definitions import Definition
from ..findings import Check
from ..report import Mode, Report, Verdict
from ..steps.ledger import Judgement

STEP = "step"
SURROGATE = "its forward is piecewise constant, so its backward is taken for a surrogate"
DECLARED = "it is declared a surrogate"
CARRIER = "it gives a gradient to an input that its forward never reads, which nothing can check"
WORST_FIRST = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS, Verdict.SKIPPED


@dataclass(frozen=True)
class Finding:
    """The check of one function alone, on the call that did worst."""

    definition: Definition
    check: Check
    failing_steps: tuple[int, ...] = ()
    """Those in which the calls that fail were made."""
    is_surrogate: bool = False
    is_doubt_a_steps: bool = False
    """Whether a step that differentiates it settles all that left it inconclusive."""
    saved: str = ""
    """The file that holds its failing call."""
    modes: Sequence[str] = ()


@dataclass
class WatchResults:
    """Of one process, or of several."""

    findings: list[Finding] = field(default_factory=list)
    judgements: list[Judgement] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    """How many were taken."""

    @property
    def checks(self) -> list[Check]:
        return [finding.check for finding in self.findings]

    @property
    def step_checks(self) -> list[Check]:
        return [
            Check(STEP, str(x.number), x.report, place=x.place, notes=(*x.warnings, *x.notes))
            for x in self.judgements
        ]

    @property
    def verdict(self) -> Verdict:
        return Verdict.worst(check.verdict for check in (*self.step_checks, *self.checks))


def concluded(
    each: Sequence[WatchResults], joint: Sequence[Judgement], strict: bool
) -> WatchResults:
    """`each` is of a process, and `joint` are on the steps that several took together."""
    by_function: dict[Definition, list[Finding]] = defaultdict(list)
    for results in each:
        for finding in results.findings:
            in_place = _in_its_place(finding, [*results.judgements, *joint], strict)
            by_function[finding.definition].append(in_place)
    judgements = [*(x for results in each for x in results.judgements), *joint]
    return WatchResults(
        sorted(
            map(_worst_of, by_function.values()), key=lambda x: WORST_FIRST.index(x.check.verdict)
        ),
        sorted(judgements, key=lambda x: x.number),
        _distinct(x for results in each for x in results.warnings),
        _distinct(x for results in each for x in results.notes),
        max([0, *(results.steps for results in each), *(x.number for x in judgements)]),
    )


def required(results: WatchResults, resolution: float | None) -> WatchResults:
    """A step that passed more coarsely is inconclusive."""
    for k, judgement in enumerate(results.judgements if resolution else ()):
        seen = max((x.resolution.norm for x in judgement.report.inputs if x.resolution), default=0)
        if judgement.report and resolution and seen > resolution:
            reason = f"the resolution is {seen:.1e}, coarser than the required {resolution:.1e}"
            report = replace(judgement.report, verdict=Verdict.INCONCLUSIVE, reason=reason)
            results.judgements[k] = replace(judgement, report=report)
    return results


def _in_its_place(finding: Finding, judgements: Sequence[Judgement], strict: bool) -> Finding:
    definition, check = finding.definition, finding.check
    if check.verdict in (Verdict.PASS, Verdict.SKIPPED):
        return finding
    if finding.is_surrogate or any(definition in x.surrogates for x in judgements):
        return _as(finding, Report(Verdict.SKIPPED, (), SURROGATE), SURROGATE)
    if any(definition in x.carriers for x in judgements):
        return _as(finding, Report(Verdict.INCONCLUSIVE, (), CARRIER))
    passed = {x.number for x in judgements if x.report and definition in x.covered}
    if check.verdict == Verdict.INCONCLUSIVE and finding.is_doubt_a_steps:
        if passed:
            note = f"it is right in the steps, and was not checked alone: {check.report.reason}"
            return _as(finding, Report(Verdict.PASS, ()), note)
        blamed = (x for x in judgements if x.blame and x.blame.function == definition.name)
        if step := next(blamed, None):
            return _as(finding, Report(Verdict.FAIL, (), f"step {step.number} goes wrong here"))
    modes = {row.mode for row in check.report.inputs if row.verdict == Verdict.FAIL}
    is_seen_whole = modes == {Mode.REVERSE} and not check.report.unreplayed
    if is_seen_whole and passed.intersection(finding.failing_steps) and not strict:
        note = f"it is right in its place, but is no derivative alone: {check.report.cause}"
        return _as(finding, Report(Verdict.PASS, ()), note)
    return finding


def _as(finding: Finding, report: Report, *notes: str) -> Finding:
    return replace(finding, check=replace(finding.check, report=report, notes=notes), saved="")


def _worst_of(findings: Sequence[Finding]) -> Finding:
    worst = min(findings, key=lambda finding: WORST_FIRST.index(finding.check.verdict))
    calls = sum(finding.check.calls or 0 for finding in findings)
    checked = sum(finding.check.checked or 0 for finding in findings)
    return replace(worst, check=replace(worst.check, calls=calls, checked=checked))


def _distinct(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))
