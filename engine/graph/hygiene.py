"""Keeps apart the names and seeds that ops were given when each was created on its own."""

from collections.abc import Iterable
from dataclasses import replace

from .names import Names
from .net import NetOp
from .op import Op

_SEEDS = 2**31


def with_distinct_names(net: NetOp, declared: Iterable[str] = ()) -> NetOp:
    """A temporary, such as the `h@mul0` of an fc, gives way to a user's variable of that name."""
    ops = list(net.leaves())
    users = {*declared, *net.inputs}
    users.update(name for op in ops for name in op.writes if name not in op.temporaries)
    clashes = sorted({name for op in ops for name in op.temporaries} & users)
    if not clashes:
        return net
    names = Names([*users, *net.outputs])
    fresh = {name: names.fresh(name) for name in clashes}

    def rename(op: Op) -> Op:
        def own(name: str) -> str:
            return fresh.get(name, name) if name in op.temporaries else name

        return replace(op.renamed(own, own), temporaries=frozenset(map(own, op.temporaries)))

    return net.map(rename)


def with_distinct_seeds(net: NetOp) -> NetOp:
    """Of random ops whose names gave them one seed, the first keeps it. A given seed stays."""
    random = [op for op in net.leaves() if "seed" in op.attrs and not op.is_grad]
    seeds = [op.attrs["seed"] for op in random]
    reserved = set(seeds)
    if len(reserved) == len(seeds):
        return net
    used = {op.attrs["seed"] for op in random if not op.seed_is_implied}
    spare = (seed for seed in range(_SEEDS) if seed not in reserved)
    moved: dict[int, dict[str, object]] = {}  # by the attributes, which an op's grad op shares

    def reseed(op: Op) -> Op:
        if op.seed_is_implied and not op.is_grad:
            if op.attrs["seed"] in used:
                moved[id(op.attrs)] = {**op.attrs, "seed": next(spare)}
            used.add(op.attrs["seed"])
        return replace(op, attrs=moved[id(op.attrs)]) if id(op.attrs) in moved else op

    return net.map(reseed)
