"""Rewrites a forward net into fewer, larger ops, before its backward is generated."""

from collections.abc import Collection, Mapping

from ....kernels.spec import Spec
from ..collector import collector_paused
from ..net import NetOp
from ..network import Network
from . import attention, images, linear, norms
from .chains import as_products, fuse_chains
from .flow import Flow
from .layout import join_slices, without_copies, without_repeats

_RULES = (as_products, *norms.RULES, attention.attention, *images.RULES)


@collector_paused()
def fused(
    network: Network, inputs: Mapping[str, Spec], keep: Collection[str], fed: Collection[str]
) -> Network:
    """A network with the same results and gradients, for inputs of these specs.

    The values in `keep` stay, and so do their gradients. Variables that are not `fed`, and get no
    gradient, are taken to hold the value that they state.
    """
    ops = list(network.net.leaves())
    if any(op.is_grad for op in ops):
        return network
    frozen, read = network.frozen, {name for op in ops for name in op.reads}
    constants = {
        name: variable
        for name, variable in network.variables.items()
        if name in frozen and name not in fed
        if variable.value is not None or variable.fill is not None
    }
    ends = (name for name in network.net.outputs if name not in read)
    loss = network.loss and network.tensors[network.loss]
    flow = Flow(ops, inputs, constants, {*keep, *frozen, *ends, *filter(None, [loss])})
    without_copies(flow)
    without_repeats(flow)
    flow.apply(_RULES)
    flow.apply(linear.RULES)  # only now, since it would take the products of an attention
    fuse_chains(flow)
    join_slices(flow)
    if (changed := flow.ops) == ops:
        return network
    net = NetOp(changed).seal()
    return Network(network.source, network.variables, net, loss, tuple(frozen), overwrites={})
