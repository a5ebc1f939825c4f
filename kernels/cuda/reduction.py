"""The mean of a whole tensor."""

from ..arrays import Array, ArrayModule
from ..ops.reduction import mean
from ..spec import Spec
from .channel_sums import sum_channels
from .launch import compiled, read, servable

_SOURCE = read("reduction")


@mean.fast("gpu", when=servable)
def forward(x: Array, *, xp: ArrayModule, out: Array) -> None:
    sum_channels(x, 1, out, xp, 1 / x.size)


@mean.fast_backward("gpu", when=servable)
def backward(x: Spec, dy: Array, *, xp: ArrayModule, out: Array) -> None:
    compiled(_SOURCE, xp, dy.dtype).each("mean_grad", out.size, out, dy)
