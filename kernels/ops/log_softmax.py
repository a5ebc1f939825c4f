"""The logarithm of softmax."""

from .. import Array, ArrayModule, Sample, Slot, operator, tied, uniform
from ..sums import sum_over
from .activation import softmax


@operator(
    [Slot("X", grad_needs="nothing")],
    [Slot("Out", grad_needs="value")],
    samples=[Sample((3, 4)), Sample(tied((2, 3, 4))), Sample(uniform((4, 6), -40, 40))],
)
def log_softmax(x: Array, *, xp: ArrayModule) -> Array:
    """Out = X - log Σ exp(X), over the last axis."""
    shifted = x - x.max(-1, keepdims=True)
    # The maximum's term is 1, in whose sum the small terms would be rounded away.
    # Its place in `shifted` holds 0, or the NaN that an infinite maximum gives the whole row.
    is_top = xp.arange(x.shape[-1]) == x.argmax(-1)[..., None]
    return shifted - xp.log1p(
        sum_over(xp.where(is_top, shifted, xp.exp(shifted)), -1, keepdims=True)
    )


log_softmax.shape(softmax.rule.function)


@log_softmax.backward
def log_softmax_grad(y: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return dy - xp.exp(y) * sum_over(dy, -1, keepdims=True)
