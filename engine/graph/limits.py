"""Bounds far above real use, so that a runaway file is refused at once."""

from collections.abc import Iterable
from typing import Any

from ...kernels.errors import require

MAX_FILE_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_OPS = 200_000
BACKWARD = "backward"
"""The name of the net that ends a network with its backward."""


def holds_backward(descriptions: list[Any]) -> bool:
    """Saving a backward adds ops and nesting, so such a file gets room beyond the limits."""
    last = descriptions[-1] if descriptions else None
    return isinstance(last, dict) and (last.get("type"), last.get("name")) == ("net", BACKWARD)


def require_within_limits(descriptions: list[Any]) -> None:
    """Before any op is built, since a net that an op holds is built only when it is needed."""
    count, pending = 0, [(descriptions, 0)]
    while pending:
        entries, holders = pending.pop()
        require(holders <= MAX_DEPTH, f"ops: ops may hold nets at most {MAX_DEPTH} deep")
        count += len(entries)
        for entry in entries:
            pending += ((ops, holders) for ops in _ops_in([entry]))
            if isinstance(entry, dict) and isinstance(attrs := entry.get("attrs"), dict):
                pending += ((ops, holders + 1) for ops in _ops_in(attrs.values()))
    most = 4 * MAX_OPS if holds_backward(descriptions) else MAX_OPS
    require(count <= most, f"ops: a network may have at most {most:,} ops")


def _ops_in(values: Iterable[Any]) -> list[list[Any]]:
    return [v["ops"] for v in values if isinstance(v, dict) and type(v.get("ops")) is list]
