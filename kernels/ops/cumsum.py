"""Running sums."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator
from ..attributes import Integer


@operator(
    [Slot("X", dtype="any", grad_needs="nothing")],
    samples=[Sample((3, 4)), Sample((2, 3, 4), axis=1), Sample((5,), axis=0)],
)
def cumsum(x: Array, *, axis: Integer = -1) -> Array:
    """Out[i] = X[0] + … + X[i], along `axis`."""
    return x.cumsum(axis)


@cumsum.shape
def cumsum_shape(x: Spec, *, axis: int) -> Spec:
    x.axis(axis)
    return x


@cumsum.backward
def cumsum_grad(dy: Array, *, axis: int, xp: ArrayModule) -> Array:
    return xp.flip(xp.flip(dy, axis).cumsum(axis), axis)
