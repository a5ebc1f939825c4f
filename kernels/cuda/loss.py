"""Softmax with cross entropy, in one launch each way."""

from ..arrays import Array, ArrayModule
from ..ops.loss import softmax_with_cross_entropy
from .launch import read, servable
from .rows import launch_rows

_SOURCE = read("loss")


@softmax_with_cross_entropy.fast("gpu", when=servable)
def forward(x: Array, label: Array, *, xp: ArrayModule, out: Array) -> None:
    launch_rows(_SOURCE, "softmax_loss", xp, x, label, out)


@softmax_with_cross_entropy.fast_backward("gpu", when=servable)
def backward(
    x: Array, label: Array, dy: Array, *, xp: ArrayModule, out: tuple[Array, None]
) -> None:
    launch_rows(_SOURCE, "softmax_loss_grad", xp, x, label, dy, out[0])
