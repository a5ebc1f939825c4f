"""PyTorch's default exporter, which lists the module's state and the call behind each node."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx

from .record import Record, add_copy

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL, _SCOPES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.name_scopes"


class SourceOp(NamedTuple):
    """The operator of PyTorch that a node came from, such as `max.dim`. Empty if not recorded."""

    operator: str = ""
    arguments: tuple[str, ...] = ()


def call_of(node: onnx.NodeProto) -> SourceOp:
    found = re.search(r"torch\.ops\.aten\.([\w.]+)]\(args = \((.*)\), kwargs", _entry(node, _CALL))
    return SourceOp(found[1], tuple(re.findall(r"[%\w.-]+", found[2]))) if found else SourceOp()


def signature_of(model: onnx.ModelProto) -> str:
    return _entry(model.graph, _SIGNATURE)


def restore(graph: onnx.GraphProto, signature: str) -> Record:
    entries = re.findall(r"(\w+): (PARAMETER|BUFFER) target='(.*?)'", signature)
    state = {f"%{placeholder}": name for placeholder, _, name in entries}
    listed = [name for _, kind, name in entries if kind == "PARAMETER"]
    record, read = Record(), set[str]()
    for node in graph.node:
        call = call_of(node)
        meant = [state[argument] for argument in call.arguments if argument in state]
        read.update(meant)
        if "batch_norm" in call.operator and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            record.rescaled += node.input[1:2]
        elif meant:
            _separate(graph, record, node, meant, state.values())

    stored = dict.fromkeys(tensor.name for tensor in graph.initializer)
    for entry in (entry for entry in graph.value_info if entry.name in stored):
        origins = re.findall(r"'(.*?)'", _entry(entry, _FOLDED_FROM))
        if origins := [name for name in origins if name in listed and name != entry.name]:
            record.origins[entry.name] = origins
    # A folded batch norm makes `conv.weight_bias`.
    record.parameters = {*listed, *record.origins, *(f"{name}_bias" for name in listed)}
    # It writes a batch norm for inference, even where the module was in training mode.
    record.moving_means = set(re.findall(r"BUFFER_MUTATION target='(.*?running_mean)'", signature))
    record.frozen = record.copies.keys() - record.parameters

    absent = [name for name in listed if name not in stored]
    folded = {name for origins in record.origins.values() for name in origins}
    record.lost = [name for name in absent if name in read and name not in folded]
    unread = [name for name in absent if name not in read and name not in folded]
    record.aliases = _tied(graph, state, unread)
    record.unplaced = [name for name in unread if name not in record.aliases]
    return record


def _separate(
    graph: onnx.GraphProto,
    record: Record,
    node: onnx.NodeProto,
    meant: list[str],
    state: Iterable[str],
) -> None:
    """The optimiser keeps one of the tensors that are equal, but each call still names its own."""
    stored = {tensor.name for tensor in graph.initializer}
    places = [k for k, name in enumerate(node.input) if name in stored and name in state]
    if len(places) == 1 < len(meant):  # the product or the sum of a linear layer
        meant = [name for name in meant if _leaf(name) == _leaf(node.input[places[0]])]
    for place, name in zip(places, meant) if len(places) == len(meant) else ():
        if name not in stored:
            add_copy(graph, record, node.input[place], name)
            stored.add(name)
        if name in record.copies:
            node.input[place] = name


def _tied(graph: onnx.GraphProto, state: Mapping[str, str], unread: list[str]) -> dict[str, str]:
    """A layer that reads another's parameter, and never its own of that kind, has the two tied."""
    aliases: dict[str, str] = {}
    for node in graph.node if unread else ():
        *_, layer, _ = "", "", *re.findall(r"'(.*?)'", _entry(node, _SCOPES))
        own = [name for name in unread if _owner(name) == layer]
        read = (state[argument] for argument in call_of(node).arguments if argument in state)
        for name in (name for name in read if _owner(name) != layer):
            alike = [each for each in own if _leaf(each) == _leaf(name)] or own
            aliases |= {alike[0]: name} if len(alike) == 1 else {}
    return aliases


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _entry(holder: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    return next((entry.value for entry in holder.metadata_props if entry.key == key), "")
