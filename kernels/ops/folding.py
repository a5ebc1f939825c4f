"""A batch norm with stored statistics, moved into the convolution before it."""

from .. import Array, Sample, Slot, Spec, operator, require, uniform
from ..attributes import NonNegative


@operator(
    [
        "Filter",
        "Scale",
        Slot("Shift", grad_needs="nothing"),
        Slot("Mean", differentiable=False),
        Slot("Variance", differentiable=False),
        Slot("Bias", optional=True),
    ],
    ["FilterOut", "BiasOut"],
    samples=[
        Sample((3, 2, 4, 5), (3,), (3,), (3,), uniform((3,), 0.5, 2), (3,)),
        Sample((4, 3, 1, 1), (4,), (4,), (4,), uniform((4,), 0.1, 1), epsilon=0.1),
    ],
)
def fold_batch_norm(
    filters: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    bias: Array | None,
    *,
    epsilon: NonNegative = 1e-5,
) -> tuple[Array, Array]:
    """FilterOut[f] = g[f] · Filter[f], and BiasOut = g · (Bias - Mean) + Shift.

    g is Scale / √(Variance + epsilon).
    """
    gain = scale * (variance + epsilon) ** -0.5
    return filters * gain[:, None, None, None], gain * centred(bias, mean) + shift


def centred(bias: Array | None, mean: Array) -> Array:
    return -mean if bias is None else bias - mean


@fold_batch_norm.shape
def fold_batch_norm_shape(filters: Spec, *vectors: Spec | None) -> tuple[Spec, Spec]:
    require(filters.ndim == 4, f"Filter needs four axes, not {filters}")
    each = filters.with_shape(filters.shape[0])
    fit = all(vector.shape == each.shape for vector in vectors if vector)
    require(fit, f"the other inputs must have shape {each}")
    return filters, each


@fold_batch_norm.backward
def fold_batch_norm_grad(
    filters: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    bias: Array | None,
    dfilters: Array,
    dbias: Array,
    *,
    epsilon: float,
) -> tuple[Array, ...]:
    inverse = (variance + epsilon) ** -0.5
    gain, dgain = (
        scale * inverse,
        (dfilters * filters).sum((1, 2, 3)) + dbias * centred(bias, mean),
    )
    return dfilters * gain[:, None, None, None], dgain * inverse, dbias, None, None, dbias * gain
