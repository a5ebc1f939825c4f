"""Response normalisation, with a thread for each element."""

from ..arrays import Array, ArrayModule
from ..formulas import response_norm_dx
from ..ops.response_norm import cross_map_normal
from .launch import Kernels, compiled, read, servable
from .tracing import traced

_SOURCE = traced(response_norm_dx) + read("response_norm")


def _kernels(x: Array, size: int, xp: ArrayModule) -> Kernels:
    batch, channels = x.shape[:2]
    return compiled(
        _SOURCE,
        xp,
        x.dtype,
        CHANNELS=channels,
        INNER=x.size // (batch * channels),
        BEFORE=min((size - 1) // 2, channels - 1),
        AFTER=min(size // 2, channels - 1),
    )


@cross_map_normal.fast("gpu", when=servable)
def forward(x: Array, *, size: int, scale: float, pow: float, xp: ArrayModule, out: Array) -> None:
    _kernels(x, size, xp).each("response_norm", x.size, out, x, scale, pow)


@cross_map_normal.fast_backward("gpu", when=servable)
def backward(
    x: Array, dy: Array, *, size: int, scale: float, pow: float, xp: ArrayModule, out: Array
) -> None:
    kernels, terms = _kernels(x, size, xp), xp.empty(x.shape, x.dtype)
    kernels.each("response_norm_terms", x.size, out, terms, x, dy, scale, pow)
    kernels.each("response_norm_grad", x.size, out, terms, x, 2 * scale * pow)
