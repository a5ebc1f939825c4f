"""`gather` along the first axis, which is how an exported model looks up its embeddings."""

from ..arrays import Array
from ..ops.indexing import gather
from ..spec import Spec
from .lookup import fused_lookup, fused_lookup_grad
from .rows import as_rows


def _takes_rows(x: Spec, index: Spec, *_dy: Spec, axis: int) -> bool:
    return x.is_float and x.size > 0 and x.axis(axis) == 0


@gather.fast("cpu", when=_takes_rows)
def gather_rows(x: Array, index: Array, *, out: Array) -> None:
    fused_lookup(as_rows(x), index.ravel() % len(x), out=out)


@gather.fast_backward("cpu", when=_takes_rows)
def gather_rows_grad(x: Spec, index: Array, dy: Array, *, out: tuple[Array, None]) -> None:
    table = as_rows(out[0])
    fused_lookup_grad(x.with_shape(*table.shape), index.ravel() % len(table), dy, out=(table, None))
