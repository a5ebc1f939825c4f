"""The variables that some results need, and which of those may be drawn."""

from collections.abc import Collection
from dataclasses import replace

from ...kernels.errors import InputError
from ..graph.net import NetOp
from ..graph.network import Network
from ..graph.op import Op
from .feed import listed


def unfed_and_idle(network: Network, results: Collection[str], fed: Collection[str]) -> set[str]:
    """The variables with no value, on which neither the results nor their shapes depend."""
    needed = set(results)
    for op in reversed(list(network.net.leaves())):
        needed.update(() if needed.isdisjoint(op.writes) else op.reads)
    return {name for name in _unfed(network, fed) if name not in needed}


def without_readers(network: Network, names: Collection[str]) -> Network:
    """Less the ops that depend on these variables."""
    missing = set(names)

    def kept(op: Op) -> Op | NetOp:
        if missing.isdisjoint(op.reads):
            return op
        missing.update(op.writes)
        return NetOp().seal()

    net = network.net.map(kept) if names else network.net
    if len(missing) == len(names):
        return network
    loss = None if network.tensors.get(network.loss or "") in missing else network.loss
    return replace(network, net=net, loss=loss)


def drawn_notes(network: Network, fed: Collection[str], idle: Collection[str] = ()) -> list[str]:
    """Beside a real input, no other is made up. A parameter may be, and is then named."""
    inputs = network.inputs
    drawn = [name for name in _unfed(network, fed) if name not in idle]
    real = [repr(name) for name in inputs if name in fed]
    if real and (missing := [repr(name) for name in drawn if name in inputs]):
        raise InputError(
            f"{network.source}: needs a value for {listed(missing)} beside the fed {listed(real)}"
        )
    parameters = [repr(name) for name in drawn if name not in inputs]
    if not (parameters and network.variables.keys() & fed):
        return []
    return [f"{network.source}: parameters that are not fed are drawn: {listed(parameters)}"]


def _unfed(network: Network, fed: Collection[str]) -> list[str]:
    return [
        name
        for name, v in network.variables.items()
        if name not in fed and v.value is None and v.fill is None
    ]
