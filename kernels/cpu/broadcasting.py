"""Products of equal shapes, shared among threads."""

import numpy as np

from ..arrays import Array
from ..ops.broadcasting import elementwise_mul
from ..spec import Spec
from .threads import share_ufunc


def _equal_shapes(x: Spec, y: Spec, *_dout: Spec) -> bool:
    return x.shape == y.shape


@elementwise_mul.fast("cpu", when=_equal_shapes)
def shared_mul(x: Array, y: Array, *, out: Array) -> None:
    share_ufunc(np.multiply, x, y, out)


@elementwise_mul.fast_backward("cpu", when=_equal_shapes)
def shared_mul_grad(x: Array, y: Array, dout: Array, *, out: tuple[Array, Array]) -> None:
    for gradient, other in zip(out, (y, x)):
        if gradient is not None:
            share_ufunc(np.multiply, dout, other, gradient)
