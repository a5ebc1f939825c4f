"""`with watch() as report:`"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ....kernels import errors
from ..findings import Check, verdict_on
from ..options import Names, Options, listed
from ..replay.kernels import kernels_on_the_cpu
from ..report import Verdict
from ..steps.ledger import Ledger
from .children import children_followed
from .hooks import finish_pending_calls, hooked
from .recorder import MEMORY, Recorder, Stop
from .verdicts import Examiner

NOTHING = "no hand-written derivative was called on a differentiated tensor, so nothing was checked"


class WatchReport:
    """A check for each function, failures first. True only on a pass."""

    def __init__(self) -> None:
        self.checks: Sequence[Check] = ()

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self.checks)

    def __bool__(self) -> bool:
        return self.verdict == Verdict.PASS

    def __repr__(self) -> str:
        lines = [f"gradient check: {self.verdict}"] + ([] if self.checks else [NOTHING])
        for check in self.checks:
            report, unit = check.report, "call" if check.calls == 1 else "calls"
            calls = f"{check.coverage} {unit}" if check.calls else check.coverage
            norms = [row.resolution.norm for row in report.inputs if row.resolution]
            seen = f"resolution {max(norms):.1e} in norm" if norms else ""
            outcome = filter(None, [check.verdict, report.cause or report.reason or seen])
            lines.append(f"{check.culprit}, {calls}: {': '.join(outcome)}")
            lines += (f"  {remark}" for remark in (*check.warnings, *check.notes))
        return "\n".join(lines)


@contextmanager
def watch(
    *,
    only: Names = (),
    steps: int | None = None,
    memory: float = MEMORY,
    seed: int = 0,
    require: float | None = None,
    accept: float | None = None,
    modes: Names = (),
    strict: bool = False,
    waive: Names = (),
) -> Iterator[WatchReport]:
    """Check each hand-written derivative that the block calls. The report is filled as it ends.

    only: globs for the names of the functions to check.
    steps: leave the block after this many backward passes.
    memory: the budget in GB for copies of calls, beyond each function's first.
    modes: by default, the derivatives that the block takes.

    The other options are those of `gradcheck`.
    """
    errors.require(steps is None or steps > 0, f"steps must be above 0, but is {steps}")
    errors.require(seed >= 0, f"the seed must not be negative, but is {seed}")
    errors.require(memory >= 0, f"memory must not be negative, but is {memory}")
    options = Options(
        require=require, accept=accept, modes=modes or "reverse", strict=strict, waive=waive
    )
    recorder, report = (
        Recorder(listed(only), steps, memory, ledger=Ledger(memory=8e9)),
        WatchReport(),
    )
    examiner = Examiner(recorder, seed, options, Path.cwd(), as_used=not modes)
    try:
        with recording(recorder):
            yield report
    finally:
        report.checks = [finding.check for finding in examiner.findings()]


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Until the block ends, or the recorder has enough."""
    with children_followed(recorder), kernels_on_the_cpu(), hooked(recorder), suppress(Stop):
        try:
            yield
        finally:
            finish_pending_calls()
