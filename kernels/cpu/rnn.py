"""A recurrent layer with all its steps in one call. Each thread takes some of the batch.

BLAS would pack the weights anew at every step. Here they are packed once, in panels.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays import Array
from ..cells import CELLS
from ..ops.rnn import rnn
from ..spec import Spec
from .elementwise import evaluate, same
from .gemm import FLOPS_PER_ELEMENT
from .product import product as shared_product
from .scratch import scratch
from .vector import (
    NARROW,
    Index,
    Size,
    Tensor,
    Tile,
    blocks,
    copy,
    fill,
    lanes,
    loop,
    pack,
    panel,
    parts,
    product,
    run,
    staged,
    when,
)


def _panels(width: Size) -> Iterator[tuple[Index, slice]]:
    return ((columns.start // panel(), columns) for columns in blocks(width, panel()))


def _states_before(step: Index, initial: Tensor, ys: Tensor, states: Tensor) -> None:
    for k in loop(0, initial.shape[0]):
        with when(step < 1):
            copy(initial[k], states[k])
        with when(step > 0):
            copy(ys[k, step - 1], states[k])


@staged
def _forward(
    x: Tensor, w: Tensor, initial: Tensor, bias: Tensor | None, *rest: Any, cell: str, tile: Tile
) -> None:
    ys, gates, packed, states, recalled = rest
    kind, (steps, batch, _), width = CELLS[cell], x.shape, w.shape[1]
    pack(w.T, packed, tile, is_transpose=True)
    for t in loop(0, steps):
        _states_before(t, initial, ys, states)
        for number, columns in _panels(w.shape[0]):
            product(states[0], packed[number], recalled[:, columns], tile)
        for row in loop(0, batch):
            for at, mask in lanes(width):
                places = [(k * width + at, mask) for k in range(kind.gates)]
                h = [recalled[row].load(*p) + (bias.load(*p) if bias else 0) for p in places]
                before = [states[k, row].load(at, mask) for k in range(kind.states)]
                new, saved = kind.step([x[t, row].load(*p) for p in places], h, before, np)
                for k, value in enumerate(new):
                    ys[k, t, row].store(at, value, mask)
                for k, value in enumerate(saved):
                    gates[t, row].store(k * width + at, value, mask)


@staged
def _backward(
    w: Tensor, initial: Tensor, ys: Tensor, gates: Tensor, *rest: Any, cell: str, tile: Tile
) -> None:
    dys, dx, drecalled, dstates, packed, states = rest
    kind, (_, steps, batch, width) = CELLS[cell], ys.shape
    pack(w, packed, tile, is_transpose=False)
    for k in range(kind.states):
        fill(dstates[k], 0)
    for done in loop(0, steps):
        t = steps - 1 - done
        _states_before(t, initial, ys, states)
        for row in loop(0, batch):
            for at, mask in lanes(width):
                saved = [gates[t, row].load(k * width + at, mask) for k in range(kind.saved)]
                before, after, given, later = (
                    [source[k, row].load(at, mask) for k in range(kind.states)]
                    for source in (states, ys[:, t], dys[:, t], dstates)
                )
                *dgates, dbefore = kind.back(saved, before, after, [*map(np.add, given, later)], np)
                for target, values in zip([dx] if kind.adds_gates else [dx, drecalled], dgates):
                    for k, value in enumerate(values):
                        target[t, row].store(k * width + at, value, mask)
                for k, value in enumerate(dbefore):
                    dstates[k, row].store(at, value, mask)
        for number, columns in _panels(width):
            product(drecalled[t], packed[number], dstates[0, :, columns], tile, add=True)


def _packed_shape(w: Array, depth: int, width: int) -> tuple[int, ...]:
    columns = NARROW.columns(w.dtype)
    return math.ceil(width / columns), depth, columns


def _tile_for(rows: int) -> Tile:
    """As few tiles as will do, and no higher than need be: a thread often has only a few rows."""
    return NARROW._replace(rows=math.ceil(rows / math.ceil(rows / NARROW.rows)))


def _work(w: Array, ys: Array) -> int:
    return int(ys[0].size * (len(w) // FLOPS_PER_ELEMENT + 8))


def _is_dense(
    x: Spec, w: Spec, initial: Spec, bias: Spec | None, active: Spec | None, *_saved: Spec
) -> bool:
    return active is None and x.size > 0


@rnn.fast("cpu", when=_is_dense)
def packed_rnn(
    x: Array, w: Array, initial: Array, bias: Array, active: None, *, cell: str, out: Any
) -> None:
    (ys, gates), jobs = out, []
    for part, (start, stop) in enumerate(parts(x.shape[1], _work(w, ys))):
        rows, shape = slice(start, stop), _packed_shape(w, *w.shape[::-1])
        space = scratch(w, shape, initial[:, rows].shape, (stop - start, len(w)), part=part)
        given, outputs = (x[:, rows], w, initial[:, rows], bias), (ys[:, :, rows], gates[:, rows])
        jobs.append(_forward(*given, *outputs, *space, cell=cell, tile=_tile_for(stop - start)))
    run(jobs)


@rnn.fast_backward("cpu", when=_is_dense)
def packed_rnn_grad(
    x: Spec, w: Array, initial: Array, bias: Spec, active: None, *saved: Array, cell: str, out: Any
) -> None:
    (ys, gates, dys), (dx, dw, dinitial, dbias, _) = saved, out
    _, _, batch, width = ys.shape
    dx = np.empty(x.shape, w.dtype) if dx is None else dx
    dinitial = np.empty(initial.shape, w.dtype) if dinitial is None else dinitial
    drecalled = dx if CELLS[cell].adds_gates else np.empty_like(dx)
    jobs = []
    for part, (start, stop) in enumerate(parts(batch, _work(w, ys))):
        rows = slice(start, stop)
        space = scratch(w, _packed_shape(w, *w.shape), initial[:, rows].shape, part=part)
        given = initial[:, rows], ys[:, :, rows], gates[:, rows], dys[:, :, rows]
        outputs = (gradient[:, rows] for gradient in (dx, drecalled, dinitial))
        jobs.append(_backward(w, *given, *outputs, *space, cell=cell, tile=_tile_for(stop - start)))
    run(jobs)
    if dw is not None:
        hidden = np.concatenate([initial[:1], ys[0, :-1]]).reshape(-1, width)
        shared_product(drecalled.reshape(-1, len(w)).T, hidden, dw)
    if dbias is not None:
        evaluate(same, [drecalled], [dbias])
