"""An LSTM's step, in one launch each way."""

from ..arrays import Array, ArrayModule
from ..ops.activation import sigmoid
from ..ops.lstm import lstm_unit
from .launch import compiled, read, servable
from .tracing import traced

_SOURCE = traced(sigmoid.plain.function) + read("lstm")


@lstm_unit.fast("gpu", when=servable)
def forward(
    x: Array, c_prev: Array, *, forget_bias: float, xp: ArrayModule, out: tuple[Array, Array]
) -> None:
    kernels = compiled(_SOURCE, xp, x.dtype, WIDTH=c_prev.shape[1])
    kernels.each("lstm_unit", c_prev.size, *out, x, c_prev, forget_bias)


@lstm_unit.fast_backward("gpu", when=servable)
def backward(
    x: Array,
    c_prev: Array,
    c: Array,
    dc: Array,
    dh: Array,
    *,
    forget_bias: float,
    xp: ArrayModule,
    out: tuple[Array, Array],
) -> None:
    kernels = compiled(_SOURCE, xp, x.dtype, WIDTH=c.shape[1])
    kernels.each("lstm_unit_grad", c.size, *out, x, c_prev, c, dc, dh, forget_bias)
