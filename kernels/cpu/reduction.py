"""The mean, shared among threads."""

from ..arrays import Array
from ..ops.reduction import mean
from ..spec import Spec
from .jit import compiled
from .rows import total
from .threads import share


@compiled
def _sum(x: Array, start: int, stop: int) -> float:
    part: float = total(x[start:stop])
    return part


@compiled
def _fill(x: Array, value: float, start: int, stop: int) -> None:
    x[start:stop] = value


@mean.fast("cpu")
def shared_mean(x: Array, *, out: Array) -> None:
    out[0] = sum(share(_sum, x.size, x.size, x.ravel())) / x.size


@mean.fast_backward("cpu")
def shared_mean_grad(x: Spec, dy: Array, *, out: Array) -> None:
    share(_fill, out.size, out.size, out.ravel(), dy.item() / out.size)
