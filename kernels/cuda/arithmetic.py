"""A bias's gradient. The other arithmetic is one CuPy kernel for each op already."""

from ..arrays import Array, ArrayModule
from ..ops.arithmetic import rowwise_add
from ..spec import Spec
from .channel_sums import sum_channels
from .launch import servable


@rowwise_add.fast_backward("gpu", when=servable)
def backward(
    b: Spec, dout: Array, *, wanted: tuple[bool, bool], xp: ArrayModule
) -> tuple[Array, Array]:
    if not wanted[1]:
        return dout, None
    db = xp.empty(b.shape, b.dtype)
    sum_channels(dout, 1, db, xp)
    return dout, db
