"""paddle-run --describe"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine.io.schema import operator_entry, operator_names
from .terminal import Terminal, table, text


def describe(terminal: Terminal, name: str) -> None:
    """One operator in full or, without a name, a line for each."""
    if name:
        entry = operator_entry(name)
        terminal.json(entry) if terminal.wants_json else _show(terminal, entry)
        return
    entries = [operator_entry(name) for name in operator_names()]
    if terminal.wants_json:
        terminal.json({"operators": entries})
        return
    grid = table(["operator", "formula"])
    for entry in entries:
        grid.add_row(text(entry["type"]), text(entry["formula"].partition("\n")[0]))
    terminal.show(grid)


def slots_text(slots: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(
        s["name"] + (f" ({', '.join(s['traits'])})" if s["traits"] else "") for s in slots
    )


def default_text(attribute: Mapping[str, Any]) -> str:
    return json.dumps(attribute["default"]) if "default" in attribute else "required"


def _show(terminal: Terminal, entry: Mapping[str, Any]) -> None:
    terminal.line(", also ".join([entry["type"], *entry["aliases"]]), "bold")
    for paragraph in entry["formula"].split("\n\n"):
        terminal.show(text(paragraph.replace("\n", " ")))
    terminal.line("")
    terminal.show(text(f"inputs:  {slots_text(entry['inputs'])}"))
    terminal.show(text(f"outputs: {slots_text(entry['outputs'])}"))
    if entry["attributes"]:
        grid = table(["attribute", "type", "default"])
        for attribute in entry["attributes"]:
            grid.add_row(
                *map(text, (attribute["name"], attribute["type"], default_text(attribute)))
            )
        terminal.line("")
        terminal.show(grid)
