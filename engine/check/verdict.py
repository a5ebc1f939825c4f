"""From a log to a verdict and a resolution. Every mode ends here, and nothing here runs code."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .log import Entry, Log, Status
from .options import Options
from .report import InputReport, Resolution, Verdict

COARSEST = 0.1
"""A check that could not have seen this factor on the whole gradient is inconclusive."""
ACCEPTED = 4
"""An accepted error widens a tolerance by up to this many times its size."""
MOST_DOUBT = 1e-3
"""An undecided mismatch coarsens the resolution, and one above this forbids a pass."""
TOO_COARSE = "the function is too rough or too coarsely rounded here to show a 10% error"


class Conclusion(NamedTuple):
    verdict: Verdict
    reason: str = ""
    resolution: Resolution | None = None


def conclude(log: Log, options: Options) -> Conclusion:
    if fault := _last(log, Status.FAULT):
        return Conclusion(Verdict.FAIL, fault.reason)
    seen = resolution_of(log)
    reason = _shortfall(log, seen, options)
    verdict = Verdict.INCONCLUSIVE if reason else Verdict.PASS
    return Conclusion(verdict, reason, seen if seen.factor < 1 else None)


def resolution_of(log: Log) -> Resolution:
    """The finest figure of each kind. Beside an undecided mismatch, no probe claims less."""
    doubt, log = doubt_in(log), () if _is_cut_short(log) else log

    def finest(kind: str) -> float:
        figures = (max(getattr(entry, kind), 0.0 if entry.details else doubt) for entry in log)
        return min(figures, default=math.inf)

    norm = finest("norm")
    return Resolution(finest("factor"), finest("element"), norm, min(finest("formula"), norm))


def doubt_in(log: Log) -> float:
    return max((entry.doubt for entry in log), default=0.0)


def stop_in(log: Log) -> Entry | None:
    """The entry at which the budget ran out, however deep it lies."""
    found = (entry if entry.status == Status.STOPPED else stop_in(entry.details) for entry in log)
    return next(filter(None, found), None)


def judged(row: InputReport, log: Iterable[Entry], options: Options) -> InputReport:
    """`row` with this log, and with what follows from it."""
    log = tuple(log)
    verdict, reason, resolution = conclude(log, options)
    notes = [note for note in row.notes if note != options.acceptance]
    notes += [options.acceptance] if options.accept and resolution else []
    return replace(
        row, verdict=verdict, reason=reason, resolution=resolution, notes=tuple(notes), log=log
    )


def obstructed(row: InputReport, probe: str, reason: str, options: Options) -> InputReport:
    return judged(row, [*row.log, Entry(probe, Status.OBSTACLE, reason=reason)], options)


def summary(probe: str, log: Log, options: Options) -> Entry:
    """A whole check as one entry of another. It rules out nothing there until it is `claiming`."""
    verdict, reason, _ = conclude(log, replace(options, require=None))
    status = {Verdict.PASS: Status.AGREES, Verdict.FAIL: Status.FAULT}.get(verdict, Status.UNCLEAR)
    return Entry(probe, status, reason=reason, calls=sum(x.calls for x in log), details=log)


def claiming(entry: Entry, seen: Resolution) -> Entry:
    return replace(entry, **vars(seen))


def _shortfall(log: Log, seen: Resolution, options: Options) -> str:
    """Why a log without a fault is still no pass; empty if it is one."""
    if obstacle := _last(log, Status.OBSTACLE):
        return obstacle.reason
    if stop := stop_in(log):
        reached = f" at a resolution of {seen.norm:.1e} in norm" if seen.norm < math.inf else ""
        return stop.reason + reached
    if doubt_in(log) > MOST_DOUBT and not any(map(_settles_doubt, log)):
        return max(log, key=lambda entry: entry.doubt).reason
    zeros = [entry.reason for entry in log if entry.status == Status.ZERO]
    if not zeros and seen.factor > COARSEST + ACCEPTED * (options.accept or 0.0):
        own = (x.reason for x in reversed(log) if x.status in (Status.AGREES, Status.UNCLEAR))
        return next(filter(None, own), TOO_COARSE)
    if not options.require:
        return ""
    if zeros and not seen.factor < 1:
        return zeros[0] if all(zeros) else ""
    if seen.norm > options.require:
        return f"the resolution is {seen.norm:.1e}, coarser than the required {options.require:.1e}"
    return ""


def _settles_doubt(entry: Entry) -> bool:
    """A whole check of the same gradient has passed, in float64 or at a nearby point."""
    is_clear = entry.status == Status.AGREES and entry.factor < math.inf
    return bool(entry.details) and (is_clear or entry.status == Status.ZERO)


def _is_cut_short(log: Log) -> bool:
    """Whether the budget ran out while a mismatch was being confirmed."""
    statuses = itertools.pairwise(entry.status for entry in log)
    is_here = (Status.MISMATCH, Status.STOPPED) in statuses
    return is_here or any(_is_cut_short(entry.details) for entry in log)


def _last(log: Log, status: Status) -> Entry | None:
    return next((entry for entry in reversed(log) if entry.status == status), None)
