"""Normalisations and softmax, where a model spells them out.

The rules build on one another: a layer norm is the RMS norm of centred values, and each then takes
in the scale and the bias that follow it.
"""

from collections.abc import Iterator

from ..op import Op
from .constants import number
from .flow import Flow, both_ways


def _first_axis(flow: Flow, reduction: Op) -> int | None:
    """Of a reduction over all axes from one on, whose result broadcasts back."""
    spec, axes = flow.specs[reduction.reads[0]], reduction.attrs["axes"]
    reduced = sorted(range(spec.ndim) if axes is None else spec.axes(axes))
    is_trailing = reduced and reduced == list(range(reduced[0], spec.ndim))
    return reduced[0] - spec.ndim if is_trailing and reduction.attrs["keep_dims"] else None


def _over_roots(flow: Flow, op: Op) -> Iterator[tuple[str, str]]:
    """Each x and r for which `op` gives x / √r."""
    if flow.kind(op) == "elementwise_div" and (root := flow.source(op.reads[1], "sqrt")):
        yield op.reads[0], root.reads[0]
    for x, factor in both_ways(op) if flow.kind(op) == "elementwise_mul" else ():
        if (power := flow.source(factor, "elementwise_pow")) and number(
            flow, power.reads[1]
        ) == -0.5:
            yield x, power.reads[0]
        if inverse := flow.source(factor, "elementwise_div"):
            yield from ((x, r) for one, r in _over_roots(flow, inverse) if number(flow, one) == 1)


def rms_norm(flow: Flow, op: Op) -> str | None:
    for x, radicand in _over_roots(flow, op):
        shifted = flow.source(radicand, "elementwise_add")
        for mean, term in both_ways(shifted) if shifted else ():
            reduction, epsilon = flow.source(mean, "reduce_mean"), number(flow, term)
            square = reduction and flow.source(reduction.reads[0], "elementwise_mul")
            if reduction and square and square.reads == (x, x) and epsilon is not None:
                axis = _first_axis(flow, reduction)
                return (
                    flow.add("rms_norm", x, begin_norm_axis=axis, epsilon=epsilon) if axis else None
                )
    return None


def _shifted_by(flow: Flow, name: str, kind: str) -> tuple[str, int | None]:
    """x and the first axis, if `name` is x less this kind of reduction of it."""
    difference = flow.source(name, "elementwise_sub")
    reduction = difference and flow.source(difference.reads[1], kind)
    if difference and reduction and reduction.reads[0] == difference.reads[0]:
        return difference.reads[0], _first_axis(flow, reduction)
    return name, None


def layer_norm(flow: Flow, op: Op) -> str | None:
    if flow.kind(op) != "rms_norm":
        return None
    x, axis = _shifted_by(flow, op.reads[0], "reduce_mean")
    is_centred = axis == op.attrs["begin_norm_axis"]
    return flow.add("layer_norm", x, op.input("Scale"), **op.attrs) if is_centred else None


def affine(flow: Flow, op: Op) -> str | None:
    kind = flow.kind(op)
    for normal, weight in both_ways(op) if kind in ("elementwise_mul", "elementwise_add") else ():
        norm = flow.source(normal, "layer_norm", "rms_norm")
        if not norm or weight == normal or norm.input_slots.get("Bias"):
            continue
        x, scale = norm.input("X"), norm.input("Scale")
        if kind == "elementwise_mul" and not scale:
            return flow.add(flow.kind(norm), x, weight, **norm.attrs)
        if kind == "elementwise_add" and flow.kind(norm) == "layer_norm":
            return flow.add("layer_norm", x, scale, weight, **norm.attrs)
    return None


def softmax(flow: Flow, op: Op) -> str | None:
    if flow.kind(op) != "elementwise_div":
        return None
    exponential = flow.source(op.reads[0], "exp", readers=2)
    total = flow.source(op.reads[1], "reduce_sum")
    if not (exponential and total and total.reads[0] == op.reads[0]):
        return None
    x, axis = _shifted_by(flow, exponential.reads[0], "reduce_max")
    return flow.add("softmax", x) if axis == _first_axis(flow, total) == -1 else None


def unshifted_softmax(flow: Flow, op: Op) -> str | None:
    """It takes the maximum off by itself."""
    x, axis = (
        _shifted_by(flow, op.reads[0], "reduce_max") if flow.kind(op) == "softmax" else ("", None)
    )
    return flow.add("softmax", x) if axis == -1 else None


def cross_entropy(flow: Flow, op: Op) -> str | None:
    """Of the log-probabilities only one a row is read, so the rest need no memory."""
    picks = flow.kind(op) == "gather_elements"
    logarithm = flow.source(op.reads[0], "log_softmax") if picks else None
    index = flow.specs[op.reads[-1]]
    if not logarithm or index.axis(op.attrs["axis"]) != index.ndim - 1 or index.shape[-1] != 1:
        return None
    rows = flow.add("reshape", logarithm.reads[0], shape=[index.size, -1])
    labels = flow.add("reshape", op.reads[1], shape=[index.size])
    losses = flow.add("softmax_with_cross_entropy", rows, labels)
    return flow.add("reshape", flow.add("scale", losses, scale=-1.0), shape=list(index.shape))


RULES = rms_norm, layer_norm, affine, softmax, unshifted_softmax, cross_entropy
