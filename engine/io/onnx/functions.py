"""Replaces the calls of a model's own functions with their bodies."""

import onnx
from onnx import inliner
from onnx.checker import ValidationError

from ....kernels.errors import InputError, require
from .plugins import PLUGIN_CONVERTERS
from .reader import all_nodes, first_line


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function that a plugin converts stays a node.

    onnx drops the defaults of a function's attributes. So each call is given them first, and the
    functions that no other calls are inlined, until none is left.
    """
    while True:
        own = [f for f in model.functions if (f.domain, f.name) not in PLUGIN_CONVERTERS]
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


def _give_defaults(model: onnx.ModelProto) -> None:
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in all_nodes(model.graph) if defaults else ():
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in missing if attribute.name not in given)
