"""The nets that ops hold, such as a recurrent op's step net, and the one way to reach them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ...kernels.concurrency import cached_property
from .descriptions import create_net, describe
from .hygiene import with_distinct_names, with_distinct_seeds
from .net import NetOp
from .op import Op


class Subnet(msgspec.Struct, dict=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of every attribute that holds a net, in a namespace of its own."""

    ops: list[Any]

    @cached_property
    def body(self) -> NetOp:
        """Its names and seeds are settled here, as describing it would make them all given."""
        return with_distinct_seeds(with_distinct_names(create_net(self.ops)))


def subnets(op: Op) -> dict[str, NetOp]:
    """The nets that `op` holds, by attribute."""
    return {name: held.body for name, held in op.attrs.items() if isinstance(held, Subnet)}


def with_subnets(op: Op, nets: Mapping[str, NetOp]) -> Op:
    held = {
        name: msgspec.structs.replace(op.attrs[name], ops=[describe(child) for child in net.ops])
        for name, net in nets.items()
    }
    return replace(op, attrs={**op.attrs, **held}) if held else op


def rewritten(net: NetOp, rewrite: Callable[[Op], Op | NetOp]) -> NetOp:
    """`net` with `rewrite` applied to every op, however deep it is nested or held."""

    def visit(op: Op) -> Op | NetOp:
        held = {name: rewritten(body, rewrite) for name, body in subnets(op).items()}
        return rewrite(with_subnets(op, held))

    return net.map(visit)


def for_evaluation(net: NetOp) -> NetOp:
    """With `is_test` set on each op that has it."""

    def testing(op: Op) -> Op:
        return replace(op, attrs={**op.attrs, "is_test": True}) if "is_test" in op.attrs else op

    return rewritten(net, testing)
