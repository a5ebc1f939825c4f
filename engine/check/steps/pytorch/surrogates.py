"""Recognising a forward that is piecewise constant, such as a spike or a quantiser."""

from ...replay.tape import AtenOp, Buffer, KernelLaunch, TapeEntry, View
from ...replay.torch_record import STEPS, aten
from .graph import Graph
from .record import Node

_STATISTICS = {
    *(aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.median),
    *(aten.mean, aten.sum, aten.std, aten.var, aten.linalg_vector_norm),
}
"""A quantiser may take its scale from its input."""
_BLIND = {
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
}


def is_piecewise_constant(graph: Graph, call: Node) -> bool:
    """In some input: it reaches each output that got a dy, and only by way of a step."""
    outputs = [call.outputs[flow.slot].view for flow in graph.dys(call)]
    entries = graph.inside(call)
    moved = {flow.slot for flow in graph.dxs(call)} & call.inputs.keys()
    return any(_is_stepped(call.inputs[slot].view, entries, outputs) for slot in moved)


def has_a_step(graph: Graph, call: Node) -> bool:
    """Or a kernel, which may hold one, on what comes from its inputs."""
    reached = {call.inputs[slot].view.buffer for slot in call.wanted if slot in call.inputs}
    for entry in graph.inside(call):
        if any(view.buffer in reached for view in entry.reads):
            if isinstance(entry, KernelLaunch) or _is_step(entry):
                return True
            reached.update(view.buffer for view in entry.writes)
    return False


def _is_stepped(x: View, entries: list[TapeEntry], outputs: list[View]) -> bool:
    smooth, stepped = {x.buffer}, set[Buffer]()
    is_elementwise = all(y.shape == x.shape for y in outputs)
    for entry in entries:
        reads, writes = ({view.buffer for view in views} for views in (entry.reads, entry.writes))
        kind = entry.overload.overloadpacket if isinstance(entry, AtenOp) else None
        is_statistic = is_elementwise and kind in _STATISTICS
        if kind in _BLIND:
            continue
        if reads & stepped or (reads & smooth and _is_step(entry)):
            stepped |= writes
        if _is_step(entry):
            smooth -= writes
        elif reads & smooth and not is_statistic:
            smooth |= writes
    return all(y.buffer in stepped - smooth for y in outputs)


def _is_step(entry: TapeEntry) -> bool:
    if not (isinstance(entry, AtenOp) and entry.writes):
        return False
    is_quantiser = "fake_quantize" in entry.overload.name()
    is_discrete = not entry.writes[0].buffer.dtype.is_floating_point
    return entry.overload.overloadpacket in STEPS or is_quantiser or is_discrete
