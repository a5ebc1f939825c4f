"""What becomes of one call that was meant for a framework's checker."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ....kernels.errors import printable
from ..budget import Budget
from ..functions.check import NAN_OUTPUTS
from ..report import Report, Verdict

Question = tuple[str, Callable[..., Report]]
"""A check, after the words that say which derivative it is on, unless that is the first."""


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    """Inconclusive leaves the call to the original."""
    reason: str = ""
    """One line, and for a failure the whole report after it."""
    norm: float = 0.0
    """The coarsest resolution of a pass."""
    warnings: Sequence[str] = ()
    unchecked: Sequence[str] = ()

    def left_to_original(self, reason: str) -> "Answer":
        """A pass that does not cover all that the call asked for is none."""
        is_pass = self.verdict == Verdict.PASS
        return replace(self, verdict=Verdict.INCONCLUSIVE, reason=reason) if is_pass else self

    def covering(self, *asked: str) -> "Answer":
        """What is a warning or a remark here can be a failure there."""
        gaps = [what for what in (*self.warnings, *self.unchecked) if what.startswith(asked)]
        return self.left_to_original(f"not covered: {gaps[0]}") if gaps else self


def answer_to(questions: Iterable[Question], budget: Budget) -> Answer:
    """The first failure, or else the first doubt, or else a pass. They share the budget."""
    reports, doubts = list[Report](), list[str]()
    try:
        for subject, check in questions:
            budget.require_room()
            reports.append(report := check(**budget.left))
            budget.calls += report.forward_calls
            if report.verdict == Verdict.FAIL:
                return Answer(Verdict.FAIL, ": ".join(filter(None, [subject, str(report)])))
            doubts += [] if report else [report.reason]
    except Exception as error:  # the original raises what the suite expects, and has no budget
        doubts.append(printable(str(error).partition("\n")[0]) or type(error).__name__)
    rows = [row for report in reports for row in report.inputs]
    answer = Answer(
        Verdict.INCONCLUSIVE if doubts else Verdict.PASS,
        doubts[0] if doubts else "",
        max((row.resolution.norm for row in rows if row.resolution), default=0.0),
        [f"{c.name}: {c.problem}" for report in reports for c in report.contracts if c.problem],
        [what for report in reports for what in report.unchecked],
    )
    return answer.covering(NAN_OUTPUTS, "finite gradient")
