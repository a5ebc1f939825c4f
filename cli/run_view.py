"""A run's report, as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from .terminal import Terminal, seconds_text, shape_text, table, text


def show_run(terminal: Terminal, report: Mapping[str, Any]) -> None:
    terminal.show(_tensor_table(report["outputs"]))
    if "profile" in report:
        terminal.line("")
        terminal.show(_profile_table(report["profile"]))
        terminal.line("")
        terminal.show(_totals_table(report["profile_by_type"]))
    terminal.line("")
    if report["fast_kernels"]:
        terminal.show(text(f"fast kernels: {', '.join(report['fast_kernels'])}", "dim"))
    facts = [f"{report['op_count']} ops on {report['device']}"]
    if "loss" in report:
        facts.append(f"loss {report['loss']:.6g}")
    if timing := report.get("timing"):
        facts.append(f"{seconds_text(timing['median_s'])} a step (median of {timing['steps']})")
    terminal.line(f"{report['network']}: {', '.join(facts)}", "bold")


def _tensor_table(tensors: Mapping[str, Mapping[str, Any]]) -> Table:
    grid = table(["variable", "shape", "type"], ["min", "mean", "max"])
    for name, tensor in tensors.items():
        figures = (
            "" if tensor[key] is None else f"{tensor[key]:.4g}" for key in ("min", "mean", "max")
        )
        grid.add_row(text(name), shape_text(tensor["shape"]), tensor["dtype"], *figures)
    return grid


def _profile_table(calls: Sequence[Mapping[str, Any]]) -> Table:
    grid = table(["op", "gives", "kernel"], ["time", "share"])
    total = sum(call["median_s"] for call in calls)
    for call in calls:
        seconds = call["median_s"]
        names = text(call["type"]), text(call["name"] or call["outputs"][0])
        grid.add_row(*names, call["kernel"], seconds_text(seconds), f"{seconds / total:.0%}")
    return grid


def _totals_table(totals: Sequence[Mapping[str, Any]]) -> Table:
    grid = table(["type"], ["calls", "forward", "backward", "share"])
    step = sum(total["forward_s"] + total["backward_s"] for total in totals)
    for total in totals:
        seconds = total["forward_s"], total["backward_s"]
        times = (seconds_text(each) if each else "" for each in seconds)
        grid.add_row(text(total["type"]), str(total["calls"]), *times, f"{sum(seconds) / step:.0%}")
    return grid
