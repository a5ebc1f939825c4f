"""The versions of the standard operators that can be read."""

import onnx
from onnx import version_converter

from ....kernels.errors import InputError, require
from .reader import STANDARD_DOMAINS, all_nodes, first_line

OLDEST, FIRST, LAST = 7, 11, 29
"""One before FIRST is converted. One after LAST may change what an operator means."""
BEFORE_OPSET_11 = "simple"
"""A `nearest_mode` of our own: it rounds down when enlarging, and up when shrinking."""


def opset_of(model: onnx.ModelProto) -> int:
    """That by which its nodes are read, once it is `upgraded`."""
    return max(_stated(model), FIRST)


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset, installed = _stated(model), onnx.defs.onnx_opset_version()
    if opset < FIRST and all(_unchanged(node.op_type, opset) for node in all_nodes(model.graph)):
        return model
    require(
        OLDEST <= opset <= LAST, f"has opset {opset}, but only {OLDEST} to {LAST} are supported"
    )
    require(opset <= installed, f"has opset {opset}, but onnx knows up to {installed}; upgrade it")
    if opset >= FIRST:
        return model
    try:
        converted = version_converter.convert_version(model, FIRST)
    except Exception as error:  # its C++ raises many types
        raise InputError(
            f"has opset {opset}, and cannot be converted: {first_line(error)}"
        ) from None
    _keep_resizing(converted.graph)
    return converted


def _keep_resizing(graph: onnx.GraphProto) -> None:
    """The converter leaves a Resize with the defaults of opset 11, which sample elsewhere."""
    for node in (node for node in all_nodes(graph) if node.op_type == "Resize"):
        modes = [attribute for attribute in node.attribute if attribute.name == "mode"]
        earlier = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": BEFORE_OPSET_11}
        del node.attribute[:]
        node.attribute.extend([*modes, *(onnx.helper.make_attribute(*a) for a in earlier.items())])


def _stated(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    require(versions, "names no opset of the standard ONNX operators")
    return int(versions[0])


def _unchanged(kind: str, opset: int) -> bool:
    """Whether an operator of this old opset still means the same in FIRST."""
    return onnx.defs.has(kind, FIRST) and onnx.defs.get_schema(kind, FIRST).since_version <= opset
