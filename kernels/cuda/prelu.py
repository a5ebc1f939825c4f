"""The parametric rectifier, with alpha's gradient summed in the same pass as X's."""

from ..arrays import Array, ArrayModule
from ..formulas import prelu_dalpha, prelu_dx, prelu_value
from ..ops.prelu import prelu
from .channel_sums import launch_sums, with_channel_sums
from .launch import Kernels, read, servable
from .tracing import traced

_SOURCE = traced(prelu_value) + traced(prelu_dx) + traced(prelu_dalpha) + read("prelu")


def _kernels(x: Array, alpha: Array, xp: ArrayModule) -> Kernels:
    """In every mode, alpha's axes come straight after X's first."""
    inner = 1 if alpha.size == 1 else x.size // (len(x) * alpha.size)
    return with_channel_sums(_SOURCE, xp, x.dtype, alpha.size, inner)


@prelu.fast("gpu", when=servable)
def forward(x: Array, alpha: Array, *, xp: ArrayModule, out: Array) -> None:
    _kernels(x, alpha, xp).each("prelu", x.size, out, x, alpha)


@prelu.fast_backward("gpu", when=servable)
def backward(
    x: Array, alpha: Array, dy: Array, *, xp: ArrayModule, out: tuple[Array, Array]
) -> None:
    kernels, (dx, dalpha) = _kernels(x, alpha, xp), out
    if dalpha is None:
        kernels.each("prelu_data_grad", x.size, dx, x, alpha, dy)
    else:
        launch_sums(kernels, "prelu_grads", x.size // alpha.size, dalpha, dx, x, alpha, dy)
