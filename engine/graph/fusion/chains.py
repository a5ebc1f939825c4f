"""Elementwise ops that feed only one another: gelu, SiLU, gates, a bias and its activation."""

from collections.abc import Sequence

from ....kernels.ops.chain import ACTIVATIONS, LINKS, Step
from ..op import Op
from .constants import number
from .flow import Flow

_ADD = "elementwise_add"
_LINEAR = {_ADD, "elementwise_sub", "scale"}
_MOST_STEPS = 24
"""A longer chain's backward would not fit its values in registers."""


def as_products(flow: Flow, op: Op) -> str | None:
    """A square or a cube, which a chain can then hold."""
    if flow.kind(op) != "elementwise_pow":
        return None
    x, exponent = op.reads[0], number(flow, op.reads[1])
    if exponent not in (2, 3):
        return None
    square = flow.add("elementwise_mul", x, x)
    return square if exponent == 2 else flow.add("elementwise_mul", square, x)


def fuse_chains(flow: Flow) -> None:
    settled: set[Op] = set()
    for op in reversed(flow.ops):
        if op in flow.places and op not in settled and flow.kind(op) in LINKS:
            members = _ending_in(flow, op)
            settled.update(members)
            flow.tried(lambda flow, _, members=members: _drafted(flow, members), op)  # type: ignore[misc]


def _ending_in(flow: Flow, last: Op) -> list[Op]:
    """In the order that they run. A smaller value stays outside, or it would be computed often."""
    members, size = [last], flow.specs[last.writes[0]].size
    while len(members) < _MOST_STEPS:
        sources = (
            flow.source(name, *LINKS, readers=len(members))
            for op in members
            for name in op.reads
            if flow.specs[name].size == size and flow.readers[name].issubset(members)
        )
        if not (found := next((op for op in sources if op and op not in members), None)):
            break
        members.append(found)
    return sorted(members, key=flow.places.__getitem__)


def _drafted(flow: Flow, members: Sequence[Op]) -> str | None:
    *before, last = members
    written = [op.writes[0] for op in members]
    reads = [name for op in members for name in op.reads]
    inputs = [name for name in reads if name not in written]
    is_sum = all(op.type == _ADD for op in before) and len(reads) - len(inputs) == len(before)
    # Alone, only a hardtanh gains: it would keep its input for backward.
    if is_sum and last.type in ACTIVATIONS and (before or last.type == "hardtanh"):
        largest_first = sorted(inputs, key=lambda name: -flow.specs[name].size)
        return flow.add(
            "add_activation", largest_first, activation=ACTIVATIONS[last.type], **last.attrs
        )
    # A chain keeps its inputs for backward, which linear ops do not.
    if not before or all(op.type in _LINEAR for op in members):
        return None
    inputs = sorted(dict.fromkeys(inputs), key=lambda name: -flow.specs[name].size)
    numbers = {name: k for k, name in enumerate([*inputs, *written])}
    steps = (Step(op.type, tuple(numbers[v] for v in op.reads), **op.attrs) for op in members)
    return flow.add("elementwise_chain", inputs, steps=tuple(steps))
