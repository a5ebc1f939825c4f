"""What the check of a function found."""

from dataclasses import dataclass

from .contracts import Contract
from .report import Report, Verdict


@dataclass(frozen=True)
class Trial:
    """One step of a sweep."""

    sizes: dict[str, int]
    verdict: Verdict

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items())


@dataclass(frozen=True)
class FunctionReport(Report):
    """True only on a pass. A broken contract is a failure."""

    contracts: tuple[Contract, ...] = ()
    unchecked: tuple[str, ...] = ()
    sweep: tuple[Trial, ...] = ()
    """The sizes that ran. The rest of the report is on the last of them."""

    def footer(self) -> list[str]:
        lines = [f"not checked: {', '.join(self.unchecked)}"]
        if self.sweep:
            passed = sum(trial.verdict == Verdict.PASS for trial in self.sweep)
            lines.append(f"{passed} of {len(self.sweep)} sizes passed; shown: {self.sweep[-1]}")
        return lines

    def __str__(self) -> str:
        lines = [f"broken: {c.name}: {c.problem}" for c in self.contracts if c.problem]
        if held := [contract.name for contract in self.contracts if not contract.problem]:
            lines.append(f"held: {', '.join(held)}")
        return "\n".join([super().__str__(), *lines, *self.footer()])
