"""erf and gelu. CUDA has an erf, where the plain kernels must sum a series."""

from ..arrays import Array, ArrayModule
from ..ops.functions import erf, gelu, gelu_grad
from .launch import servable
from .pointwise import fuse, launch_pointwise

fuse(erf, erf.grad)


@gelu.fast("gpu", when=servable)
def forward(x: Array, *, approximate: bool, xp: ArrayModule, out: Array) -> None:
    launch_pointwise(gelu.plain.function, x, xp=xp, out=out, approximate=approximate)


@gelu.fast_backward("gpu", when=servable)
def backward(x: Array, dy: Array, *, approximate: bool, xp: ArrayModule, out: Array) -> None:
    launch_pointwise(gelu_grad, x, dy, xp=xp, out=out, approximate=approximate)
