"""What follows a convolution."""

from ....kernels.ops.chain import ACTIVATIONS
from ..op import Op
from .flow import Flow


def folded_batch_norm(flow: Flow, op: Op) -> str | None:
    """With stored statistics, it can scale the filters, if they are smaller than the images."""
    is_frozen = flow.kind(op) == "batch_norm" and op.attrs["is_test"] and op.input("Mean")
    conv = flow.source(op.reads[0], "conv2d") if is_frozen and op.output("Out") else None
    if not conv or flow.specs[conv.input("Filter")].size > flow.specs[op.reads[0]].size:
        return None
    inputs = conv.input("Filter"), *op.reads[1:], conv.input("Bias")
    filters, bias = flow.add_many("fold_batch_norm", inputs, op.attrs, 2)
    return flow.add("conv2d", conv.input("X"), filters, bias, **conv.attrs)


def bias_apart(flow: Flow, op: Op) -> str | None:
    """So that one loop adds it and applies the activation, and one loop sums its gradient."""
    if flow.kind(op) != "conv2d" or not op.input("Bias"):
        return None
    if [
        flow.kind(each) in (*ACTIVATIONS, "elementwise_add") for each in flow.readers[op.writes[0]]
    ] != [True]:
        return None
    product = flow.add("conv2d", op.input("X"), op.input("Filter"), **op.attrs)
    return flow.add(
        "elementwise_add", product, flow.add("reshape", op.input("Bias"), shape=[-1, 1, 1])
    )


RULES = folded_batch_norm, bias_apart
