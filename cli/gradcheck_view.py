"""A check's report. A short one shows every row; a long one, the failures and a summary."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..engine.check.findings import FUNCTION, Check, verdict_on
from ..engine.check.report import ErrorMap, InputReport, Resolution, Verdict
from .gradcheck_trace import show_traces
from .terminal import Terminal, shape_text, table, text

ReportStyle = Literal["plain", "net", "script"]
_MAX_LISTED = 24
_MAX_EXPLAINED = 5
_STYLES: dict[str, str] = {
    Verdict.PASS: "green",
    Verdict.FAIL: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.SKIPPED: "dim",
}
_FIGURES = {"abs error": 11, "rel error": 11, "resolution": 19, "verdict": 12}
"""The columns after the input and its shape, and their widths."""
_MARKS = {"█": "wrong", "▒": "slightly wrong", "·": "right", "?": "not measured"}
_LEGEND = "resolution: the least error that would show, in norm/as a factor/in one element"


def show_checks(
    terminal: Terminal,
    checks: Sequence[Check],
    replays: Mapping[int, str],
    *,
    layout: ReportStyle,
    verbose: bool,
) -> None:
    by_variable = layout != "plain"
    if failed := next((check for check in checks if check.failed), None):
        cause = _heading(failed) + text(f": {failed.report.cause}")
        terminal.out.print(cause, soft_wrap=True)  # one line, to be pasted
        terminal.line("")
    listed = verbose or len(checks) <= _MAX_LISTED or layout == "script"
    if layout == "script" and checks:
        for line in _functions(checks, remarks=not verbose):
            terminal.out.print(line, soft_wrap=True)  # a place stays whole, for an editor to open
        terminal.line("")
    show_traces(terminal, checks)
    if verbose or (listed and layout != "script"):
        terminal.show(Group(*_rows(checks, terminal.out.width, by_variable, verbose)))
        terminal.line("")

    troubled = [
        k for k, check in enumerate(checks) if check.verdict not in (Verdict.PASS, Verdict.SKIPPED)
    ]
    troubled.sort(key=lambda k: not checks[k].failed)
    explained = troubled if verbose else troubled[:_MAX_EXPLAINED]
    for position in explained:
        terminal.show(Group(*_explanation(checks[position], by_variable)))
        if position in replays:
            terminal.line(f"  replay: {replays[position]}")
        terminal.line("")
    if rest := troubled[len(explained) :]:
        for position in () if listed else rest[:_MAX_LISTED]:
            terminal.show(verdict_text(checks[position].verdict) + " " + _title(checks[position]))
        terminal.show(text(f"--verbose explains the other {len(rest)} too", "dim"))
        terminal.line("")

    if not listed:
        terminal.show(_summary(checks))
        terminal.line("")
    if any(row.resolution for check in checks for row in check.report.inputs):
        terminal.show(text(_LEGEND, "dim"))
    if held := dict.fromkeys(c.name for check in checks for c in check.contracts):
        broken = {
            contract.name for check in checks for contract in check.contracts if contract.problem
        }
        kept = ", ".join(name for name in held if name not in broken)
        terminal.show(text(f"contracts kept: {kept or 'none'}", "dim"))


def show_verdict(
    terminal: Terminal, verdict: Verdict, checks: Sequence[Check], command: str
) -> None:
    counts = Counter(check.verdict for check in checks)
    total = len(checks) - counts[Verdict.SKIPPED]
    share = total if verdict == Verdict.PASS else f"{counts[verdict]} of {total}"
    tally = f"{share} check{'s' * (total != 1)}" if total else "no gradient to check"
    line = text(verdict.upper(), f"bold {_STYLES[verdict]}") + text(f" ({tally}): {command}")
    terminal.out.print(line, soft_wrap=True)


def verdict_text(verdict: str) -> Text:
    return text(verdict.upper() if verdict == Verdict.FAIL else verdict, _STYLES[verdict])


def _title(check: Check) -> Text:
    attrs = (f"{name}={_attribute(value)}" for name, value in check.attrs.items())
    details = " ".join([*attrs, *(["(fast kernel)"] if check.fast else [])])
    title = Text(" ").join([text(check.type, "bold cyan"), text(check.name), text(details, "dim")])
    title.rstrip()
    return title


def _heading(check: Check) -> Text:
    place = text(f" at {check.place}" if check.place else "", "dim")
    return verdict_text(check.verdict) + " " + _title(check) + place


def _attribute(value: object) -> str:
    spelt = (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
    return spelt if len(spelt) <= 30 else f"{spelt[:29]}…"


def _shape(check: Check, row: InputReport) -> str:
    """With the type that ran, but for an operator's usual float64."""
    usual = check.type != FUNCTION and row.dtype == "float64"
    return shape_text(row.shape) if usual else f"{shape_text(row.shape)} {row.dtype}"


