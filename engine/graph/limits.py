"""Bounds far above real use, so that a runaway file is refused at once."""

from collections.abc import Iterable
from typing import Any

from ...kernels.errors import require

MAX_FILE_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_OPS = 200_000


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
    require(count <= MAX_OPS, f"ops: a network may have at most {MAX_OPS:,} ops")


def _ops_in(values: Iterable[Any]) -> list[list[Any]]:
    return [v["ops"] for v in values if isinstance(v, dict) and type(v.get("ops")) is list]
