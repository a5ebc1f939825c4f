"""prelu in one pass, and both of its gradients in another."""

import math

import numpy as np

from ..arrays import Array
from ..formulas import prelu_dalpha, prelu_dx, prelu_value
from ..ops.prelu import prelu
from .jit import compiled, inlined
from .rows import copy_row
from .threads import share, share_sum

_LONGEST_RUN = 4096  # so that a float32 sum stays accurate


@inlined
def _next_run(position: int, stop: int, repeats: int, count: int) -> tuple[int, int]:
    """The index of the alpha at `position`, and the end of the run that one loop can take.

    If each alpha repeats, a run shares one. Otherwise a run walks along them.
    """
    period = repeats if repeats > 1 else count
    end = min(position - position % period + period, position + _LONGEST_RUN, stop)
    return position // repeats % count, end


@compiled
def _forward(x: Array, alpha: Array, y: Array, repeats: int, position: int, stop: int) -> None:
    while position < stop:
        index, end = _next_run(position, stop, repeats, len(alpha))
        xs, ys, alphas = x[position:end], y[position:end], alpha[index:]
        if repeats > 1:
            shared = alphas[0]
            for i in range(len(xs)):
                ys[i] = prelu_value(xs[i], shared)
        else:
            for i in range(len(xs)):
                ys[i] = prelu_value(xs[i], alphas[i])
        position = end


@compiled
def _backward(
    x: Array,
    alpha: Array,
    dy: Array,
    repeats: int,
    dx: Array,
    sums: Array,
    position: int,
    stop: int,
) -> None:
    dalpha, zero = np.zeros(len(alpha)), x.dtype.type(0)
    while position < stop:
        index, end = _next_run(position, stop, repeats, len(alpha))
        xs, dys, dxs = x[position:end], dy[position:end], dx[position:end]
        alphas, dalphas = alpha[index:], dalpha[index:]
        if repeats > 1:
            shared, total = alphas[0], zero
            for i in range(len(xs)):
                total += prelu_dalpha(xs[i], dys[i], zero)
                dxs[i] = prelu_dx(xs[i], shared, dys[i])
            dalphas[0] += total
        else:
            for i in range(len(xs)):
                dalphas[i] += prelu_dalpha(xs[i], dys[i], zero)
                dxs[i] = prelu_dx(xs[i], alphas[i], dys[i])
        position = end
    copy_row(dalpha, sums)


def _repeats(x: Array, alpha: Array, mode: str) -> int:
    """How many neighbouring elements share an alpha."""
    return int(x.size if alpha.size == 1 else math.prod(x.shape[2:]) if mode == "channel" else 1)


@prelu.fast("cpu")
def fused_prelu(x: Array, alpha: Array, *, mode: str, out: Array) -> None:
    share(_forward, x.size, x.size, x.ravel(), alpha.ravel(), out.ravel(), _repeats(x, alpha, mode))


@prelu.fast_backward("cpu")
def fused_prelu_grad(
    x: Array, alpha: Array, dy: Array, *, mode: str, out: tuple[Array, Array]
) -> None:
    dx, dalpha = out
    flat_dx = np.empty(x.size, x.dtype) if dx is None else dx.ravel()
    sums = np.empty(alpha.size, x.dtype) if dalpha is None else dalpha.ravel()
    given = x.ravel(), alpha.ravel(), dy.ravel(), _repeats(x, alpha, mode)
    share_sum(_backward, x.size, x.size, *given, flat_dx, sums)
