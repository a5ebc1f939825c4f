"""One step of a long short-term memory."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require
from .activation import sigmoid_of


def _gates(x: Array, forget_bias: float, xp: ArrayModule) -> tuple[Array, Array, Array, Array]:
    i, f, o, g = x.reshape(len(x), 4, x.shape[1] // 4).swapaxes(0, 1)
    return sigmoid_of(i, xp), sigmoid_of(f + forget_bias, xp), sigmoid_of(o, xp), xp.tanh(g)


@operator(
    ["X", "C_prev"],
    [Slot("C", grad_needs="value"), "H"],
    samples=[Sample((3, 8), (3, 2)), Sample((1, 12), (1, 3), forget_bias=1.0)],
)
def lstm_unit(
    x: Array, c_prev: Array, *, forget_bias: float = 0.0, xp: ArrayModule
) -> tuple[Array, Array]:
    """C = σ(f + forget_bias) · C_prev + σ(i) · tanh(g), and H = σ(o) · tanh(C).

    Each row of X is i, f, o and g, side by side.
    """
    i, f, o, g = _gates(x, forget_bias, xp)
    c = f * c_prev + i * g
    return c, o * xp.tanh(c)


@lstm_unit.shape
def lstm_unit_shape(x: Spec, c_prev: Spec) -> tuple[Spec, Spec]:
    require(c_prev.ndim == 2, f"C_prev must be a matrix, not {c_prev}")
    expected = c_prev.with_row_shape(4 * c_prev.shape[1])
    require(x.shape == expected.shape, f"X must have shape {expected} to fit C_prev, not {x}")
    return c_prev, c_prev


@lstm_unit.backward
def lstm_unit_grad(
    x: Array, c_prev: Array, c: Array, dc: Array, dh: Array, *, forget_bias: float, xp: ArrayModule
) -> tuple[Array, Array]:
    i, f, o, g = _gates(x, forget_bias, xp)
    squashed = xp.tanh(c)
    dc = dc + dh * o * (1 - squashed * squashed)
    di, df = dc * g * i * (1 - i), dc * c_prev * f * (1 - f)
    do, dg = dh * squashed * o * (1 - o), dc * i * (1 - g * g)
    return xp.concatenate([di, df, do, dg], 1), dc * f
