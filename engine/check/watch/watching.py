"""`with watch() as report:`"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..findings import Check
from ..options import NameOrNames, UserFunction, listed
from ..report import Verdict
from ..steps.declarations import Declarations
from .conclusion import WatchResults
from .session import Watch
from .settings import MEMORY, WatchSettings

NOTHING = "no gradient was taken, so nothing was checked"


class WatchReport:
    """True only on a pass."""

    def __init__(self) -> None:
        self._results = WatchResults()

    @property
    def steps(self) -> Sequence[Check]:
        """A check for each step that was checked."""
        return self._results.step_checks

    @property
    def checks(self) -> Sequence[Check]:
        """One for each hand-written function, failures first."""
        return self._results.checks

    @property
    def verdict(self) -> Verdict:
        return self._results.verdict

    def __bool__(self) -> bool:
        return self.verdict == Verdict.PASS

    def __repr__(self) -> str:
        lines = [f"gradient check: {self.verdict}"] + [NOTHING] * (
            not self.checks and not self.steps
        )
        for check in self.steps:
            lines.append(f"step {check.name}: {_outcome(check)}")
            lines += (f"  {note}" for note in check.notes if f"  {note}" not in lines)
        for check in self.checks:
            unit = "call" if check.calls == 1 else "calls"
            calls = f"{check.coverage} {unit}" if check.calls else check.coverage
            lines.append(f"{check.culprit}, {calls}: {_outcome(check)}")
            lines += (f"  {remark}" for remark in (*check.warnings, *check.notes))
        return "\n".join([*lines, *self._results.warnings, *self._results.notes])


@contextmanager
def watch(
    *,
    only: NameOrNames = (),
    skip: NameOrNames = (),
    surrogates: NameOrNames = (),
    references: Mapping[str, UserFunction] | None = None,
    steps: int | None = None,
    memory: float = MEMORY,
    step_memory: float | None = None,
    seed: int = 0,
    require: float | None = None,
    accept: float | None = None,
    modes: NameOrNames = (),
    strict: bool = False,
    waive: NameOrNames = (),
    max_calls: int | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
) -> Iterator[WatchReport]:
    """Check the block's steps and hand-written derivatives. The report is filled as it ends.

    only, skip: globs for the names of the functions to check, and to leave out.
    surrogates: globs for those whose backward is not meant to be a derivative.
    references: for a glob, a plain function that those which match must agree with.
    steps: leave the block after this many backward passes.
    memory: the budget in GB for copies of calls, beyond each function's first.
    step_memory: the budget in GB for the replay of a step.
    modes: by default, the derivatives that the block takes.
    waive: contracts, each for all functions or as "GLOB=CONTRACT".

    The other options are those of `gradcheck`.
    """
    declarations = Declarations(
        listed(only), listed(skip), listed(surrogates), {}, references or {}
    )
    declarations, waived = declarations.with_waivers(listed(waive))
    settings = WatchSettings(
        declarations,
        steps,
        memory,
        step_memory,
        seed,
        require,
        accept,
        listed(modes),
        strict,
        waived,
    )
    settings = replace(settings, max_calls=max_calls, max_seconds=max_seconds, trace=trace)
    watcher, report = Watch(settings), WatchReport()
    try:
        with watcher.recording():
            yield report
    finally:
        report._results = watcher.results()


def _outcome(check: Check) -> str:
    report = check.report
    norms = [row.resolution.norm for row in report.inputs if row.resolution]
    seen = f"resolution {max(norms):.1e} in norm" if norms else ""
    why = report.reason if check.calls is None else report.cause or report.reason
    return ": ".join(filter(None, [check.verdict, why or seen]))
