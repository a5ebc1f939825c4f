"""`--trace`: the log behind each row of a report."""

from collections.abc import Sequence

from ..engine.check.findings import Check
from .terminal import Terminal, shape_text, text


def show_traces(terminal: Terminal, checks: Sequence[Check]) -> None:
    """Rows keep their logs only under the flag, so without it this shows nothing."""
    for check in checks:
        for row in (row for row in check.report.inputs if row.log):
            title = " ".join(filter(None, [check.type, check.name]))
            terminal.show(text(f"{title}: {row.label} {shape_text(row.shape)} {row.dtype}", "bold"))
            for line in row.trace():
                terminal.out.print(text(f"  {line}"), soft_wrap=True)  # the columns stay whole
            terminal.line("")
