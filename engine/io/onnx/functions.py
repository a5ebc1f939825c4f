"""Replaces the calls of a model's own functions with their bodies."""

import copy
from collections.abc import Sequence

import onnx
from onnx import inliner
from onnx.checker import MAXIMUM_PROTOBUF, ValidationError

from ....kernels.errors import InputError, require
from ...graph.limits import MAX_DEPTH, MAX_OPS
from .plugins import PLUGIN_CONVERTERS
from .reader import all_nodes, first_line

_FunctionKey = tuple[str, str, str]


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function that a plugin converts stays a node.

    onnx drops the defaults of a function's attributes. So each call is given them first, and the
    functions that no other calls are inlined, until none is left.
    """
    model = copy.deepcopy(model) if model.functions else model
    while True:
        own = [f for f in model.functions if (f.domain, f.name) not in PLUGIN_CONVERTERS]
        _require_within_limits(model.graph, own)
        _give_defaults(model)
        if not own:
            return model
        called = {(node.domain, node.op_type) for function in own for node in all_nodes(function)}
        outermost = {(function.domain, function.name) for function in own} - called
        require(outermost, "its functions cannot be inlined: one calls itself")
        rest = [f for f in model.functions if (f.domain, f.name) not in outermost]
        del model.functions[:]
        model.functions.extend(f for f in own if (f.domain, f.name) in outermost)
        try:
            model = inliner.inline_local_functions(model)
        except (ValidationError, RuntimeError) as error:
            raise InputError(f"its functions cannot be inlined: {first_line(error)}") from None
        del model.functions[:]
        model.functions.extend(rest)


def _require_within_limits(graph: onnx.GraphProto, functions: Sequence[onnx.FunctionProto]) -> None:
    """Counts what inlining would give, and visits each function once."""
    bodies = {(f.domain, f.name, f.overload): f for f in functions}
    sizes: dict[_FunctionKey, tuple[int, int]] = {}

    def size(
        body: onnx.GraphProto | onnx.FunctionProto, callers: list[_FunctionKey]
    ) -> tuple[int, int]:
        """The nodes, and the bytes that calls add."""
        require(len(callers) <= MAX_DEPTH, f"its functions may be nested at most {MAX_DEPTH} deep")
        nodes, added = 0, body.ByteSize() if callers else 0
        for node in all_nodes(body):
            key = node.domain, node.op_type, node.overload
            require(key not in callers, "its functions cannot be inlined: one calls itself")
            if key in bodies and key not in sizes:
                sizes[key] = size(bodies[key], [*callers, key])
            inner, weight = sizes.get(key, (1, 0))
            nodes, added = nodes + max(inner, 1), added + weight
        return nodes, added

    nodes, added = size(graph, [])
    inlining = ", once its functions are inlined" if functions else ""
    require(nodes <= MAX_OPS, f"has {nodes:,} nodes{inlining}; at most {MAX_OPS:,} are allowed")
    require(added <= MAXIMUM_PROTOBUF, f"takes over 2 GiB{inlining}")


def _give_defaults(model: onnx.ModelProto) -> None:
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in all_nodes(model.graph) if defaults else ():
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in missing if attribute.name not in given)
