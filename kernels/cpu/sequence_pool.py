"""Sums, averages and maxima of sequences. The plain first and last are already one gather."""

import numpy as np

from ..arrays import Array
from ..ops.sequence_pool import sequence_pool
from ..spec import Sequences, Spec
from .jit import compiled
from .rows import as_rows, copy_row
from .threads import share


@compiled
def _sums(x: Array, offsets: Array, average: bool, y: Array, start: int, stop: int) -> None:
    total = np.empty(x.shape[1])
    for s in range(start, stop):
        total[:] = 0
        for row in x[offsets[s] : offsets[s + 1]]:
            for i in range(len(row)):
                total[i] += row[i]
        count = max(1, offsets[s + 1] - offsets[s]) if average else 1
        for i in range(len(total)):
            y[s, i] = total[i] / count


@compiled
def _spread(dy: Array, offsets: Array, average: bool, dx: Array, start: int, stop: int) -> None:
    for s in range(start, stop):
        count, dys = dy.dtype.type(offsets[s + 1] - offsets[s] if average else 1), dy[s]
        for row in dx[offsets[s] : offsets[s + 1]]:
            for i in range(len(row)):
                row[i] = dys[i] / count


@compiled
def _maxima(x: Array, offsets: Array, y: Array, start: int, stop: int) -> None:
    for s in range(start, stop):
        best = y[s]
        best[:] = -np.inf if offsets[s] < offsets[s + 1] else 0
        for row in x[offsets[s] : offsets[s + 1]]:
            for i in range(len(row)):
                best[i] = row[i] if (row[i] > best[i]) | (row[i] != row[i]) else best[i]


@compiled
def _to_first_maxima(
    x: Array, y: Array, dy: Array, offsets: Array, dx: Array, start: int, stop: int
) -> None:
    unclaimed, zero = np.empty(x.shape[1], x.dtype), x.dtype.type(0)
    for s in range(start, stop):
        best = y[s]
        copy_row(dy[s], unclaimed)
        for t in range(offsets[s], offsets[s + 1]):
            xs, dxs = x[t], dx[t]
            for i in range(len(xs)):
                wins, rest = xs[i] == best[i], unclaimed[i]
                dxs[i] = rest if wins else zero
                unclaimed[i] = zero if wins else rest


def _reads_every_row(*_arguments: Spec, pool_type: str) -> bool:
    return pool_type not in ("first", "last")


@sequence_pool.fast("cpu", when=_reads_every_row)
def fused_pool(x: Array, *, pool_type: str, sequences: Sequences, out: Array) -> None:
    rows = as_rows(x), sequences.offsets
    if pool_type == "max":
        share(_maxima, len(out), x.size, *rows, as_rows(out))
    else:
        share(_sums, len(out), x.size, *rows, pool_type == "average", as_rows(out))


@sequence_pool.fast_backward("cpu", when=_reads_every_row)
def fused_pool_grad(
    x: Array, y: Array, dy: Array, *, pool_type: str, sequences: Sequences, out: Array
) -> None:
    rows = as_rows(dy), sequences.offsets
    if pool_type == "max":
        share(_to_first_maxima, len(y), x.size, as_rows(x), as_rows(y), *rows, as_rows(out))
    else:
        share(_spread, len(y), x.size, *rows, pool_type == "average", as_rows(out))
