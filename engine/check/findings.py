"""A report with what it is on, as the command lists, exports and saves it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...kernels.arrays import Array
from ...kernels.errors import printable
from ..graph.network import Network
from ..runtime.non_finite import Origin
from .report import Contract, Report, Verdict

END_TO_END = "end-to-end"
FUNCTION = "function"


@dataclass(frozen=True)
class Reproducer:
    """What it takes to run a check again."""

    network: Network
    values: Mapping[str, Array]


@dataclass(frozen=True)
class Check:
    """One operator on one set of inputs, or a whole net, or a function."""

    type: str
    name: str
    """Which one: a sample, an op's name or its first output, a file, or a function's caller."""
    report: Report
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Those that are not at their defaults."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variable in each input."""
    place: str = ""
    fast: bool = False
    notes: tuple[str, ...] = ()
    evidence: Reproducer | None = None
    """Kept for a failure only."""
    calls: int | None = None
    """How often a script differentiated the function."""
    checked: int | None = None
    """How many of those calls were checked."""
    nan: Origin | None = None
    """Where a NaN that it met in a net was made."""

    @property
    def culprit(self) -> str:
        caller = f", in {self.name}" if self.name else ""
        place = f" ({self.place})" if self.place else ""
        return printable(f"{self.type}{place}{caller}")

    @property
    def coverage(self) -> str:
        return f"checked {self.checked or 0:,} of {self.calls:,}" if self.calls else "not checked"

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def failed(self) -> bool:
        return self.verdict == Verdict.FAIL

    @property
    def contracts(self) -> tuple[Contract, ...]:
        return self.report.contracts

    @property
    def broken(self) -> list[Contract]:
        return [contract for contract in self.contracts if contract.fails]

    @property
    def warnings(self) -> list[Contract]:
        return [contract for contract in self.contracts if contract.is_warning]


def verdict_on(checks: Iterable[Check]) -> Verdict:
    return Verdict.worst(check.verdict for check in checks)
