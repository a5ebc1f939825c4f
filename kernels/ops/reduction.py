"""Reductions."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require


@operator([Slot("X", grad_needs="shape")], samples=[Sample((3, 4)), Sample((1,))])
def mean(x: Array) -> Array:
    """Out = the mean of all of X, with shape [1]."""
    return x.sum().reshape(1) / x.size


@mean.shape
def mean_shape(x: Spec) -> Spec:
    require(x.size, f"X has shape {x}, and nothing has no mean")
    return x.with_shape(1)


@mean.backward
def mean_grad(x: Spec, dy: Array, *, xp: ArrayModule, out: Array) -> None:
    xp.copyto(out, dy.reshape(()) / x.size)
