"""What a model file holds, as plain Python and NumPy values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from onnx.checker import ValidationError

from ....kernels.arrays import Array
from ....kernels.errors import InputError, require

FIRST_OPSET, LAST_OPSET = 11, 29
"""A later opset may change what an operator means, so it is refused until it has been read."""
STANDARD_DOMAINS = ("", "ai.onnx")
_TYPES = "FLOAT DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32"
_DTYPES = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in map(TensorProto.DataType.Value, _TYPES.split())
}
HALVES = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
"""They are widened to float32."""
_DTYPES |= dict.fromkeys(HALVES, np.dtype("float32"))


def read_model(path: Path) -> onnx.ModelProto:
    """External data stays on disk until a tensor is read."""
    require(path.is_file(), "is not a file")
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except DecodeError:
        raise InputError("is not an ONNX model, or is cut short") from None
    require(model.graph.output, "is not an ONNX model with outputs")
    require(all(isinstance(t, str) for t in _texts(model)), "is corrupt: a name is not UTF-8")
    return model


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    require(versions, "names no opset of the standard ONNX operators")
    opset, installed = versions[0], onnx.defs.onnx_opset_version()
    if opset < FIRST_OPSET and all(_unchanged(n.op_type, opset) for n in all_nodes(model.graph)):
        return FIRST_OPSET
    require(
        FIRST_OPSET <= opset <= LAST_OPSET,
        f"has opset {opset}, but only {FIRST_OPSET} to {LAST_OPSET} are supported; "
        "onnx.version_converter can convert it",
    )
    require(opset <= installed, f"has opset {opset}, but onnx knows up to {installed}; upgrade it")
    return int(opset)


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise InputError(f"the type {names.get(code, code)} is not supported")
    return _DTYPES[code]


def read_tensor(tensor: TensorProto, path: Path) -> Array:
    """Of the model at `path`, and widened if it is of half precision."""
    dtype = dtype_of(tensor.data_type)
    return read_exactly(tensor, path).astype(dtype, copy=False)


def read_exactly(tensor: TensorProto, path: Path) -> Array:
    require(min(tensor.dims, default=0) >= 0, f"has the shape {list(tensor.dims)}")
    try:
        tensor, folder = _past_links(tensor, path)
        return numpy_helper.to_array(tensor, str(folder))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"its values cannot be read: {first_line(error)}") from None


def _past_links(tensor: TensorProto, path: Path) -> tuple[TensorProto, Path]:
    """onnx refuses external data that lies outside the model's folder, or behind a link.

    But a hub's cache links both the model and its data, so the folder that the model really lies
    in counts too.
    """
    if external_data_helper.uses_external_data(tensor):
        tensor = TensorProto.FromString(tensor.SerializeToString())  # onnx loads the data into it
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            target = (path.parent / entry.value).resolve()
            for folder in path.parent.resolve(), path.resolve().parent:
                if (path.parent / entry.value).is_symlink() and target.is_relative_to(folder):
                    entry.value = str(target.relative_to(folder))
                    return tensor, folder
    return tensor, path.parent


def read_attribute(attribute: onnx.AttributeProto, path: Path) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return read_tensor(value, path)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Those that have no initializer."""
    initialized = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in initialized]


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def all_tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[TensorProto]:
    """Those that it stores: its initializers, and those in attributes and in subgraphs."""
    yield from getattr(graph, "initializer", ())
    for attribute in (attribute for node in all_nodes(graph) for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        yield from attribute.g.initializer


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _unchanged(kind: str, opset: int) -> bool:
    """Whether an operator of this old opset still means the same in FIRST_OPSET."""
    defs = onnx.defs
    return defs.has(kind, FIRST_OPSET) and defs.get_schema(kind, FIRST_OPSET).since_version <= opset


def _texts(message: Message) -> Iterator[str | bytes]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and field.name != "doc_string":
            yield from [value] if isinstance(value, str | bytes) else value
        elif field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                yield from _texts(child)
