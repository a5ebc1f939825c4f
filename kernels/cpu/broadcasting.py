"""Arithmetic that broadcasts, with the sums of its gradients in the same loop."""

import numpy as np

from ..arrays import Array
from ..ops.broadcasting import elementwise_add, elementwise_div, elementwise_mul, elementwise_sub
from ..spec import Spec
from .elementwise import evaluate, repays, same
from .traced import vectorise

vectorise(elementwise_add, backward=False)
vectorise(elementwise_sub, backward=False)
vectorise(elementwise_mul)
vectorise(elementwise_div)


def _summed(dout: Array, like: Spec) -> Array:
    if like.size == dout.size:
        return dout.reshape(like.shape)
    total = np.empty(like.shape, dout.dtype)
    evaluate(same, [dout], [total])
    return total


@elementwise_add.fast_backward("cpu", when=repays)
def shared_add_grad(
    x: Spec, y: Spec, dout: Array, *, wanted: tuple[bool, bool]
) -> tuple[Array, ...]:
    return tuple(_summed(dout, like) if needed else None for like, needed in zip((x, y), wanted))
