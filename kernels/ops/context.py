"""Context projection: each row beside its neighbours in the same sequence."""

from .. import Array, ArrayModule, Sample, Sequences, Slot, Spec, operator, require, sequences
from ..attributes import Integer, Positive


def _neighbours(shifts: Array, sequences: Sequences, xp: ArrayModule) -> tuple[Array, Array, Array]:
    """For each row and shift: the shifted row, and the bounds of the row's own sequence."""
    owner = sequences.owner[:, None]
    rows = xp.arange(len(owner))[:, None] + shifts
    return rows, sequences.offsets[owner], sequences.offsets[owner + 1]


def _sources(start: int, length: int, sequences: Sequences, xp: ArrayModule) -> Array:
    """Where each block comes from, among the rows of X followed by those of the padding."""
    rows, first, end = _neighbours(xp.arange(start, start + length), sequences, xp)
    overhang = xp.where(rows < first, rows - first, rows - end)
    return xp.where((first <= rows) & (rows < end), rows, len(rows) + max(0, -start) + overhang)


@operator(
    [Slot("X", grad_needs="shape"), Slot("PaddingWeight", optional=True, grad_needs="shape")],
    samples=[
        Sample(sequences([3, 1, 5], 4), (2, 4), context_start=-1, context_length=3),
        Sample(sequences([1, 0, 6, 2, 0], 3), (4, 3), context_start=-2, context_length=5),
        Sample(sequences([0, 2, 5], 3), context_start=-2, context_length=4),
        Sample(sequences([2, 5], 3), (4, 3), context_start=3, context_length=2),
        Sample(sequences([4, 3], 2), (5, 2), context_start=-5, context_length=2),
        Sample(sequences([1], 3), context_start=0, context_length=1),
    ],
)
def context_projection(
    x: Array,
    padding: Array | None,
    *,
    context_start: Integer,
    context_length: Positive,
    sequences: Sequences,
    xp: ArrayModule,
) -> Array:
    """Block j of Out's row t is row p = t + s + j of the same sequence, for j below L.

    s is context_start and L is context_length, so [n, d] becomes [n, L·d]. Outside a sequence
    of T rows the block is zero, or else a row of PaddingWeight: row B + p before the sequence and
    row B + p - T after it, where B = max(0, -s). PaddingWeight has B + max(0, s + L - 1) rows.
    """
    (rows, width), sources = x.shape, _sources(context_start, context_length, sequences, xp)
    if padding is None:
        padding, sources = xp.zeros((1, width), x.dtype), xp.minimum(sources, rows)
    return xp.concatenate([x, padding])[sources].reshape(rows, context_length * width)


@context_projection.shape
def context_projection_shape(
    x: Spec, padding: Spec | None, *, context_start: int, context_length: int
) -> Spec:
    require(x.offsets, "X must be a batch of sequences, but has no offsets")
    require(x.ndim == 2, f"X must have shape [rows, width], not {x}")
    expected = max(0, -context_start) + max(0, context_start + context_length - 1), x.shape[1]
    require(
        padding is None or padding.shape == expected,
        f"PaddingWeight must have shape {list(expected)} for this context, not {padding}",
    )
    return x.with_row_shape(context_length * x.shape[1])


def data_gradient(blocks: Array, start: int, sequences: Sequences, xp: ArrayModule) -> Array:
    """Each row gathers the blocks that were copied from it."""
    positions = xp.arange(blocks.shape[1])
    readers, first, end = _neighbours(-start - positions, sequences, xp)
    inside = (first <= readers) & (readers < end)
    return xp.where(inside[..., None], blocks[readers * inside, positions], 0).sum(1)


def weight_gradient(
    blocks: Array, padding: Spec, start: int, sequences: Sequences, xp: ArrayModule
) -> Array:
    rows, length, width = blocks.shape
    total = xp.zeros((rows + padding.shape[0], width), "float64")  # every sequence adds to it
    xp.add.at(total, _sources(start, length, sequences, xp), blocks.astype("float64", copy=False))
    return total[rows:].astype(blocks.dtype)


@context_projection.backward
def context_projection_grad(
    x: Spec,
    padding: Spec,
    dy: Array,
    *,
    context_start: int,
    context_length: int,
    sequences: Sequences,
    wanted: tuple[bool, bool],
    xp: ArrayModule,
) -> tuple[Array, Array]:
    blocks = dy.reshape(x.shape[0], context_length, x.shape[1])
    return (
        data_gradient(blocks, context_start, sequences, xp) if wanted[0] else None,
        weight_gradient(blocks, padding, context_start, sequences, xp) if wanted[1] else None,
    )
