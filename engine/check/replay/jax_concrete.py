"""Outside `jit`, a custom rule may call NumPy or branch on values. It is replayed by callbacks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..frameworks.plain import Tensor
from .jax_interpreter import is_inexact

JaxFunction = Callable[..., list[Tensor]]
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def call_of(
    taped: JaxFunction, original: JaxFunction, xs: list[Tensor], avals: Sequence[Any]
) -> list[Tensor]:
    """What NumPy computed is on the tape as a constant, so such a tape is of no use."""
    with suppress(Exception):  # if it is for another reason, the forward is still of use
        try:
            jax.eval_shape(lambda xs: _pulled(original, xs, _zeros(avals)), xs)
        except _NEEDS_VALUES:
            return _by_callbacks(original, xs, avals)
    return taped(*xs)


def _by_callbacks(function: JaxFunction, xs: list[Tensor], avals: Sequence[Any]) -> list[Tensor]:
    def called(host: Callable[..., Any], typed: Sequence[Any], *args: Any) -> list[Tensor]:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in typed]

        def on_host(*args: Any) -> list[Tensor]:
            return [np.asarray(y, shape.dtype) for y, shape in zip(host(*args), shapes)]

        return list(jax.pure_callback(on_host, shapes, *args, vmap_method="sequential"))

    def backward(xs: Sequence[Tensor], dys: list[Tensor]) -> tuple[Tensor | None, ...]:
        floats = list(filter(is_inexact, xs))
        dxs = iter(called(partial(_pulled, function), floats, xs, list(filter(is_inexact, dys))))
        return tuple(next(dxs) if is_inexact(x) else None for x in xs)

    forward = partial(called, lambda *xs: _linearized(function, xs)[2], avals)
    custom = jax.custom_vjp(lambda *xs: forward(*xs))
    custom.defvjp(lambda *xs: (forward(*xs), xs), backward)
    return list(custom(*map(jnp.asarray, xs)))


def _linearized(function: JaxFunction, xs: Sequence[Tensor]) -> Any:
    def of_floats(*floats: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        each = iter(floats)
        ys = function(*(next(each) if is_inexact(x) else x for x in xs))
        return list(filter(is_inexact, ys)), ys

    return jax.vjp(of_floats, *filter(is_inexact, xs), has_aux=True)


def _pulled(function: JaxFunction, xs: Sequence[Tensor], dys: list[Tensor]) -> list[Tensor]:
    return list(_linearized(function, xs)[1](dys))


def _zeros(avals: Sequence[Any]) -> list[Tensor]:
    return [jnp.zeros(x.shape, x.dtype) for x in avals if is_inexact(x)]
