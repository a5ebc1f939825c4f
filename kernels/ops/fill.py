"""Constants in the shape of another tensor."""

from .. import Array, Sample, Slot, Spec, operator

_ONLY_SHAPE = [Slot("X", reads="shape", grad_needs="nothing")]


@operator(_ONLY_SHAPE, samples=[Sample((3, 4))])
def fill_zeros_like(x: Spec, *, out: Array) -> None:
    """Out = 0, in X's shape."""
    out.fill(0)


@operator(_ONLY_SHAPE, samples=[Sample((3, 4))])
def fill_ones_like(x: Spec, *, out: Array) -> None:
    """Out = 1, in X's shape."""
    out.fill(1)


@fill_zeros_like.backward
@fill_ones_like.backward
def constant_grad(dout: Array, *, out: Array) -> None:
    out.fill(0)
