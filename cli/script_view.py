"""A script's report: its steps, and then its functions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from rich.text import Text

from ..engine.check.report import Verdict
from ..engine.check.steps.ledger import Judgement
from ..engine.check.watch.conclusion import WatchResults
from .gradcheck_output import Output
from .gradcheck_view import verdict_text
from .terminal import text

MOST_PARAMETERS = 8


def conclude(output: Output, results: WatchResults, replays: Mapping[int, str], error: str) -> int:
    terminal, judgements = output.terminal, results.judgements
    if not terminal.wants_json:
        for line in _lines(results, output.verbose):
            terminal.out.print(line, soft_wrap=True)  # a place stays whole, for an editor to open
    more = {
        "steps": list(map(_entry, judgements)),
        "steps_taken": results.steps,
        "warnings": results.warnings,
        "notes": results.notes,
    }
    output = replace(output, layout="script")
    return output.conclude(results.checks, replays, error, results.step_checks, more)


def _lines(results: WatchResults, verbose: bool) -> Iterator[Text]:
    judgements = results.judgements
    failed = next((x for x in judgements if x.report.verdict == Verdict.FAIL), None)
    if failed:
        place = f" at {failed.place}" * bool(failed.place)
        yield verdict_text(Verdict.FAIL) + text(
            f" step {failed.number}{place}: {failed.report.reason}"
        )
        yield text("")
    groups: dict[tuple[str, Verdict], list[Judgement]] = defaultdict(list)
    for judgement in judgements:
        groups[judgement.place, judgement.report.verdict].append(judgement)
    rows = [
        [text(x, "bold") for x in ("steps", "backward at", "parameters", "verdict", "resolution")]
    ]
    for (place, verdict), group in groups.items():
        numbers = ", ".join(dict.fromkeys(str(x.number) for x in group))
        count = max(len(x.report.inputs) for x in group)
        cells = f"{numbers} of {results.steps:,}", place or "-", f"{count:,}" if count else "-"
        rows.append([*map(text, cells), verdict_text(verdict), text(_resolution(group))])
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows)]
    for row, group in zip(rows, [[], *groups.values()]) if groups else ():
        line = Text("  ").join(x + " " * (width - x.cell_len) for x, width in zip(row, widths))
        line.rstrip()
        yield line
        yield from _remarks(group, verbose)
    yield from (text(f"warning: {warning}", "yellow") for warning in results.warnings)
    yield from (text(note, "dim") for note in results.notes)
    if groups or results.warnings or results.notes:
        yield text("")


def _remarks(group: Sequence[Judgement], verbose: bool) -> Iterator[Text]:
    if group and group[0].report.verdict == Verdict.INCONCLUSIVE:
        yield from (text(f"  {x}") for x in dict.fromkeys(x.report.reason for x in group))
    rows = [
        x for x in (group[0].report.inputs if group else ()) if verbose or x.verdict == Verdict.FAIL
    ]
    rows.sort(key=lambda row: (row.verdict != Verdict.FAIL, -row.max_rel_error))
    for row in rows if verbose else rows[:MOST_PARAMETERS]:
        seen = f"passes, to {row.resolution.norm:.0e}" if row.resolution else "".join(row.notes)
        yield text(f"  {row.name} {list(row.shape)} {row.reason or seen}")
    if not verbose and len(rows) > MOST_PARAMETERS:
        yield text(f"  --verbose lists the other {len(rows) - MOST_PARAMETERS} too", "dim")
    warnings = dict.fromkeys(x for judgement in group for x in judgement.warnings)
    yield from (text(f"  warning: {warning}", "yellow") for warning in warnings)
    notes = dict.fromkeys(x for judgement in group for x in judgement.notes)
    yield from (text(f"  {note}", "dim") for note in notes)


def _resolution(group: Sequence[Judgement]) -> str:
    """Of the parameter that is known least well."""
    rows = [x for each in group if each.report for x in each.report.inputs if x.resolution]
    if not rows:
        return "-"
    formula = max(min(x.resolution.formula, x.resolution.norm) for x in rows if x.resolution)
    return f"formula {formula:.0e}, rounding {max(x.rounding or 0 for x in rows):.0e}"


def _entry(judgement: Judgement) -> dict[str, Any]:
    blame, report = judgement.blame, judgement.report
    keys = "name", "shape", "dtype", "verdict", "reason", "max_rel_error", "resolution", "rounding"
    return {
        "step": judgement.number,
        "place": judgement.place,
        "verdict": report.verdict,
        "reason": report.reason,
        "blame": blame
        and {key: getattr(blame, key) for key in ("function", "place", "module", "why")},
        "parameters": [{key: asdict(row)[key] for key in keys} for row in report.inputs],
        "warnings": judgement.warnings,
        "notes": judgement.notes,
    }
