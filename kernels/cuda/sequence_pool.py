"""Sequence pooling, in one launch each way."""

from ..arrays import Array, ArrayModule
from ..ops.sequence_pool import sequence_pool
from ..spec import Sequences
from .launch import WARP, blocks_for, compiled, read, servable, team_size

_SOURCE = read("sequence_pool")
_KINDS = ("sum", "average", "max", "first", "last")  # in the order of the source's enum


def _launch(name: str, y: Array, pool_type: str, xp: ArrayModule, *arguments: Array) -> None:
    width = y.size // len(y)
    lanes = team_size(width, WARP)
    kernels = compiled(_SOURCE, xp, y.dtype, WIDTH=width, LANES=lanes, KIND=_KINDS.index(pool_type))
    kernels.launch(name, (len(y) * blocks_for(width, lanes),), *arguments)


@sequence_pool.fast("gpu", when=servable)
def forward(x: Array, *, pool_type: str, sequences: Sequences, xp: ArrayModule, out: Array) -> None:
    _launch("sequence_pool", out, pool_type, xp, out, x, sequences.offsets)


@sequence_pool.fast_backward("gpu", when=servable)
def backward(
    x: Array,
    y: Array,
    dy: Array,
    *,
    pool_type: str,
    sequences: Sequences,
    xp: ArrayModule,
    out: Array,
) -> None:
    _launch("sequence_pool_grad", y, pool_type, xp, out, x, y, dy, sequences.offsets)
