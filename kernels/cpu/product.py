"""Large matrix products, shared among our threads."""

import math

import numpy as np

from ..arrays import Array
from ..ops.product import as_matrix, linear, matmul, mul
from ..spec import Spec
from .elementwise import evaluate, same
from .gemm import FLOPS_PER_ELEMENT, gemm, suits
from .threads import one_blas_thread, share, share_sum

_THREADED = 1 << 18
"""With more multiply-adds than this, BLAS would start its own threads."""


def _rows(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a[start:stop], b, out=out[start:stop])


def _columns(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a, b[:, start:stop], out=out[:, start:stop])


def _inner(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    np.matmul(a[:, start:stop], b[start:stop], out=out)


def _work(a: Array, b: Array, out: Array) -> int:
    return int(out.size * a.shape[-1] // FLOPS_PER_ELEMENT + a.size + b.size + out.size)


def product(a: Array, b: Array, out: Array) -> None:
    (gemm if suits(out) else _by_blas)(a, b, out)


@one_blas_thread()
def _by_blas(a: Array, b: Array, out: Array) -> None:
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
    return x.shape[0] * y.size > _THREADED


@mul.fast("cpu", when=_is_large)
def shared_mul(x: Array, y: Array, *, out: Array) -> None:
    product(x.reshape(len(x), len(y)), y, out)


@mul.fast_backward("cpu", when=_is_large)
def shared_mul_grad(x: Array, y: Array, dout: Array, *, out: tuple[Array, Array]) -> None:
    dx, dy = out
    flat = len(x), len(y)
    if dx is not None:
        product(dout, y.T, dx.reshape(flat))
    if dy is not None:
        product(x.reshape(flat).T, dout, dy)


def _by_one_matrix(x: Spec, y: Spec, *_dout: Spec) -> bool:
    return y.ndim == 2 <= x.ndim and x.size * y.shape[1] > _THREADED


@matmul.fast("cpu", when=_by_one_matrix)
def shared_matmul(x: Array, y: Array, *, out: Array) -> None:
    product(as_matrix(x), y, as_matrix(out))


@matmul.fast_backward("cpu", when=_by_one_matrix)
def shared_matmul_grad(x: Array, y: Array, dout: Array, *, out: tuple[Array, Array]) -> None:
    shared_linear_grad(x, y, None, dout, transposed=False, out=(*out, None))


def _is_large_layer(x: Spec, w: Spec, *_others: Spec | None) -> bool:
    return math.prod(x.shape[:-1]) * w.size > _THREADED


@linear.fast("cpu", when=_is_large_layer)
def shared_linear(x: Array, w: Array, bias: Array | None, *, transposed: bool, out: Array) -> None:
    x, w, out = as_matrix(x), w.T if transposed else w, as_matrix(out)
    if suits(out):
        gemm(x, w, out, bias)
    else:
        _by_blas(x, w, out)
        out += 0 if bias is None else bias


@linear.fast_backward("cpu", when=_is_large_layer)
def shared_linear_grad(
    x: Array, w: Array, bias: Spec | None, dout: Array, *, transposed: bool, out: tuple[Array, ...]
) -> None:
    (dx, dw, dbias), x, dout = out, as_matrix(x), as_matrix(dout)
    if dbias is not None:
        evaluate(same, [dout], [dbias])
    if dw is not None:
        product(*((dout.T, x) if transposed else (x.T, dout)), dw)
    if dx is not None:
        product(dout, w if transposed else w.T, as_matrix(dx))


def _is_stacked(x: Spec, y: Spec, *_dout: Spec) -> bool:
    alike = x.ndim == y.ndim > 2 and x.shape[:-2] == y.shape[:-2]
    return alike and x.size * y.shape[-1] > _THREADED


@matmul.fast("cpu", when=_is_stacked)
def stacked_matmul(x: Array, y: Array, *, out: Array) -> None:
    gemm(x, y, out)


@matmul.fast_backward("cpu", when=_is_stacked)
def stacked_matmul_grad(x: Array, y: Array, dout: Array, *, out: tuple[Array, Array]) -> None:
    for a, b, gradient in (dout, y.mT, out[0]), (x.mT, dout, out[1]):
        if gradient is not None:
            gemm(a, b, gradient)
