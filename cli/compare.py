"""--compare, for paddle-gradcheck op and net."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from ..engine.check.operators.compare import NetComparison, OpComparison, compare
from ..engine.graph.network import Network
from ..engine.runtime.feed import Fed
from ..engine.runtime.runner import Settings
from ..kernels.devices import Device, open_device
from .entry import CHECK_FAILED, INCONCLUSIVE, SUCCESS
from .terminal import Terminal, table, text

Devices = tuple[Device, Device]
_STATUS = {"pass": SUCCESS, "fail": CHECK_FAILED, "inconclusive": INCONCLUSIVE}


def _open_both(
    _context: click.Context, _param: click.Parameter, names: str | None
) -> Devices | None:
    if names is None:
        return None
    if names.count(",") != 1:
        raise click.BadParameter(f"{names!r} is not two devices, like cpu,gpu")
    first, second = (open_device(name.strip()) for name in names.split(","))
    return first, second


compare_option = click.option(
    "--compare",
    "devices",
    callback=_open_both,
    metavar="cpu,gpu",
    help="Instead of checking, run each op on both devices and report the differences.",
)


def run_comparison(
    terminal: Terminal,
    networks: Sequence[Network],
    feed: Mapping[str, Fed],
    settings: Settings,
    devices: Devices,
) -> int:
    """Compare, report, and give the exit status."""
    comparisons = []
    with terminal.progress("comparing", len(networks)) as advance:
        for network in networks:
            comparisons.append(compare(network, feed, settings, devices))
            advance()
    notes = [*devices[0].notes, *devices[1].notes, *(n for c in comparisons for n in c.notes)]
    for note in dict.fromkeys(notes):
        terminal.note(note)

    first = next((c for c in comparisons if c.first_divergence), None)
    count = sum(len(comparison.ops) for comparison in comparisons)
    verdict = "fail" if first else "pass" if count else "inconclusive"
    if terminal.wants_json:
        terminal.json(_document(verdict, devices, settings, comparisons, first))
        return _STATUS[verdict]
    terminal.show(_op_table(*comparisons) if len(comparisons) == 1 else _case_table(comparisons))
    terminal.line("")
    if first and (entry := first.first_divergence):
        worst, place = entry.worst, f"{entry.worst.variable}{list(entry.worst.index)}"
        values = " and ".join(f"{v:.9g} on {d}" for v, d in zip(worst.values, devices))
        terminal.line(f"{place} is {values}")
        terminal.line(f"fail: the first op to diverge is {first.source}: {entry.op}", "bold red")
    elif count:
        terminal.line(f"pass: {devices[0]} and {devices[1]} agree on {count} ops", "bold green")
    else:
        terminal.line("inconclusive: every output is empty", "bold yellow")
    return _STATUS[verdict]


def _document(
    verdict: str,
    devices: Devices,
    settings: Settings,
    comparisons: Sequence[NetComparison],
    first: NetComparison | None,
) -> dict[str, Any]:
    def record(comparison: NetComparison, entry: OpComparison) -> dict[str, Any]:
        return {
            "network": comparison.source,
            "op": str(entry.op),
            "type": entry.op.type,
            "direction": "backward" if entry.in_backward else "forward",
            "diverges": entry.worst.diverges,
            **asdict(entry.worst),
        }

    entry = first and first.first_divergence
    return {
        "verdict": verdict,
        "devices": [str(device) for device in devices],
        "seed": settings.seed,
        "tf32": any(device.tf32 for device in devices),
        "first_divergence": record(first, entry) if first and entry else None,
        "ops": [record(c, entry) for c in comparisons for entry in c.ops],
    }


def _op_table(comparison: NetComparison) -> Table:
    grid = table(["op", "gives"], ["difference", "allowed"])
    for entry in comparison.ops:
        names = text(entry.op.type), text(entry.worst.variable)
        grid.add_row(*names, _largest([entry]), f"{entry.worst.allowed:.1e}")
    return grid


def _case_table(comparisons: Sequence[NetComparison]) -> Table:
    grid = table(["case"], ["forward", "gradient"])
    for comparison in comparisons:
        sides = ([e for e in comparison.ops if e.in_backward is side] for side in (False, True))
        grid.add_row(text(comparison.source), *map(_largest, sides))
    return grid


def _largest(entries: Iterable[OpComparison]) -> Text:
    worst = max((e.worst for e in entries), key=lambda d: (d.diverges, d.size), default=None)
    if worst is None:
        return text("")
    size = f"{worst.size:.1e}" if worst.size else "0"
    return text(f"diverges: {size}", "bold red") if worst.diverges else text(size)
