"""What a check found, as plain data."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar

from .log import Log, table

Index = tuple[int, ...]
MOST_ROWS = 8
"""A failing report on more inputs prints only the first failures."""


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"
    """An op that has no gradient to check. It does not count."""

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """The verdict on a whole. Checking nothing is not a pass."""
        seen = set(verdicts) - {cls.SKIPPED}
        if cls.FAIL in seen:
            return cls.FAIL
        return cls.PASS if seen == {cls.PASS} else cls.INCONCLUSIVE


class Mode(StrEnum):
    """Which derivative is checked."""

    REVERSE = "reverse"
    FORWARD = "forward"
    SECOND = "second"
    BATCHED = "batched"

    @property
    def derivative(self) -> str:
        return {
            Mode.REVERSE: "gradient",
            Mode.FORWARD: "forward-mode derivative",
            Mode.SECOND: "second derivative",
            Mode.BATCHED: "batched gradient",
        }[self]

    @property
    def topic(self) -> str:
        """Its name in a list of what was not checked."""
        is_a_way = self in (Mode.REVERSE, Mode.FORWARD)
        return f"{self} mode" if is_a_way else f"{self.derivative}s"


@dataclass(frozen=True)
class Resolution:
    """The smallest relative errors that the run would have seen."""

    factor: float
    """As a factor on the whole gradient."""
    element: float
    """In one element of typical size."""
    norm: float = math.inf
    """Of any pattern, relative to the gradient's norm, at the given point. Infinite if unknown."""
    formula: float = math.inf
    """The same, for a mistake in the derivative's formula, with rounding set aside."""

    def __str__(self) -> str:
        norm, element = (f"{x:.1e}" if x < math.inf else "none" for x in (self.norm, self.element))
        formula = f"{self.formula:.1e} in the formula; " * (self.formula < self.norm)
        return f"{formula}{norm} in norm, {self.factor:.1e} as a factor, {element} in one element"


@dataclass(frozen=True)
class Region:
    """Elements that `Resolution.norm` does not cover."""

    count: int
    total: int
    where: str
    """The box around them."""

    def __str__(self) -> str:
        return f"{self.count:,} of {self.total:,}, within {self.where}"


@dataclass(frozen=True)
class Witness:
    """An element where backward and forward disagree, or a set that disagrees only jointly.

    For a set, the two values are slopes along a direction that moves all of it.
    """

    input: int
    index: Index
    analytic: float
    numeric: float
    indices: tuple[Index, ...]
    """The elements that moved, `index` first; only a sample of a large set."""
    count: int = 1
    """How many elements moved."""

    sides: ClassVar = "backward gives", "finite differences give"

    def __str__(self) -> str:
        others = f" and {self.count - 1:,} more, moved together" if self.count > 1 else ""
        return (
            f"at {list(self.index)}{others}: {self.sides[0]} {self.analytic:.9g}, "
            f"{self.sides[1]} {self.numeric:.9g}"
        )


@dataclass(frozen=True)
class ErrorMap:
    """Relative error by block, with the last axis across and all other axes down.

    Cell (i, j) covers rows `row_edges[i]:row_edges[i + 1]`, and columns likewise. It is 0 where
    the block agrees, up to 1 where it does not, and None where it could not be measured.
    """

    cells: tuple[tuple[float | None, ...], ...]
    row_edges: tuple[int, ...]
    column_edges: tuple[int, ...]


@dataclass(frozen=True)
class Diagnosis:
    """What is known of a wrong gradient. A field is None where the evidence does not say."""

    share: float | None = None
    """About what fraction of the elements is wrong."""
    where: str | None = None
    mistake: str | None = None
    error_map: ErrorMap | None = None

    def lines(self) -> list[str]:
        share = self.share and f"about {100 * self.share:.3g}% of the elements"
        facts = {"wrong": share, "where": self.where, "likely mistake": self.mistake}
        return [f"{label}: {fact}" for label, fact in facts.items() if fact]


@dataclass(frozen=True)
class InputReport:
    name: str
    shape: Index
    dtype: str
    """The type that the verdict is on."""
    verdict: Verdict
    reason: str = ""
    """Why it failed or was inconclusive."""
    max_abs_error: float = 0.0
    """Per element: a slope's error, divided by the length of the direction it was taken along."""
    max_rel_error: float = 0.0
    resolution: Resolution | None = None
    notes: tuple[str, ...] = ()
    forward_calls: int = 0
    witness: Witness | None = None
    diagnosis: Diagnosis | None = None
    unmoved: Region | None = None
    """The elements that are NaN, infinite or masks, or have no finite gradient."""
    unweighted: Region | None = None
    """The outputs that are not numbers, or that had no clear slope at any step."""
    mode: Mode = Mode.REVERSE
    rounding: float | None = None
    """How far the shipped gradient is from its own formula, in norm, if a replay has shown."""
    log: Log = ()
    """What the verdict follows from. A public report keeps it only under `trace`."""

    @property
    def label(self) -> str:
        return self.name if self.mode == Mode.REVERSE else f"{self.name} ({self.mode.derivative})"

    @property
    def cause(self) -> str:
        """Why it is no pass, in one line that needs no context."""
        evidence = f" {self.witness}" if self.witness else ""
        mistake = self.diagnosis and self.diagnosis.mistake
        what = f"{self.label}, {self.dtype} {list(self.shape)}: {self.reason}{evidence}"
        return f"{what}; likely mistake: {mistake}" if mistake else what

    def omissions(self) -> list[str]:
        regions = {"elements never moved": self.unmoved, "outputs given no dy": self.unweighted}
        return [f"{what}: {region}" for what, region in regions.items() if region]

    def trace(self) -> list[str]:
        """The log as a table, and then what was concluded."""
        if not self.log:
            return []
        seen = self.resolution and f"a factor of {self.resolution.factor:.1e} would have shown"
        grounds = f"no fault was confirmed, and {seen or 'there is no slope to get wrong'}"
        return [*table(self.log), f"{self.verdict}: {self.reason or grounds}"]

    def __str__(self) -> str:
        details = [self.reason] if self.reason else []
        if self.witness:
            details.append(str(self.witness))
        if self.diagnosis:
            details += self.diagnosis.lines()
        if self.resolution:
            details.append(f"resolution: {self.resolution}")
        if self.rounding is not None:
            details.append(f"rounding: {self.rounding:.1e}")
        details += self.omissions()
        details += (f"note: {note}" for note in self.notes)
        details += self.trace()
        return "\n  ".join(
            [f"{self.label} {list(self.shape)} {self.dtype}: {self.verdict}", *details]
        )


