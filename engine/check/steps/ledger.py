"""Which steps are checked, and what each check found. It knows no framework."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..definitions import Definition
from ..report import Report, Verdict
from .declarations import Declarations

CHEAP = 2**22
"""A record with fewer elements replays in about a second, so more such steps are checked."""
NAMED = 4
THINNING = 32
"""Of dearer steps, the first two are checked, and then each that is this many times as late."""


@dataclass(frozen=True)
class Blame:
    """The first place in the backward where the gradient goes wrong."""

    function: str
    place: str = ""
    """File and line."""
    module: str = ""
    why: str = ""
    is_hand_written: bool = False

    def __str__(self) -> str:
        text = self.function + f" ({self.place})" * bool(self.place)
        return text + f", in {self.module}" * bool(self.module) + f": {self.why}" * bool(self.why)


@dataclass(frozen=True)
class Judgement:
    """On one step."""

    number: int
    """From 1."""
    report: Report
    """A row for each parameter. Unless it passed, `reason` is one line that needs no context."""
    place: str = ""
    """Of the call that takes the gradient."""
    blame: Blame | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    covered: frozenset[Definition] = frozenset()
    """The functions that it differentiated itself, and so found right or wrong in their place."""
    surrogates: frozenset[Definition] = frozenset()
    """Those that it found to be piecewise constant."""
    trusted: frozenset[Definition] = frozenset()
    """The others that it took at their word, and whose own checks must settle them."""
    carriers: frozenset[Definition] = frozenset()
    """Those among them that give a gradient to an input that their forward never reads."""


@dataclass
class Ledger:
    declarations: Declarations = field(default_factory=Declarations)
    memory: float = 0.0
    """The most bytes that a step's replay may take."""
    accept: float = 0.0
    on_progress: Callable[[str], object] = str
    is_for_comparing: bool = False
    """Whether every step is recorded, with its modules' outputs, to be set beside another run's."""
    export: Callable[[Any], None] = lambda _: None
    """Takes the record of a step that this process cannot judge alone."""
    steps: int = 0
    """How many have ended."""
    has_backward: bool = False
    judgements: list[Judgement] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those that belong to no one step."""
    pending: list[Callable[[], None]] = field(default_factory=list)
    """Checks that wait for the watched code to end, and then `add` their judgements."""

    def add(self, judgement: Judgement) -> None:
        self.judgements.append(judgement)
        self.on_progress(f"step {judgement.number}: {judgement.report.verdict}")

    @property
    def has_failed(self) -> bool:
        return any(x.report.verdict == Verdict.FAIL for x in self.judgements)

    def interrupt(self) -> Judgement:
        reason = "its check was interrupted"
        self.add(Judgement(self.steps + 1, Report(Verdict.INCONCLUSIVE, (), reason)))
        return self.judgements[-1]

    def restart(self) -> None:
        """In a fork, whose parent keeps what there has been."""
        self.steps, self.has_backward, self.on_progress = 0, False, str
        self.judgements.clear()
        self.warnings.clear()

    def warn(self, warning: str) -> None:
        self.warnings += [warning] * (warning not in self.warnings)


def listed(names: Iterable[str]) -> str:
    found = list(dict.fromkeys(names))
    return ", ".join(found[:NAMED]) + f" and {len(found) - NAMED} more" * (len(found) > NAMED)


def is_due(number: int, elements: float) -> bool:
    """Whether to check the step with this number, if its record is about this large."""
    if elements < CHEAP:
        return number <= 4 or number.bit_count() == 1
    return number <= 2 or any(number == 2 * THINNING**power for power in range(1, 8))
