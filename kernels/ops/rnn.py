"""A whole recurrent layer. The products with its input are made before, for all steps at once."""

from typing import Literal

from .. import Array, ArrayModule, Sample, Slot, Spec, ids, operator, require
from ..cells import CELLS
from ..declaration import Saved
from ..sums import sum_over


def _parts(x: Array, width: int) -> list[Array]:
    return [x[:, start : start + width] for start in range(0, x.shape[1], width)]


@operator(
    [
        Slot("X", grad_needs="shape"),
        "W",
        "Initial",
        Slot("Bias", optional=True, grad_needs="shape"),
        Slot("Active", optional=True, dtype="int"),
    ],
    [Slot("Out", grad_needs="value"), Saved("Gates")],
    samples=[
        Sample((5, 3, 8), (8, 2), (2, 3, 2), cell="lstm"),
        Sample((4, 2, 9), (9, 3), (1, 2, 3), (9,), cell="gru"),
        Sample((4, 3, 8), (8, 2), (2, 3, 2), (8,), ids((4, 3), 2), cell="lstm"),
        Sample((5, 2, 3), (3, 3), (1, 2, 3), cell="tanh"),
        Sample((2, 4, 3), (3, 3), (1, 4, 3), (3,), cell="relu"),
    ],
)
def rnn(
    x: Array,
    w: Array,
    initial: Array,
    bias: Array | None,
    active: Array | None,
    *,
    cell: Literal["lstm", "gru", "tanh", "relu"],
    xp: ArrayModule,
    out: tuple[Array, Array],
) -> None:
    """Out[:, t] = the states after step t, whose gates get X[t] and h Wᵀ + Bias.

    X is [steps, batch, gates · width], and Initial is [states, batch, width]. An `lstm` has the
    states h and c, and the gates i, o, f and g. A `gru` has the gates z, r and n, and applies r
    after the product. Where Active[t, b] is 0, the states stay as they are.
    """
    (ys, gates), states, width = out, initial, w.shape[1]
    for t in range(len(x)):
        recalled = xp.matmul(states[0], w.T) + (0 if bias is None else bias)
        new, saved = CELLS[cell].step(_parts(x[t], width), _parts(recalled, width), states, xp)
        for target, value in zip(_parts(gates[t], width), saved):
            target[...] = value
        stacked = xp.stack(new)
        ys[:, t] = stacked if active is None else xp.where(active[t, :, None] != 0, stacked, states)
        states = ys[:, t]


@rnn.shape
def rnn_shape(
    x: Spec, w: Spec, initial: Spec, bias: Spec | None, active: Spec | None, *, cell: str
) -> tuple[Spec, Spec]:
    require(x.ndim == 3 and w.ndim == 2 and w.size, "X needs three axes, and W two and values")
    (steps, batch, _), width, kind = x.shape, w.shape[1], CELLS[cell]
    expected = {
        "X": (x, (steps, batch, kind.gates * width)),
        "W": (w, (kind.gates * width, width)),
        "Initial": (initial, (kind.states, batch, width)),
        "Bias": (bias, (kind.gates * width,)),
        "Active": (active, (steps, batch)),
    }
    for slot, (spec, shape) in expected.items():
        require(spec is None or spec.shape == shape, f"{slot} must have shape {list(shape)}")
    states = x.with_shape(kind.states, steps, batch, width)
    return states, x.with_shape(steps, batch, kind.saved * width)


@rnn.backward
def rnn_grad(
    x: Spec,
    w: Array,
    initial: Array,
    bias: Spec | None,
    active: Array | None,
    ys: Array,
    gates: Array,
    dys: Array,
    *,
    cell: str,
    xp: ArrayModule,
) -> tuple[Array, Array, Array, Array, None]:
    (_, steps, batch, width), dstates = ys.shape, xp.zeros_like(initial)
    dx, drecalled = xp.empty((2, steps, batch, len(w)), w.dtype)
    for t in reversed(range(steps)):
        dstates, before = dstates + dys[:, t], ys[:, t - 1] if t else initial
        *dgates, dbefore = CELLS[cell].back(_parts(gates[t], width), before, ys[:, t], dstates, xp)
        moves = xp.ones((batch, 1), bool) if active is None else active[t, :, None] != 0
        dx[t], drecalled[t] = (xp.where(moves, xp.concatenate(d, 1), 0) for d in dgates)
        through = xp.matmul(drecalled[t], w)
        dstates = xp.where(moves, xp.stack([dbefore[0] + through, *dbefore[1:]]), dstates)
    hidden = xp.concatenate([initial[:1], ys[0]])[:-1].reshape(steps * batch, width)
    drecalled = drecalled.reshape(steps * batch, len(w))
    return dx, xp.matmul(drecalled.T, hidden), dstates, bias and sum_over(drecalled, 0), None
