"""Rewrites between the graph and its execution. The net that users dump stays the plain one."""

from collections.abc import Collection
from dataclasses import replace

from .op import EMPTY, Op


def prune(ops: list[Op], keep: Collection[str]) -> list[Op]:
    """Only what leads to a kept tensor, down to the single gradients of a grad op."""
    needed, live = set(keep), []
    for op in reversed(ops):
        if needed.isdisjoint(op.writes):
            continue
        if op.is_grad and not needed.issuperset(op.writes):
            outputs = {
                slot: tuple(name if name in needed else EMPTY for name in names)
                for slot, names in op.output_slots.items()
            }
            op = replace(op, output_slots=outputs)
        needed.update(op.values_read)
        live.append(op)
    return live[::-1]
