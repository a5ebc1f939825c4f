"""One step of each kind of recurrent layer, on arrays or on a kernel's vectors.

`x` and `h` hold what the input and the last hidden state add to each gate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .arrays import Array, ArrayModule

Arrays = Sequence[Array]


@dataclass(frozen=True)
class Cell:
    gates: int
    states: int
    saved: int
    step: Callable[[Arrays, Arrays, Arrays, ArrayModule], tuple[Arrays, Arrays]]
    """From x, h and the states, to the next states and what backward needs."""
    back: Callable[[Arrays, Arrays, Arrays, Arrays, ArrayModule], tuple[Arrays, Arrays, Arrays]]
    """From what was saved, the states before and after, and the gradients of the latter, to those
    of x, of h and of the states before, less what reaches them through h."""
    adds_gates: bool = True
    """Whether x and h are only summed, so that they have one gradient."""


def _sigmoid(x: Array, xp: ArrayModule) -> Array:
    return 1 / (1 + xp.exp(-x))


def _lstm(x: Arrays, h: Arrays, states: Arrays, xp: ArrayModule) -> tuple[Arrays, Arrays]:
    i, o, f = (_sigmoid(x[k] + h[k], xp) for k in range(3))
    g = xp.tanh(x[3] + h[3])
    c = f * states[1] + i * g
    return (o * xp.tanh(c), c), (i, o, f, g)


def _lstm_back(
    saved: Arrays, before: Arrays, after: Arrays, dstates: Arrays, xp: ArrayModule
) -> tuple[Arrays, Arrays, Arrays]:
    (i, o, f, g), (dh, dc), squashed = saved, dstates, xp.tanh(after[1])
    dc = dc + dh * o * (1 - squashed * squashed)
    di, do = dc * g * i * (1 - i), dh * squashed * o * (1 - o)
    dgates = di, do, dc * before[1] * f * (1 - f), dc * i * (1 - g * g)
    return dgates, dgates, (0, dc * f)


def _gru(x: Arrays, h: Arrays, states: Arrays, xp: ArrayModule) -> tuple[Arrays, Arrays]:
    z, r = (_sigmoid(x[k] + h[k], xp) for k in range(2))
    n = xp.tanh(x[2] + r * h[2])
    return ((1 - z) * n + z * states[0],), (z, r, n, h[2])


def _gru_back(
    saved: Arrays, before: Arrays, after: Arrays, dstates: Arrays, xp: ArrayModule
) -> tuple[Arrays, Arrays, Arrays]:
    (z, r, n, recalled), (dh,) = saved, dstates
    dn = dh * (1 - z) * (1 - n * n)
    dz, dr = dh * (before[0] - n) * z * (1 - z), dn * recalled * r * (1 - r)
    return (dz, dr, dn), (dz, dr, dn * r), (dh * z,)


def _simple(
    activation: Callable[[Array, ArrayModule], Array],
    gradient: Callable[[Array, Array, ArrayModule], Array],
) -> Cell:
    def back(
        saved: Arrays, before: Arrays, after: Arrays, dstates: Arrays, xp: ArrayModule
    ) -> tuple[Arrays, Arrays, Arrays]:
        dgates = (gradient(after[0], dstates[0], xp),)
        return dgates, dgates, (0,)

    return Cell(1, 1, 0, lambda x, h, _, xp: ((activation(x[0] + h[0], xp),), ()), back)


CELLS = {
    "lstm": Cell(4, 2, 4, _lstm, _lstm_back),
    "gru": Cell(3, 1, 4, _gru, _gru_back, adds_gates=False),
    "tanh": _simple(lambda x, xp: xp.tanh(x), lambda y, dy, xp: dy * (1 - y * y)),
    "relu": _simple(lambda x, xp: xp.maximum(x, 0), lambda y, dy, xp: xp.where(y > 0, dy, 0)),
}
