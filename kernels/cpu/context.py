"""Context projection, without index tensors or temporaries."""

import numpy as np

from ..arrays import Array
from ..ops.context import context_projection
from ..spec import Sequences, Spec
from .jit import compiled, inlined
from .rows import add_row, as_rows, clear, copy_row
from .threads import share


@inlined
def _padding_row(row: int, first: int, end: int, shift: int) -> int:
    return max(0, -shift) + row - (first if row < first else end)


@compiled
def _forward(
    x: Array,
    padding: Array,
    offsets: Array,
    owner: Array,
    shift: int,
    y: Array,
    start: int,
    stop: int,
) -> None:
    for t in range(start, stop):
        first, end = offsets[owner[t]], offsets[owner[t] + 1]
        for j in range(y.shape[1]):
            row = t + shift + j
            if first <= row < end:
                copy_row(x[row], y[t, j])
            elif len(padding):
                copy_row(padding[_padding_row(row, first, end, shift)], y[t, j])
            else:
                y[t, j] = 0


@compiled
def _data_gradient(
    dy: Array, offsets: Array, owner: Array, shift: int, dx: Array, start: int, stop: int
) -> None:
    for row in range(start, stop):
        first, end = offsets[owner[row]], offsets[owner[row] + 1]
        clear(dx[row])
        for j in range(dy.shape[1]):
            if first <= row - shift - j < end:
                add_row(dy[row - shift - j, j], dx[row])


@compiled
def _weight_gradient(dy: Array, offsets: Array, owner: Array, shift: int, dpadding: Array) -> None:
    dpadding[:] = 0
    for t in range(len(dy)):
        first, end = offsets[owner[t]], offsets[owner[t] + 1]
        for j in range(dy.shape[1]):
            if not first <= t + shift + j < end:
                add_row(dy[t, j], dpadding[_padding_row(t + shift + j, first, end, shift)])


@context_projection.fast("cpu")
def fused_projection(
    x: Array,
    padding: Array | None,
    *,
    context_start: int,
    context_length: int,
    sequences: Sequences,
    out: Array,
) -> None:
    rows, width = x.shape
    weights = np.empty((0, width), x.dtype) if padding is None else as_rows(padding)
    layout = sequences.offsets, sequences.owner, context_start
    share(
        _forward,
        rows,
        out.size,
        as_rows(x),
        weights,
        *layout,
        out.reshape(rows, context_length, width),
    )


@context_projection.fast_backward("cpu")
def fused_projection_grad(
    x: Spec,
    padding: Spec | None,
    dy: Array,
    *,
    context_start: int,
    context_length: int,
    sequences: Sequences,
    out: tuple[Array, Array],
) -> None:
    (rows, width), (dx, dpadding) = x.shape, out
    blocks = as_rows(dy).reshape(rows, context_length, width)
    layout = sequences.offsets, sequences.owner, context_start
    if dx is not None:
        share(_data_gradient, rows, dy.size, blocks, *layout, dx)
    if dpadding is not None:
        _weight_gradient(blocks, *layout, dpadding)