def _resolution(resolutions: Sequence[Resolution | None]) -> str:
    """The coarsest figure of each kind."""
    figures = zip(*((r.norm, r.factor, r.element) for r in resolutions if r))
    return "/".join(f"{e:.0e}" if e < math.inf else "-" for e in map(max, figures)) or "-"


def _formula_and_rounding(rows: Sequence[InputReport]) -> list[str]:
    """Where a replay has told them apart, and rounding is the larger."""
    pairs = [(x.resolution.formula, x.rounding) for x in rows if x.resolution and x.rounding]
    formula, rounding = map(max, zip(*pairs)) if pairs else (0.0, 0.0)
    return [f"the formula is right to {formula:.0e}; rounding is {rounding:.0e}"] * (
        rounding > formula
    )


def _rows(
    checks: Sequence[Check], width: int, by_variable: bool, verbose: bool
) -> Iterator[RenderableType]:
    """Titles span the columns, so each check is a grid of its own, all of the same widths."""

    def name(check: Check, row: InputReport) -> Text:
        return text(check.variables.get(row.name, row.label) if by_variable else row.label)

    rows = [(check, row) for check in checks for row in check.report.inputs]
    shapes = 2 + max([5, *(len(_shape(check, row)) for check, row in rows)])
    longest = 4 + max([5, *(name(check, row).cell_len for check, row in rows)])
    names = max(12, min(longest, width - shapes - sum(_FIGURES.values())))

    def line(first: Text, *cells: RenderableType, style: str = "") -> Table:
        grid = Table.grid()
        for size in (names, shapes, *_FIGURES.values()):
            grid.add_column(width=size, overflow="fold")
        grid.add_row(Padding(first, (0, 2)), *cells, style=style)
        return grid

    if rows:
        yield line(text("input"), "shape", *_FIGURES, style="bold")
    for check in checks:
        yield _title(check)
        for row in check.report.inputs:
            measured = row.witness or row.resolution or row.verdict == Verdict.PASS
            errors = (
                f"{e:.1e}" if measured else "-" for e in (row.max_abs_error, row.max_rel_error)
            )
            figures = _shape(check, row), *errors, _resolution([row.resolution])
            yield line(name(check, row), *figures, verdict_text(row.verdict))
            remarks = [
                *_formula_and_rounding([row]),
                *row.omissions(),
                *(row.notes if verbose else ()),
            ]
            yield from (_indented(text(remark, "dim"), 4) for remark in remarks)
        for contract in check.broken:
            yield _indented(text(f"contract {contract.name!r}: ") + verdict_text(Verdict.FAIL))
        yield from (_indented(text(warning, "yellow")) for warning in check.warnings)
        yield from (_indented(text(note, "dim")) for note in check.notes)


def _functions(checks: Sequence[Check], remarks: bool) -> Iterator[Text]:
    header = "function", "defined at", "called from", "calls", "verdict", "resolution"
    rows = [[text(title, "bold") for title in header]]
    for check in checks:
        inputs = () if check.failed else check.report.inputs
        resolution = _resolution([row.resolution for row in inputs])
        cells = map(text, [check.place or "-", check.name or "-", check.coverage])
        rows.append(
            [text(check.type, "bold cyan"), *cells, verdict_text(check.verdict), text(resolution)]
        )
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows)]
    for shown, row in zip([None, *checks], rows):
        line = Text("  ").join(
            cell + " " * (size - cell.cell_len) for cell, size in zip(row, widths)
        )
        line.rstrip()
        yield line
        if shown and remarks and shown.verdict in (Verdict.PASS, Verdict.SKIPPED):
            omissions = [each for x in shown.report.inputs for each in x.omissions()]
            omissions += _formula_and_rounding(shown.report.inputs)
            omissions += filter(None, [shown.report.unreplayed])
            yield from (text(f"  {warning}", "yellow") for warning in shown.warnings)
            yield from (text(f"  {note}", "dim") for note in (*omissions, *shown.notes))