@dataclass(frozen=True)
class Contract:
    name: str
    problem: str = ""
    """How it was broken; empty if it holds."""
    is_warning: bool = False
    """It is broken, and that does not fail the check."""

    @property
    def fails(self) -> bool:
        return bool(self.problem) and not self.is_warning

    def __str__(self) -> str:
        return f"{'warning' if self.is_warning else 'broken'}: {self.name}: {self.problem}"


@dataclass(frozen=True)
class SweepTrial:
    """One step of a sweep."""

    sizes: dict[str, int]
    verdict: Verdict

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items())


@dataclass(frozen=True)
class Culprit:
    """A hand-written derivative inside a model, which fails on its own."""

    label: str
    report: "Report"

    def __str__(self) -> str:
        return f"{self.label}: {self.report.cause}"


@dataclass(frozen=True)
class Report:
    """The result of checking a function, an operator or a net. True only on a pass."""

    verdict: Verdict
    inputs: tuple[InputReport, ...]
    reason: str = ""
    witness: Witness | None = None
    forward_calls: int = 0
    contracts: tuple[Contract, ...] = ()
    unchecked: tuple[str, ...] = ()
    sweep: tuple[SweepTrial, ...] = ()
    """The sizes that ran. The rest of the report is on the last of them."""
    culprits: tuple[Culprit, ...] = ()
    unreplayed: str = ""
    """How it was checked, and why, if its framework has replays and it has none."""
    configuration: str = ""
    """That of its autotuned kernels, where each was tried."""

    @classmethod
    def of(cls, inputs: Iterable[InputReport], forward_calls: int = 0) -> "Report":
        inputs = tuple(inputs)
        if not inputs:
            return cls(Verdict.INCONCLUSIVE, (), "there is no floating-point input to check")
        verdict = Verdict.worst(report.verdict for report in inputs)
        first = _deciding(inputs, verdict)[0]
        reason = first.reason and f"{first.label}: {first.reason}"
        return cls(verdict, inputs, reason, first.witness, forward_calls)

    def under(self, contracts: Iterable[Contract]) -> "Report":
        """With these contracts, of which a broken one is a failure."""
        report = replace(self, contracts=tuple(contracts))
        broken = [contract.problem for contract in report.contracts if contract.fails]
        if broken and self.verdict != Verdict.FAIL:
            return replace(report, verdict=Verdict.FAIL, reason=broken[0])
        return report

    def without_logs(self) -> "Report":
        return replace(self, inputs=tuple(replace(row, log=()) for row in self.inputs))

    @property
    def cause(self) -> str:
        """Why it failed, in one line for a bug report; empty if it did not."""
        causes = [*map(str, self.culprits)]
        causes += (f"{c.name}: {c.problem}" for c in self.contracts if c.fails)
        causes += (report.cause for report in _deciding(self.inputs, Verdict.FAIL))
        causes += [self.reason] if self.verdict == Verdict.FAIL else []
        given = "; ".join(filter(None, [*map(str, self.sweep[-1:]), self.configuration]))
        size = given and f" (with {given})"
        return " ".join(causes[0].split()) + size if causes else ""

    def footer(self) -> list[str]:
        lines = [f"not checked: {', '.join(self.unchecked)}"] if self.unchecked else []
        lines += filter(None, [self.unreplayed])
        if self.sweep:
            passed = sum(trial.verdict == Verdict.PASS for trial in self.sweep)
            lines.append(f"{passed} of {len(self.sweep)} sizes passed; shown: {self.sweep[-1]}")
        return lines

    def __bool__(self) -> bool:
        return self.verdict == Verdict.PASS

    def __str__(self) -> str:
        shown = self.inputs
        if self.verdict == Verdict.FAIL and len(shown) > MOST_ROWS:
            shown = tuple(_deciding(shown, Verdict.FAIL)[: MOST_ROWS // 2])
        body = [f"also at fault: {culprit}" for culprit in self.culprits[1:]]
        body += map(str, shown) if self.inputs else [self.reason]
        if len(shown) < len(self.inputs):
            counts = Counter(row.verdict for row in self.inputs)
            body.append(f"of all inputs: {', '.join(f'{n} {v}' for v, n in counts.items())}")
        lines = [str(contract) for contract in self.contracts if contract.problem]
        if held := [contract.name for contract in self.contracts if not contract.problem]:
            lines.append(f"held: {', '.join(held)}")
        head = ": ".join(filter(None, ["gradient check", self.verdict, self.cause]))
        return "\n".join([head, *body, *lines, *self.footer()])


def _deciding(inputs: Iterable[InputReport], verdict: Verdict) -> list[InputReport]:
    """Those with this verdict, and first those with a witness."""
    return sorted((x for x in inputs if x.verdict == verdict), key=lambda x: not x.witness)
