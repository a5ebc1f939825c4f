"""Activations in one launch. The elementwise ones are traced from their plain kernels."""

from ..arrays import Array, ArrayModule
from ..ops.activation import relu, sigmoid, softmax, tanh
from .launch import read, servable
from .pointwise import fuse
from .rows import launch_rows

_SOURCE = read("activation")

# relu and tanh themselves are one CuPy kernel already.
fuse(sigmoid, sigmoid.grad, tanh.grad, relu.grad)


@softmax.fast("gpu", when=servable)
def forward(x: Array, *, xp: ArrayModule, out: Array) -> None:
    launch_rows(_SOURCE, "softmax_rows", xp, x, out)


@softmax.fast_backward("gpu", when=servable)
def backward(y: Array, dy: Array, *, xp: ArrayModule, out: Array) -> None:
    launch_rows(_SOURCE, "softmax_rows_grad", xp, y, dy, out)
