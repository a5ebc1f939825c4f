"""Gathering rows of a table, and adding gradients back into them."""

from ..arrays import Array
from ..ops.lookup import lookup_table
from ..spec import Spec
from .jit import compiled
from .rows import add_row, as_rows, clear, copy_row
from .threads import share


@compiled
def _gather(table: Array, ids: Array, y: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        copy_row(table[ids[i]], y[i])


@compiled
def _scatter(ids: Array, dy: Array, dtable: Array, start: int, stop: int) -> None:
    """Each thread owns some rows of the table, so no two add to the same one."""
    clear(dtable[start:stop].reshape(-1))
    for i, row in enumerate(ids):
        if start <= row < stop:
            add_row(dy[i], dtable[row])


@lookup_table.fast("cpu")
def fused_lookup(table: Array, ids: Array, *, out: Array) -> None:
    rows = out.reshape(ids.size, table.shape[1])
    share(_gather, ids.size, out.size, as_rows(table), ids.ravel(), rows)


@lookup_table.fast_backward("cpu")
def fused_lookup_grad(table: Spec, ids: Array, dy: Array, *, out: tuple[Array, None]) -> None:
    rows = as_rows(dy.reshape(ids.size, table.shape[1]))
    share(_scatter, table.shape[0], table.size + dy.size, ids.ravel(), rows, out[0])
