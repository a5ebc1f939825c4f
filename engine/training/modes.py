"""What a model's layers do only in training, which its file cannot say in ONNX."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec.structs import replace as changed

from ...kernels.registry import standard_name
from ..graph.descriptions import create_op
from ..graph.names import Names
from ..graph.net import NetOp
from ..graph.network import Network
from ..graph.op import Op

if TYPE_CHECKING:
    from ..io.onnx.model import Model


def in_training_mode(network: Network, model: "Model", frozen: Collection[str]) -> Network:
    """A batch norm that takes the batch's statistics overwrites its stored ones, unless `frozen`.

    A model of Paddle's is always saved for inference, and gets those and its dropout back.
    """
    names, overwrites = Names([*network.variables, *network.net.outputs]), dict[str, str]()
    record, saved, latest = model.record, model.stored, dict[str, str]()

    def updating(op: Op) -> Op:
        stored = op.reads[3:] if op.type == "batch_norm" else ()
        if not stored or any(name in frozen or name not in saved for name in stored):
            return op
        if op.attrs["is_test"] and stored[0] not in record.moving_means:
            return op
        op = op.renamed(lambda name: latest.get(name, name), str)  # a layer may be called twice
        mean, variance = (names.fresh(name) for name in stored)
        latest.update(zip(stored, (mean, variance)))
        overwrites.update(zip((mean, variance), stored))
        outputs = {**op.output_slots, "MeanOut": (mean,), "VarianceOut": (variance,)}
        return replace(op, output_slots=outputs, attrs={**op.attrs, "is_test": False})

    def dropping(op: Op) -> Op | NetOp:
        if not (share := record.dropouts.get(op.writes[0])):
            return op
        whole = names.fresh(op.writes[0])
        entry = {"inputs": [whole], "outputs": list(op.writes), "attrs": {"dropout_prob": share}}
        dropout = create_op({"type": standard_name("dropout"), "name": op.name, **entry})
        return NetOp([op.renamed(str, lambda _: whole), dropout]).seal()

    net, variables = network.net.map(lambda op: dropping(updating(op))), dict(network.variables)
    variables |= {name: changed(variables[name], parameter=True) for name in latest}
    return replace(network, net=net, variables=variables, overwrites=overwrites)
