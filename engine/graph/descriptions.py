"""Ops from their descriptions, as a network file has them, and back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ...kernels import registry
from ...kernels.attributes import checked_attributes, convert
from ...kernels.declaration import GRAD, Composite, Operator
from ...kernels.errors import InputError, Problems, located, require, unknown, user_code
from ...kernels.variable import name_seed
from .arguments import read_arguments
from .limits import MAX_DEPTH, holds_backward
from .names import Names
from .net import NetOp
from .op import Arguments, Op, as_declared, label

Description = Mapping[str, Any]


class OpEntry(msgspec.Struct):
    type: str
    inputs: Any
    outputs: Any
    attrs: dict[str, Any] = {}
    name: str = ""


class NetEntry(msgspec.Struct):
    type: str
    ops: list[Any]
    name: str = ""


def read_entry(entry: Any, struct: Any) -> Any:
    """A JSON object as `struct`, with every misspelt key reported."""
    entry, keys = convert(entry, dict[str, Any]), struct.__struct_encode_fields__
    if strays := [unknown("key", key, keys) for key in entry if key not in keys]:
        raise InputError(*strays)
    return convert(entry, struct)


def create_op(description: Description) -> Op | NetOp:
    """The op that a file would describe like this. A net or a composite gives a sealed NetOp."""
    return _create(description, "", 0)


def create_net(descriptions: list[Any]) -> NetOp:
    depth = -MAX_DEPTH if holds_backward(descriptions) else 0
    return _create_net(NetEntry("net", descriptions), "ops", depth)


def describe(op: Op | NetOp) -> dict[str, Any]:
    """A description that `create_op` reads. Composites stay expanded."""
    description: dict[str, Any]
    if isinstance(op, NetOp):
        name = op.name or ("" if op.type == "net" else op.type)
        description = {"type": "net", "name": name, "ops": [describe(child) for child in op.ops]}
    else:
        declared = op.operator.attributes
        description = {
            "type": registry.name_of(op.operator),
            "name": op.name,
            "inputs": {slot: op.input(slot) for slot, names in op.input_slots.items() if names},
            "outputs": {slot: op.output(slot) for slot, names in op.output_slots.items() if names},
            "attrs": {
                key: value for key, value in op.attrs.items() if value != declared[key].default
            },
        }
    return {
        key: value for key, value in description.items() if value or key not in ("name", "attrs")
    }


def _create(description: Any, place: str, depth: int) -> Op | NetOp:
    is_net = isinstance(description, Mapping) and description.get("type") == "net"
    with located(place or "op"):
        require(depth <= MAX_DEPTH or not is_net, f"nets may be nested at most {MAX_DEPTH} deep")
        entry = read_entry(description, NetEntry if is_net else OpEntry)
        declared = None if is_net else registry.find(entry.type)
    if declared is None:
        return _create_net(entry, f"{place}.ops".lstrip("."), depth)

    where = label(place, entry.type, entry.name)
    inputs, outputs, attrs = _read_parts(declared, entry, where)
    if isinstance(declared, Operator):
        return _complete(declared, inputs, outputs, attrs, entry.name, place)
    arguments = {**inputs, **outputs}
    net = _expand(declared, arguments, attrs, where, depth)
    return NetOp(net.ops, name=entry.name, type=declared.type).seal()


def _expand(
    composite: Composite, arguments: Arguments, attrs: dict[str, Any], where: str, depth: int
) -> NetOp:
    """The composite's ops. Whatever else than its outputs they write is a temporary."""

    def expand(alias: Mapping[str, str]) -> NetOp:
        names = [
            as_declared(slot, [alias.get(name, name) for name in arguments[slot.name]])
            for slot in composite.inputs + composite.outputs
        ]
        with located(where), user_code(where):
            expansion = composite.plain(names, attrs)
        return NetOp([_create(child, f"{where} →", depth + 1) for child in expansion]).seal()

    inputs = dict.fromkeys(name for slot in composite.inputs for name in arguments[slot.name])
    outputs = {name for slot in composite.outputs for name in arguments[slot.name]}
    net = expand({})
    own = [name for name in net.outputs if name not in outputs]
    if clashes := [name for name in own if name in inputs]:
        # An input has a temporary's name. Expanded under an alias, the two can then trade names.
        names = Names([*inputs, *net.outputs])
        alias = {name: names.fresh(name) for name in clashes}
        trade = alias | {other: name for name, other in alias.items()}

        def traded(name: str) -> str:
            return trade.get(name, name)

        net = expand(alias).map(lambda op: op.renamed(traded, traded))
        own = [name for name in net.outputs if name not in outputs and name not in inputs]
    temporaries = frozenset(own)
    return net.map(lambda op: replace(op, temporaries=temporaries & {*op.reads, *op.writes}))


def _create_net(entry: NetEntry, prefix: str, depth: int) -> NetOp:
    net, problems = NetOp(name=entry.name), Problems()
    for index, child in enumerate(entry.ops):
        with problems.at():
            net.append(_create(child, f"{prefix}[{index}]", depth + 1))
    problems.raise_any()
    return net.seal()


def _read_parts(
    declared: Operator | Composite, entry: OpEntry, where: str
) -> tuple[Arguments, Arguments, dict[str, Any]]:
    is_grad = isinstance(declared, Operator) and declared.forward is not None
    attrs, problems = dict(entry.attrs), Problems()
    with problems.at(where):
        offsets = attrs.pop("input_format", None)
        inputs = read_arguments("input", declared.inputs, entry.inputs, offsets, of_grad_op=is_grad)
    with problems.at(where):
        offsets = attrs.pop("output_format", None)
        outputs = read_arguments(
            "output", declared.outputs, entry.outputs, offsets, of_grad_op=is_grad
        )
        require(any(outputs.values()), "has no output")
    with problems.at(where):
        attrs = checked_attributes(declared.attributes, attrs)
    problems.raise_any()
    return inputs, outputs, attrs


def _complete(
    operator: Operator,
    inputs: Arguments,
    outputs: Arguments,
    attrs: dict[str, Any],
    name: str,
    place: str,
) -> Op:
    """Fill in what a description may leave out but the grad op must share."""
    first = next(names[0] for names in outputs.values() if names)
    names = Names(name for names in (*inputs.values(), *outputs.values()) for name in names)
    kept = {
        slot.name: (names.fresh(f"{first}@{slot.name}"),)
        for slot in operator.outputs
        if slot.grad_needs in ("value", "shape") and not outputs[slot.name]
    }
    temporaries = frozenset(name for (name,) in kept.values())
    op = Op(operator, inputs, {**outputs, **kept}, attrs, name, place, temporaries=temporaries)
    if attrs.get("seed", 0) is None:
        seed = name_seed(_first_result(op) if op.is_grad else first) >> 1
        op = replace(op, attrs={**attrs, "seed": seed}, seed_is_implied=True)
    if len(set(op.writes)) < len(op.writes):
        raise InputError(f"{op}: writes {Counter(op.writes).most_common(1)[0][0]!r} twice")
    return op


def _first_result(grad: Op) -> str:
    """The forward op's first output, so that a grad op which is written out draws as it did."""
    gradients = (name for slot, name in grad.input_entries() if slot.name.endswith(GRAD))
    return next(gradients, "").removesuffix(GRAD)
