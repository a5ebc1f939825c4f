"""Saves a model as it is evaluated: with other weights, and in inference mode."""

import copy
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ....kernels.arrays import Array, to_host
from ....kernels.errors import located, require
from ..files import replacing
from . import reader
from .reader import TensorPath

_MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 26)
"""Of the tensors in one file. Protobuf's limit is for the graph too."""
_LEAST_EXTERNAL = 1 << 10


class ModelWriter:
    """It reads all that it needs at once, so the original may be gone by the time it saves."""

    def __init__(
        self,
        model: onnx.ModelProto,
        source: Path,
        names: Mapping[TensorPath, str],
        new: Collection[str],
    ) -> None:
        """`names` are those of the stored tensors as variables. `save` must get the `new` ones."""
        self._model, self._names = model, names
        stored = reader.stored_tensors(model.graph)
        replaced = {_address(tensor) for place, tensor in stored if names.get(place) in new}
        with located(source):
            self._external = {
                _address(tensor): reader.read_exactly(tensor, source)
                for tensor in filter(external_data_helper.uses_external_data, _tensors(model))
                if _address(tensor) not in replaced
            }

    def save(self, path: Path, weights: Mapping[str, Array]) -> None:
        """Each keeps the type that it had. A model too large for one file gets NAME.data too."""
        model = copy.deepcopy(self._model)
        for part in model.graph, *model.functions:
            _for_inference(part)
        for place, tensor in reader.stored_tensors(model.graph):
            if (name := self._names.get(place, "")) in weights:
                with np.errstate(all="ignore"):
                    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    narrowed = (value := to_host(weights[name])).astype(dtype)
                fits = np.array_equal(np.isfinite(narrowed), np.isfinite(value))
                require(fits, f"{path}: {name!r} has grown beyond {dtype.name}; save it as .npz")
                _fill(tensor, narrowed)
        tensors = _tensors(model)
        for tensor in filter(external_data_helper.uses_external_data, tensors):
            _fill(tensor, self._external[_address(tensor)])
        with replacing(path) as file:
            if sum(len(tensor.raw_data) for tensor in tensors) > _MOST_BYTES:
                _move_data(tensors, path.with_name(f"{path.name}.data"))
            file.write(model.SerializeToString())


def _tensors(model: onnx.ModelProto) -> list[TensorProto]:
    return [t for part in (model.graph, *model.functions) for t in reader.all_tensors(part)]


def _address(tensor: TensorProto) -> tuple[object, ...]:
    """What tells external tensors apart."""
    entries = ((entry.key, entry.value) for entry in tensor.external_data)
    return tensor.name, tensor.data_type, *tensor.dims, *entries


def _move_data(tensors: list[TensorProto], path: Path) -> None:
    with replacing(path) as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) >= _LEAST_EXTERNAL:
                external_data_helper.set_external_data(tensor, path.name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")


def _fill(tensor: TensorProto, values: Array) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _for_inference(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """As it is evaluated: nothing is dropped, and a batch norm takes its stored statistics."""
    read = {name for node in reader.all_nodes(graph) for name in node.input}
    read.update(getattr(entry, "name", entry) for entry in graph.output)
    for position, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            _for_inference(attribute.g)
        is_standard = node.domain in reader.STANDARD_DOMAINS
        if is_standard and node.op_type == "Dropout":
            del node.input[2:]
        elif is_standard and node.op_type == "BatchNormalization":
            for mode in [each for each in node.attribute if each.name == "training_mode"]:
                node.attribute.remove(mode)
            statistics = list(zip(node.input[3:], node.output[1:]))
            del node.output[1:]
            for stored, name in (pair for pair in statistics if pair[1] and pair[1] in read):
                graph.node.insert(position + 1, helper.make_node("Identity", [stored], [name]))
