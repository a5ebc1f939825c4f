"""A product with a matrix of weights, which may be transposed first, and its bias."""

from ..op import Op
from .flow import Flow, both_ways


def transposed_weights(flow: Flow, op: Op) -> str | None:
    """Their gradient then has their own layout."""
    transpose = flow.source(op.reads[1], "transpose") if flow.kind(op) == "matmul" else None
    if not transpose or transpose.attrs["axes"] not in (None, [1, 0]):
        return None
    return flow.add("linear", op.reads[0], transpose.reads[0], transposed=True)


def bias(flow: Flow, op: Op) -> str | None:
    for name, term in both_ways(op) if flow.kind(op) == "elementwise_add" else ():
        product = flow.source(name, "matmul", "linear")
        if product and len(product.reads) == 2 and flow.specs[term].ndim == 1 and term != name:
            return flow.add("linear", *product.reads, term, **product.attrs)
    return None


RULES = transposed_weights, bias
