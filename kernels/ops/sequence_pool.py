"""One row for each sequence."""

from typing import Literal

from .. import Array, ArrayModule, Sample, Sequences, Slot, Spec, operator, require, sequences


def _ends(pool_type: str, sequences: Sequences) -> Array:
    """The first or the last row of each sequence that has one."""
    filled = sequences.filled
    return sequences.offsets[filled] if pool_type == "first" else sequences.offsets[filled + 1] - 1


def _running_maxima(x: Array, owner: Array, xp: ArrayModule) -> Array:
    """Within each sequence, by doubling spans: CuPy's `maximum.at` rounds floats and drops NaNs."""
    best, owner = x.copy(), owner.reshape((len(x),) + (1,) * (x.ndim - 1))
    for span in (2**power for power in range(max(len(x) - 1, 0).bit_length())):
        earlier = xp.where(owner[span:] == owner[:-span], best[:-span], best[span:])
        xp.maximum(best[span:], earlier, out=best[span:])
    return best


def _divisors(like: Array, sequences: Sequences, xp: ArrayModule) -> Array:
    column = (len(like),) + (1,) * (like.ndim - 1)
    return xp.maximum(sequences.lengths, 1).astype(like.dtype).reshape(column)


@operator(
    outputs=[Slot("Out", grad_needs="value")],
    samples=[
        *(
            Sample(sequences([0, 3, 1, 0, 5], 4), pool_type=pool_type)
            for pool_type in ("sum", "average", "max", "first", "last")
        ),
        Sample(sequences([5, 0, 2], 3, ties=True), pool_type="max"),
        Sample(sequences([4], 2, 3), pool_type="average"),
    ],
)
def sequence_pool(
    x: Array,
    *,
    pool_type: Literal["sum", "average", "max", "first", "last"] = "average",
    sequences: Sequences,
    xp: ArrayModule,
) -> Array:
    """Out[i] = the sum, average, maximum, first or last of sequence i's rows, or else zeros."""
    y = xp.zeros((len(sequences.lengths), *x.shape[1:]), x.dtype)
    if pool_type in ("sum", "average"):
        xp.add.at(sums := y.astype("float64"), sequences.owner, x.astype("float64", copy=False))
        y[...] = sums
        return y if pool_type == "sum" else y / _divisors(y, sequences, xp)
    rows = _running_maxima(x, sequences.owner, xp) if pool_type == "max" else x
    y[sequences.filled] = rows[_ends(pool_type, sequences)]
    return y


@sequence_pool.shape
def sequence_pool_shape(x: Spec) -> Spec:
    require(x.offsets, "X must be a batch of sequences, but has no offsets")
    return x.with_shape(len(x.offsets or ()) - 1, *x.shape[1:])


@sequence_pool.backward
def sequence_pool_grad(
    x: Array, y: Array, dy: Array, *, pool_type: str, sequences: Sequences, xp: ArrayModule
) -> Array:
    owner = sequences.owner
    if pool_type in ("sum", "average"):
        return (dy if pool_type == "sum" else dy / _divisors(dy, sequences, xp))[owner]
    if pool_type == "max":
        rows = xp.arange(len(x), dtype="int32").reshape((len(x),) + (1,) * (x.ndim - 1))
        winners = xp.full(y.shape, len(x), "int32")
        xp.minimum.at(winners, owner, xp.where(x == y[owner], rows, len(x)))
        return xp.where(rows == winners[owner], dy[owner], 0)
    dx = xp.zeros_like(x)
    dx[_ends(pool_type, sequences)] = dy[sequences.filled]
    return dx
