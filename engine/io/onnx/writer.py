"""Saves a model with other weights, and all else as it was."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ....kernels.arrays import Array, to_host
from ....kernels.errors import located, require
from ..files import replacing
from . import reader
from .parameters import untie

_MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 26)
"""Of the tensors in one file. Protobuf's limit is for the graph too."""
_LEAST_EXTERNAL = 1 << 10


class Writer:
    """It reads all that it needs at once, so the original may be gone by the time it saves."""

    def __init__(self, source: Path) -> None:
        with located(source):
            self._model = model = reader.read_model(source)
            untie(model)
            self._tensors = [
                t for part in (model.graph, *model.functions) for t in reader.all_tensors(part)
            ]
            for tensor in filter(external_data_helper.uses_external_data, self._tensors):
                _fill(tensor, reader.read_exactly(tensor, source))

    def save(self, path: Path, weights: Mapping[str, Array]) -> None:
        """Each keeps the type that it had. A model too large for one file gets NAME.data too."""
        for name, tensor in self._stored():
            if name in weights and tuple(tensor.dims) == weights[name].shape:
                with np.errstate(all="ignore"):
                    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    narrowed = (value := to_host(weights[name])).astype(dtype)
                fits = np.array_equal(np.isfinite(narrowed), np.isfinite(value))
                require(fits, f"{path}: {name!r} has grown beyond {dtype.name}; save it as .npz")
                _fill(tensor, narrowed)
        with replacing(path) as file:
            if sum(len(tensor.raw_data) for tensor in self._tensors) > _MOST_BYTES:
                self._move_data(path.with_name(f"{path.name}.data"))
            file.write(self._model.SerializeToString())

    def _stored(self) -> list[tuple[str, TensorProto]]:
        graph = self._model.graph
        graphs = [graph, *(a.g for node in reader.all_nodes(graph) for a in node.attribute)]
        stored = [(tensor.name, tensor) for each in graphs for tensor in each.initializer]
        constants = (node for node in graph.node if node.op_type == "Constant")
        return stored + [
            (node.output[0], a.t) for node in constants for a in node.attribute if a.name == "value"
        ]

    def _move_data(self, path: Path) -> None:
        with replacing(path) as file:
            for tensor in self._tensors:
                if len(data := tensor.raw_data) >= _LEAST_EXTERNAL:
                    external_data_helper.set_external_data(
                        tensor, path.name, file.tell(), len(data)
                    )
                    file.write(data)
                    tensor.ClearField("raw_data")


def _fill(tensor: TensorProto, values: Array) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