def _explanation(check: Check, by_variable: bool) -> Iterator[RenderableType]:
    yield _heading(check)
    for culprit in check.report.culprits:
        yield _indented(text(f"at fault: {culprit}"))
    if check.nan:
        yield _indented(text(check.nan))
    elif not (check.report.inputs or check.broken):
        yield _indented(text(check.report.reason))
    for row in check.report.inputs:
        if row.verdict == Verdict.PASS:
            continue
        variable = check.variables.get(row.name, row.name) if by_variable else row.name
        name = row.label if variable == row.name else f"{row.name} = {variable}"
        yield _indented(text(name, "bold") + text(f" ({_shape(check, row)}): {row.reason}"))
        facts = [
            *([row.witness] if row.witness else []),
            *(row.diagnosis.lines() if row.diagnosis else []),
        ]
        yield from (_indented(text(fact), 4) for fact in facts)
        yield from (_indented(text(note, "dim"), 4) for note in (*row.omissions(), *row.notes))
        if row.diagnosis and row.diagnosis.error_map and math.prod(row.shape) > 1:
            yield _indented(_error_map(row.diagnosis.error_map), 4)
    for contract in check.broken:
        yield _indented(text(contract.name, "bold") + text(f": {contract.problem}"))
    yield from (_indented(text(note, "dim")) for note in check.notes)


def _error_map(errors: ErrorMap) -> Table:
    """The tensor as a matrix, in blocks. Each line says the first row that it covers."""
    count, last = len(errors.cells[0]), str(errors.column_edges[-1] - 1)
    width = min(4, max(2, 32 // count))
    lines = [[_cell(error) for error in row] for row in errors.cells]
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", style="dim")
    grid.add_column()
    grid.add_row("column", text("0" + f" {last}".rjust(count * width - 2) * (count > 1), "dim"))
    for first, marks in zip(errors.row_edges, lines):
        cells = (
            text(mark * (width - 1), "red" if "wrong" in _MARKS[mark] else "dim") for mark in marks
        )
        grid.add_row(f"row {first}", Text(" ").join(cells))
    used = [
        f"{mark} {sense}" for mark, sense in _MARKS.items() if any(mark in row for row in lines)
    ]
    grid.add_row("", text("   ".join(used), "dim"))
    return grid


def _cell(error: float | None) -> str:
    return "?" if error is None else "█" if error > 0.3 else "▒" if error else "·"


def _summary(checks: Sequence[Check]) -> Table:
    """For each type of operator: the largest error and the coarsest resolution of its checks."""
    by_type: dict[str, list[Check]] = {}
    for check in checks:
        by_type.setdefault(check.type, []).append(check)
    grid = table(["operator"], ["checks", "rel error", "resolution"])
    grid.add_column("verdict")
    for kind, group in sorted(
        by_type.items(), key=lambda item: verdict_on(item[1]) != Verdict.FAIL
    ):
        rows = [row for check in group for row in check.report.inputs]
        resolution = _resolution([row.resolution for row in rows])
        counts = Counter(check.verdict for check in group)
        if bad := [v for v in (Verdict.FAIL, Verdict.INCONCLUSIVE) if counts[v]]:
            verdict = Text(", ").join(text(f"{counts[v]} ") + verdict_text(v) for v in bad)
        elif counts[Verdict.PASS]:
            verdict = verdict_text(Verdict.PASS)
        else:
            verdict = text(group[0].notes[0], "dim")
        error = f"{max(row.max_rel_error for row in rows):.1e}" if rows else "-"
        grid.add_row(text(kind), str(len(group)), error, resolution, verdict)
    return grid


def _indented(content: RenderableType, spaces: int = 2) -> Padding:
    return Padding(content, (0, 0, 0, spaces), expand=False)
