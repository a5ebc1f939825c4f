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

TensorPath = tuple[str, ...]
"""Of a stored tensor: the outputs and the attribute of each node around it, and then its name."""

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
    # paddle2onnx may bring an old onnx with it, which gives bfloat16 as its bits.
    is_known = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16).name == "bfloat16"
    require(is_known or tensor.data_type != TensorProto.BFLOAT16, "bfloat16 needs onnx 1.21")
    require(min(tensor.dims, default=0) >= 0, f"has the shape {list(tensor.dims)}")
    try:
        tensor, folder = _past_links(tensor, path)
        return numpy_helper.to_array(tensor, str(folder))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"its values cannot be read: {first_line(error)}") from None


def are_transposes(a: TensorProto, b: TensorProto, path: Path) -> bool:
    first, second = read_exactly(a, path), read_exactly(b, path).T
    return np.array_equal(first[:1], second[:1]) and np.array_equal(first, second)


def _past_links(tensor: TensorProto, path: Path) -> tuple[TensorProto, Path]:
    """External data must lie in the model's folder, and onnx refuses or follows any link to it.

    But a hub's cache links both the model and its data, so the folder that the model really lies
    in counts too.
    """
    if external_data_helper.uses_external_data(tensor):
        tensor = TensorProto.FromString(tensor.SerializeToString())  # onnx loads the data into it
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            target = (path.parent / entry.value).resolve()
            for folder in path.parent.resolve(), path.resolve().parent:
                if target.is_relative_to(folder) and not Path(entry.value).is_absolute():
                    entry.value = str(target.relative_to(folder))
                    return tensor, folder
            raise ValueError(f"{entry.value!r} lies outside the model's folder")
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


def stored_tensors(
    graph: onnx.GraphProto, within: TensorPath = ()
) -> Iterator[tuple[TensorPath, TensorProto]]:
    """Those that a feed or training can replace: initializers, and the top level's constants."""
    yield from (((*within, tensor.name), tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from stored_tensors(attribute.g, (*within, *node.output, attribute.name))
            elif (node.op_type, attribute.name, len(node.output)) == ("Constant", "value", 1):
                yield from () if within else [((node.output[0],), attribute.t)]


def data_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    tensors = (t for part in (model.graph, *model.functions) for t in all_tensors(part))
    return {path.parent / e.value for t in tensors for e in t.external_data if e.key == "location"}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _texts(message: Message) -> Iterator[str | bytes]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and field.name != "doc_string":
            yield from [value] if isinstance(value, str | bytes) else value
        elif field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                yield from _texts(child)
