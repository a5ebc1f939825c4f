"""Large matrix products, shared among our threads."""

import numpy as np

from ..arrays import Array
from ..ops.product import mul
from ..spec import Spec
from . import threads
from .threads import one_blas_thread, share, share_sum

FLOPS_PER_ELEMENT = 32
"""Multiply-adds that BLAS does in the time that moving one element takes."""


def _rows(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a[start:stop], b, out=out[start:stop])


def _columns(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a, b[:, start:stop], out=out[:, start:stop])


def _inner(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a[:, start:stop], b[start:stop], out=out)


def _whole(products: list[tuple[Array, Array, Array]], start: int, stop: int) -> None:
    for a, b, out in products[start:stop]:
        np.matmul(a, b, out=out)


def _work(a: Array, b: Array, out: Array) -> int:
    return int(out.size * len(b) // FLOPS_PER_ELEMENT + a.size + b.size + out.size)


@one_blas_thread()
def product(a: Array, b: Array, out: Array) -> None:
    """Cut along the longest axis, so that what every thread must pack is the smallest operand."""
    (rows, inner), columns = a.shape, b.shape[1]
    work = _work(a, b, out)
    if inner > 4 * max(rows, columns):
        share_sum(_inner, inner, work, a, b, out)
    elif rows >= columns:
        share(_rows, rows, work, a, b, out)
    else:
        share(_columns, columns, work, a, b, out)


def _is_large(x: Spec, y: Spec, *_dout: Spec) -> bool:
    """Large enough that BLAS would start its own threads."""
    return x.shape[0] * y.size > 1 << 18


@mul.fast("cpu", when=_is_large)
def shared_mul(x: Array, y: Array, *, out: Array) -> None:
    product(x.reshape(len(x), len(y)), y, out)


@mul.fast_backward("cpu", when=_is_large)
def shared_mul_grad(x: Array, y: Array, dout: Array, *, out: tuple[Array, Array]) -> None:
    dx, dy = out
    flat = len(x), len(y)
    products = [] if dx is None else [(dout, y.T, dx.reshape(flat))]
    products += [] if dy is None else [(x.reshape(flat).T, dout, dy)]
    if len(products) == threads.THREADS:  # one each, so that no operand is packed twice
        with one_blas_thread():
            share(_whole, len(products), _work(*products[0]), products)
    else:
        for operands in products:
            product(*operands)
