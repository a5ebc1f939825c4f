"""What checking operators and nets found, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...kernels.arrays import Array
from ..graph.network import Network
from .contracts import Contract
from .report import Report, Verdict

END_TO_END = "end-to-end"
FUNCTION = "function"
SKIPPED = "skipped"


@dataclass(frozen=True)
class Evidence:
    """What it takes to run a check again."""

    network: Network
    values: Mapping[str, Array]


@dataclass(frozen=True)
class Check:
    """One operator on one set of inputs, or a whole net, or a function."""

    type: str
    name: str
    """Which one: a sample, an op's name or its first output, or a file."""
    report: Report | None = None
    """None where no gradient was checked."""
    contracts: tuple[Contract, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Those that are not at their defaults."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variable in each input."""
    place: str = ""
    fast: bool = False
    notes: tuple[str, ...] = ()
    evidence: Evidence | None = None
    """Kept for a failure only."""

    @property
    def broken(self) -> list[Contract]:
        return [contract for contract in self.contracts if contract.problem]

    @property
    def verdict(self) -> str:
        if self.broken:
            return Verdict.FAIL
        return SKIPPED if self.report is None else self.report.verdict

    @property
    def reason(self) -> str:
        """Why it is no pass, in one line."""
        if self.report is not None and self.report.verdict == self.verdict and self.report.reason:
            return self.report.reason
        if self.broken:
            return f"{self.broken[0].name}: {self.broken[0].problem}"
        return "; ".join(self.notes) if self.report is None else ""

    @property
    def failed(self) -> bool:
        return self.verdict == Verdict.FAIL


def verdict_on(checks: Iterable[Check]) -> Verdict:
    return Verdict.worst(Verdict(check.verdict) for check in checks if check.verdict != SKIPPED)
