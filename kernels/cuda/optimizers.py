"""The parameter update, in one launch."""

from ..arrays import Array, ArrayModule
from ..ops.optimizers import sgd
from .launch import compiled, read, servable

_SOURCE = read("optimizers")


@sgd.fast("gpu", when=servable)
def forward(
    param: Array,
    grad: Array,
    velocity: Array | None,
    *,
    learning_rate: float,
    momentum: float,
    weight_decay: float,
    xp: ArrayModule,
    out: tuple[Array, Array],
) -> None:
    kernels = compiled(_SOURCE, xp, param.dtype)
    kernels.each(
        "sgd", param.size, *out, param, grad, velocity, learning_rate, momentum, weight_decay
    )
