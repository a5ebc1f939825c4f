"""PyTorch's older exporter, which names each node after the layers that it was called in."""

import re
from collections import defaultdict

import onnx

from .record import Record

_FOLDED = "onnx::"


def restore(graph: onnx.GraphProto) -> Record:
    _separate(graph)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    # It has the module's state in initializers alone.
    record = Record(constants={name for node in graph.node for name in node.output})
    readers = defaultdict[str, dict[str, None]](dict)
    for node in graph.node:
        for name in stored.keys() & {*node.input} if (layer := _layer_of(node)) else ():
            readers[name][layer] = None
    for name, tensor in stored.items():
        owner, _, leaf = name.rpartition(".")
        if name.startswith(_FOLDED):
            leaf = "bias" if len(tensor.dims) == 1 else "weight"
            record.origins[name] = [f"{layer}.{leaf}" for layer in readers[name]]
        elif owner and len(readers[name]) > 1:
            others = (layer for layer in readers[name] if not _is_within(layer, owner))
            tied = (f"{layer}.{leaf}" for layer in others)
            record.aliases |= {each: name for each in tied if each not in stored}
    return record


def _separate(graph: onnx.GraphProto) -> None:
    """Give back to each parameter its own initializer.

    The exporter keeps one of those that are equal, as all fresh biases are, and has an Identity
    write each of the others under its name.
    """
    stored, outputs = {t.name: t for t in graph.initializer}, {entry.name for entry in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        is_copy = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if is_copy and node.input[0] in stored:
            (name,) = node.output
            if name not in outputs and not name.startswith("/") and not node.metadata_props:
                graph.initializer.append(stored[node.input[0]])
                graph.initializer[-1].name = name
                del graph.node[position]


def _layer_of(node: onnx.NodeProto) -> str:
    """`blocks.0.fc` for /blocks/blocks.0/fc/Gemm."""
    scopes = node.name.split("/")[1:-1]
    return ".".join(
        scope
        for scope, inner in zip(scopes, [*scopes[1:], ""])
        if not inner.startswith(f"{scope}.")
    )


def _is_within(layer: str, owner: str) -> bool:
    """Scopes leave out containers that are not called, and number a layer's later calls."""
    innermost = layer.rpartition(".")[2]
    return not {innermost, re.sub(r"_\d+$", "", innermost)}.isdisjoint(owner.split("."))
