"""Single assignment: a later write to `h` goes to `h@1`, `h@2`, and so on."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from .net import NetOp
from .op import EMPTY, Arguments, Op


def single_assignment(net: NetOp, declared: Iterable[str] = ()) -> NetOp:
    """`net` with every name written once. `declared` names have a value before it starts."""
    current = {name: name for name in (*declared, *net.inputs)}
    taken = {*current, *net.outputs}
    rewrites: Counter[str] = Counter()

    def write(name: str) -> str:
        fresh = name
        if name in current and name != EMPTY:
            while fresh in taken:
                rewrites[name] += 1
                fresh = f"{name}@{rewrites[name]}"
            taken.add(fresh)
        current[name] = fresh
        return fresh

    def rename(op: Op | NetOp) -> Op | NetOp:
        if isinstance(op, NetOp):
            return NetOp(map(rename, op.ops), name=op.name, type=op.type).seal()
        inputs: Arguments = {
            slot: tuple(current.get(name, name) for name in names)
            for slot, names in op.input_slots.items()
        }
        outputs = {slot: tuple(map(write, names)) for slot, names in op.output_slots.items()}
        return replace(op, input_slots=inputs, output_slots=outputs)

    if first_overwrite(net, current) is None:
        return net
    return NetOp(map(rename, net.ops), name=net.name, type=net.type).seal()


def first_overwrite(op: Op | NetOp, declared: Iterable[str] = ()) -> str | None:
    seen = set(declared)
    for leaf in op.leaves():
        seen.update(leaf.reads)
        for name in leaf.writes:
            if name in seen:
                return name
            seen.add(name)
    return None


def versions(names: Iterable[str]) -> dict[str, list[str]]:
    """For each name as a file wrote it, its values from first to last.

    This goes by the names alone, so that it holds for a saved network too.
    """
    history: dict[str, list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.+)@\d+", name, re.DOTALL)
        history.setdefault(match[1] if match and match[1] in history else name, []).append(name)
    return history
