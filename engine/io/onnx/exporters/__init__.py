"""What each exporter leaves in a file of the module that it exported, beside the graph itself."""

from collections.abc import Collection
from pathlib import Path

import onnx

from .. import reader
from . import dynamo, paddle, torchscript
from .record import Record, add_copy

__all__ = ["Record", "paddle", "restore"]
_LAYERS = "Conv", "ConvTranspose", "Gemm", "LayerNormalization", "InstanceNormalization"


def restore(model: onnx.ModelProto, path: Path, apart: Collection[str]) -> Record:
    """Undo in `model` what its exporter merged or copied, and say what its tensors were."""
    if signature := dynamo.signature_of(model):
        record = dynamo.restore(model.graph, signature)
    elif model.producer_name == "pytorch":
        record = torchscript.restore(model.graph)
    elif paddle.is_from_paddle(model.graph):
        record = paddle.restore(model.graph, path)
    else:
        record = Record()
    _tie_transposes(model.graph, path, record, apart)
    _separate_statistics(model.graph, record)
    return record


def _tie_transposes(
    graph: onnx.GraphProto, path: Path, record: Record, apart: Collection[str]
) -> None:
    """PyTorch's exporters store a head that is tied to an embedding as a transposed copy of it."""
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather" and node.input}
    for name in sorted(record.origins.keys() & matrices.keys() - {*apart}):
        copy, origins = matrices[name], record.origins[name]
        twins = origins if record.parameters is not None else sorted(tables)
        for twin in (matrices[each] for each in twins if each in matrices and each != name):
            if twin.dims == copy.dims[::-1] and reader.are_transposes(twin, copy, path):
                graph.initializer.remove(copy)
                for entry in [entry for entry in graph.input if entry.name == name]:
                    graph.input.remove(entry)
                graph.node.insert(0, onnx.helper.make_node("Transpose", [twin.name], [name]))
                del record.origins[name]
                record.aliases |= {each: twin.name for each in origins if each not in matrices}
                break


def _separate_statistics(graph: onnx.GraphProto, record: Record) -> None:
    """A fresh running mean equals a fresh bias, and must not follow it if the two were merged."""
    stored = {tensor.name for tensor in graph.initializer}
    norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    weights = {name for node in norms for name in node.input[1:3]}
    weights |= {name for node in graph.node if node.op_type in _LAYERS for name in node.input[1:]}
    for node in norms:
        for position, name in list(enumerate(node.input))[3:]:
            if name in stored and name in weights and node.output:
                node.input[position] = f"{node.output[0]}@statistics{position - 3}"
                add_copy(graph, record, name, node.input[position])
