"""Rewrites the parts of the manual that come from the code. Run it with .venv/bin/python."""

import json
import os
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from paddle_netop.cli.describe import default_text, slots_text
from paddle_netop.engine.io.schema import network_schema, operator_entry, operator_names

ROOT = Path(__file__).parents[1]
FAILING_CHECK = "paddle-gradcheck op leaky --plugin docs/examples/leaky_wrong.py"
INTRODUCTION = """# Operators

`scripts/generate_docs.py` writes this page from the registry. `paddle-run --describe NAME` shows
one entry, also for a plugin's operator. Slots are listed in the order of the flat form.
Output sizes of sliding windows round down, and of tied maxima the first gets the gradient.
"""


def operator_page():
    sections = [INTRODUCTION]
    for entry in map(operator_entry, operator_names()):
        lines = [
            f"## {', also '.join([entry['type'], *entry['aliases']])}\n",
            f"```text\n{entry['formula']}\n```\n",
            f"Inputs: {slots_text(entry['inputs'])}. Outputs: {slots_text(entry['outputs'])}.\n",
        ]
        if entry["attributes"]:
            rows = [
                f"| `{a['name']}` | {a['type']} | {default_text(a)} |" for a in entry["attributes"]
            ]
            lines.append("\n".join(["| attribute | type | default |", "|---|---|---|", *rows, ""]))
        sections.append("\n".join(lines))
    return "\n".join(sections)


def schema_file():
    return json.dumps(network_schema(), separators=(",", ":")) + "\n"


def failure_picture():
    program, *words = FAILING_CHECK.split()
    environment = os.environ | {
        "FORCE_COLOR": "1",
        "TERM": "xterm-256color",
        "COLUMNS": "84",
        "NO_COLOR": "",
    }
    command = [Path(sys.executable).with_name(program), *words]
    report = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    console = Console(record=True, width=84)
    console.print(
        Text(f"$ {FAILING_CHECK}", "bold"), Text.from_ansi(report.stdout.rstrip()), sep="\n"
    )
    return console.export_svg(title="", unique_id="report")


if __name__ == "__main__":
    pages = {
        "operators.md": operator_page,
        "network.schema.json": schema_file,
        "failure.svg": failure_picture,
    }
    for name, write in pages.items():
        (ROOT / "docs" / name).write_text(write(), encoding="utf-8")
