"""Reading and writing at indices."""

from .. import Array, ArrayModule, Sample, Slot, Spec, Variable, ids, operator, require
from ..attributes import Integer


def _from_either_end(x: Spec, index: Spec, *, axis: int) -> range:
    return range(-x.shape[axis], x.shape[axis])


@operator(
    [
        Slot("X", dtype="any", grad_needs="shape"),
        Slot("Index", dtype="int", within=_from_either_end),
    ],
    samples=[
        Sample((5, 3), ids((8,), 5)),
        Sample((2, 6, 3), ids((4, 5), 6), axis=1),
        Sample((3, 4), Variable(value=[-1, 3, 0], dtype="int64"), axis=-1),
        Sample((4, 3), ids((), 4)),
    ],
)
def gather(x: Array, index: Array, *, axis: Integer = 0, xp: ArrayModule) -> Array:
    """Out = X at Index along `axis`, which Index's axes replace. Negatives count from the end."""
    return xp.take(x, index, axis=axis)


@gather.shape
def gather_shape(x: Spec, index: Spec, *, axis: int) -> Spec:
    axis = x.axis(axis)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return Spec(shape, x.dtype, x.offsets if axis else index.offsets)


@gather.backward
def gather_grad(
    x: Spec, index: Array, dy: Array, *, axis: int, xp: ArrayModule
) -> tuple[Array, None]:
    dx = xp.zeros(x.shape, x.dtype)
    xp.add.at(dx, (*[slice(None)] * x.axis(axis), index), dy)
    return dx, None


def _last_writers(index: Array, rows: int, xp: ArrayModule) -> Array:
    """For each row, the last update that names it, or -1."""
    writers = xp.full(rows, -1, "int32")
    xp.maximum.at(writers, index, xp.arange(len(index), dtype="int32"))
    return writers


def per_row(mask: Array, like: Array) -> Array:
    return mask.reshape(len(mask), *[1] * (like.ndim - 1))


@operator(
    [
        Slot("X", dtype="any", grad_needs="shape"),
        Slot("Index", dtype="int", within=lambda x, index, updates: range(x.shape[0])),
        Slot("Updates", dtype="any", grad_needs="shape"),
    ],
    samples=[
        Sample((5, 3), ids((7,), 5), (7, 3)),
        Sample((5, 3), ids((7,), 5), (7, 3), overwrite=False),
        Sample((6,), ids((2,), 6), (2,)),
    ],
)
def scatter(
    x: Array, index: Array, updates: Array, *, overwrite: bool = True, xp: ArrayModule
) -> Array:
    """Out = X with row Index[i] replaced by Updates[i]; of repeated indices, the last counts.

    If `overwrite` is false, every update is added to its row instead.
    """
    if overwrite and len(index):
        writers = _last_writers(index, len(x), xp)
        return xp.where(per_row(writers >= 0, x), updates[writers], x)
    out = x.copy()
    xp.add.at(out, index, updates)
    return out


@scatter.shape
def scatter_shape(x: Spec, index: Spec, updates: Spec) -> Spec:
    require(x.ndim and index.ndim == 1, f"X needs rows and Index one axis, not {x} and {index}")
    require(x.dtype == updates.dtype, f"X is {x.dtype}, but Updates is {updates.dtype}")
    expected = x.with_shape(index.size, *x.shape[1:])
    require(updates.shape == expected.shape, f"Updates must have shape {expected}, not {updates}")
    return x


@scatter.backward
def scatter_grad(
    x: Spec, index: Array, updates: Spec, dy: Array, *, overwrite: bool, xp: ArrayModule
) -> tuple[Array, None, Array]:
    if not overwrite:
        return dy, None, dy[index]
    writers = _last_writers(index, len(dy), xp)
    counted = writers[index] == xp.arange(len(index))
    return (
        xp.where(per_row(writers < 0, dy), dy, 0),
        None,
        xp.where(per_row(counted, dy), dy[index], 0),
    )
