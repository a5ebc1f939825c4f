"""Single assignment: a later write to `h` goes to `h@1`, `h@2`, and so on."""

import re
from collections.abc import Iterable

from .hygiene import with_distinct_names, with_distinct_seeds
from .names import Names
from .net import NetOp
from .op import EMPTY, Op


def single_assignment(net: NetOp, declared: Iterable[str] = ()) -> NetOp:
    """`net` with every name written once. `declared` names have a value before it starts."""
    return assign(net, declared)[0]


def assign(net: NetOp, declared: Iterable[str] = ()) -> tuple[NetOp, dict[str, str]]:
    """`single_assignment`, and the name that each later value overwrites, in their order."""
    current = {name: name for name in (*declared, *net.inputs)}
    net = with_distinct_seeds(with_distinct_names(net, current))
    if first_overwrite(net, current) is None:
        return net, {}
    names, overwrites = Names([*current, *net.outputs]), {}

    def write(name: str) -> str:
        fresh = name
        if name in current and name != EMPTY:
            fresh = names.fresh(name)
            overwrites[fresh] = name
        current[name] = fresh
        return fresh

    return net.map(lambda op: op.renamed(lambda name: current.get(name, name), write)), overwrites


def first_overwrite(op: Op | NetOp, declared: Iterable[str] = ()) -> str | None:
    seen = set(declared)
    for leaf in op.leaves():
        seen.update(leaf.reads)
        for name in leaf.writes:
            if name in seen:
                return name
            seen.add(name)
    return None


def overwrites_by_name(net: NetOp, declared: Iterable[str]) -> dict[str, str]:
    """What `assign` would have reported, for a net that came without it."""
    known, overwrites = set(declared), {}
    for name in net.outputs:
        match = re.fullmatch(r"(.+)@\d+", name, re.DOTALL)
        if match and match[1] in known:
            overwrites[name] = match[1]
        else:
            known.add(name)
    return overwrites
