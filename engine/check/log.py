"""The log of one gradient's check: an entry for each probe. Entries are added, never changed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    AGREES = "agrees"
    ZERO = "zero"
    """The gradient and what it is compared with are both zero, so no relative error applies."""
    UNCLEAR = "unclear"
    """Nothing could be measured."""
    MISMATCH = "mismatch"
    """A suspect. The next entry says what became of it."""
    DISMISSED = "dismissed"
    UNDECIDED = "undecided"
    FAULT = "fault"
    OBSTACLE = "obstacle"
    """Something forbids a pass, whatever the other entries show."""
    STOPPED = "stopped"
    """The budget ran out."""


@dataclass(frozen=True)
class Entry:
    probe: str
    status: Status
    note: str = ""
    reason: str = ""
    """What the report says if the verdict is no pass, and rests on this entry."""
    step: float | None = None
    slope: float | None = None
    """As the gradient predicts it."""
    residual: float | None = None
    tolerance: float | None = None
    calls: int = 0
    norm: float = math.inf
    """This and the next three are the errors that the entry rules out, as in `Resolution`."""
    factor: float = math.inf
    element: float = math.inf
    formula: float = math.inf
    doubt: float = 0.0
    """The relative size of an undecided mismatch."""
    details: "Log" = ()
    """The log of a whole check that it sums up, such as one in float64."""


Log = tuple[Entry, ...]
_ROW = "{:<26}{:>5}{:>9}{:>9}{:>10}{:>10}  {}"


def table(log: Log) -> Iterator[str]:
    """A line for each entry. Its details come before it, indented."""
    yield _ROW.format("probe", "calls", "step", "slope", "residual", "tolerance", "result")
    yield from _rows(log, "")


def _rows(log: Log, indent: str) -> Iterator[str]:
    for entry in log:
        yield from _rows(entry.details, f"{indent}| ")
        numbers = ("" if x is None else f"{abs(x):.1e}" for x in _numbers(entry))
        yield _ROW.format(indent + entry.probe, entry.calls or "", *numbers, _result(entry))


def _numbers(entry: Entry) -> tuple[float | None, ...]:
    return entry.step, entry.slope, entry.residual, entry.tolerance


def _result(entry: Entry) -> str:
    formula = entry.formula if entry.formula < entry.norm else math.inf
    figures = {"formula": formula, "norm": entry.norm, "factor": entry.factor}
    figures["element"] = entry.element
    ruled_out = ", ".join(f"{name} {x:.1e}" for name, x in figures.items() if x < math.inf)
    remark = entry.note or (entry.reason if entry.status != Status.AGREES else "")
    return "; ".join(filter(None, [entry.status, ruled_out, remark]))
