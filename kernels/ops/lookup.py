"""Embedding tables."""

from .. import Array, ArrayModule, Sample, Slot, Spec, Variable, ids, operator, require


@operator(
    [
        Slot("W", grad_needs="shape"),
        Slot("Ids", dtype="int", within=lambda table, ids: range(table.shape[0])),
    ],
    samples=[
        Sample((9, 4), ids((12,), 9)),
        Sample((5, 3), Variable(value=[2, 2, 0, 2], dtype="int64", offsets=(0, 1, 1, 4))),
        Sample((7, 4), ids((2, 3), 7)),
        Sample((6, 2), ids((1,), 6)),
    ],
)
def lookup_table(table: Array, ids: Array, *, xp: ArrayModule) -> Array:
    """Out[i] = W[Ids[i]]. The gradients of a repeated id add up."""
    return xp.take(table, ids, axis=0)


@lookup_table.shape
def lookup_table_shape(table: Spec, ids: Spec) -> Spec:
    require(table.ndim == 2, f"W must be a matrix, not {table}")
    return Spec((*ids.shape, table.shape[1]), table.dtype, ids.offsets)


@lookup_table.backward
def lookup_table_grad(table: Spec, ids: Array, dy: Array, *, xp: ArrayModule) -> tuple[Array, None]:
    dtable = xp.zeros(table.shape, table.dtype)
    xp.add.at(dtable, ids, dy)
    return dtable, None
