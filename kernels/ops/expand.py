"""Broadcasting as an operator of its own."""

from typing import Annotated

from msgspec import Meta

from .. import Array, ArrayModule, Sample, Slot, Spec, operator
from ..attributes import Count
from ..variable import MAX_AXES
from .broadcasting import broadcast_shape, unbroadcast


@operator(
    [Slot("X", dtype="any", grad_needs="shape")],
    samples=[
        Sample((3, 1), shape=[1, 4]),
        Sample((5,), shape=[2, 3, 1]),
        Sample((2, 1, 4), shape=[3, 1]),
    ],
)
def expand(
    x: Array,
    *,
    shape: Annotated[list[Count], Meta(max_length=MAX_AXES)],
    xp: ArrayModule,
    out: Array,
) -> None:
    """Out = X, repeated as it would be in a sum with a tensor of `shape`."""
    xp.copyto(out, x)


@expand.shape
def expand_shape(x: Spec, *, shape: list[int]) -> Spec:
    return broadcast_shape(x, x.with_shape(*shape))


@expand.backward
def expand_grad(x: Spec, dy: Array) -> Array:
    return unbroadcast(dy, x.shape)
