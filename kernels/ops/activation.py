"""Activations without parameters. Their gradients need only the output."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require, tied, uniform
from ..sums import sum_over

_X = [Slot("X", grad_needs="nothing")]
_OUT = [Slot("Out", grad_needs="value")]
_SAMPLES = [Sample((3, 4)), Sample((1, 5)), Sample(tied((2, 3, 4))), Sample(uniform((4, 6), -9, 9))]


def sigmoid_of(x: Array, xp: ArrayModule) -> Array:
    return 1 / (1 + xp.exp(-x))


@operator(_X, _OUT, samples=_SAMPLES)
def sigmoid(x: Array, *, xp: ArrayModule) -> Array:
    """Out = 1 / (1 + exp(-X))."""
    return sigmoid_of(x, xp)


@sigmoid.backward
def sigmoid_grad(y: Array, dy: Array) -> Array:
    return dy * y * (1 - y)


@operator(_X, _OUT, samples=_SAMPLES)
def tanh(x: Array, *, xp: ArrayModule) -> Array:
    """Out = tanh(X)."""
    return xp.tanh(x)


@tanh.backward
def tanh_grad(y: Array, dy: Array) -> Array:
    return dy * (1 - y * y)


@operator(_X, _OUT, samples=_SAMPLES, overwrites="X")
def relu(x: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = max(X, 0)."""
    xp.maximum(x, 0, out=out)


@relu.backward
def relu_grad(y: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return xp.where(y > 0, dy, 0)


def softmax_of(x: Array, xp: ArrayModule) -> Array:
    exponentials = xp.exp(x - x.max(-1, keepdims=True))
    return exponentials / sum_over(exponentials, -1, keepdims=True)


@operator(_X, _OUT, samples=_SAMPLES)
def softmax(x: Array, *, xp: ArrayModule) -> Array:
    """Out = exp(X) / Σ exp(X), over the last axis."""
    return softmax_of(x, xp)


@softmax.shape
def softmax_shape(x: Spec) -> Spec:
    require(x.ndim and x.shape[-1], f"X needs a last axis that is not empty, but has shape {x}")
    return x


@softmax.backward
def softmax_grad(y: Array, dy: Array) -> Array:
    return y * (dy - sum_over(y * dy, -1, keepdims=True))
