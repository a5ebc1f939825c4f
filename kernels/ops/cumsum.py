"""Running sums."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator
from ..attributes import Integer


@operator(
    [Slot("X", dtype="any", grad_needs="nothing")],
    samples=[Sample((3, 4)), Sample((2, 3, 4), axis=1), Sample((5,), axis=0)],
)
def cumsum(x: Array, *, axis: Integer = -1) -> Array:
    """Out[i] = X[0] + … + X[i], along `axis`."""
    wide = "float64" if x.dtype.kind == "f" else x.dtype  # a float32 total would swallow its terms
    return x.cumsum(axis, dtype=wide).astype(x.dtype, copy=False)


@cumsum.shape
def cumsum_shape(x: Spec, *, axis: int) -> Spec:
    x.axis(axis)
    return x


@cumsum.backward
def cumsum_grad(dy: Array, *, axis: int, xp: ArrayModule) -> Array:
    return xp.flip(xp.flip(dy, axis).cumsum(axis, dtype="float64"), axis).astype(dy.dtype)
