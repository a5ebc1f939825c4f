"""Fused elementwise ops in one launch each, traced from their plain kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import fused_formulas
from ..arrays import Array, ArrayModule
from ..kernel import Function
from ..ops.broadcasting import unbroadcast
from ..ops.chain import Step, add_activation, elementwise_chain
from ..spec import Shape, Spec
from .launch import Kernels, cached, servable
from .tracing import statements

_KERNEL = """
KERNEL chain(Index count, {parameters}) {{
  Index i = thread_index();
  if (i < count) {{ {body} }}
}}
"""


def _place(shape: Shape, whole: Shape) -> str:
    """Where element i of `whole` lies in a dense array that broadcasts to it."""
    if math.prod(shape) == math.prod(whole):
        return "i"

    def coordinate(axis: int) -> str:
        """Without the batch size, so that another one compiles nothing."""
        quotient = f"i / {math.prod(whole[axis:][1:])}"
        return quotient if axis == -len(whole) else f"{quotient} % {whole[axis]}"

    terms = (
        f"{coordinate(k)} * {math.prod(shape[k:][1:])}"
        for k in range(-len(shape), 0)
        if shape[k] > 1
    )
    return " + ".join(terms) or "0"


@cached
def _kernels(
    formula: Function,
    xp: ArrayModule,
    dtype: np.dtype[Any],
    places: tuple[str, ...],
    **attrs: Any,
) -> Kernels:
    reads = [f"x{k}[{place}]" for k, place in enumerate(places)]
    body, results = statements(functools.partial(formula, **attrs), reads)
    body += "".join(f" if (y{k}) y{k}[i] = {result};" for k, result in enumerate(results))
    parameters = [
        *(f"In x{k}" for k in range(len(reads))),
        *(f"Out y{k}" for k in range(len(results))),
    ]
    return Kernels(_KERNEL.format(parameters=", ".join(parameters), body=body), xp, dtype)


def _launch(
    formula: Function,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    xp: ArrayModule,
    **attrs: Any,
) -> None:
    """The gradient of an input that was broadcast is written whole, and then summed."""
    whole, dtype = np.broadcast_shapes(*(x.shape for x in inputs)), inputs[0].dtype
    size, places = math.prod(whole), tuple(_place(x.shape, whole) for x in inputs)
    terms = [y if y is None or y.size == size else xp.empty(whole, dtype) for y in outputs]
    _kernels(formula, xp, dtype, places, **attrs).each("chain", size, *inputs, *terms)
    for y, each in zip(outputs, terms):
        if y is not each:
            y[...] = unbroadcast(each, y.shape)


def _servable(xs: list[Spec], *others: Spec) -> bool:
    return servable(*xs, *others)


@elementwise_chain.fast("gpu", when=_servable)
def forward(xs: list[Array], *, steps: tuple[Step, ...], xp: ArrayModule, out: Array) -> None:
    _launch(fused_formulas.chain, xs, [out], xp, steps=steps)


@elementwise_chain.fast_backward("gpu", when=_servable)
def backward(
    xs: list[Array], dy: Array, *, steps: tuple[Step, ...], xp: ArrayModule, out: list[Array]
) -> None:
    _launch(fused_formulas.chain_grad, [*xs, dy], out, xp, steps=steps)


@add_activation.fast("gpu", when=_servable)
def activated(
    xs: list[Array],
    *,
    activation: str,
    min: float | None,
    max: float | None,
    xp: ArrayModule,
    out: Array,
) -> None:
    _launch(fused_formulas.activated, xs, [out], xp, activation=activation, min=min, max=max)


@add_activation.fast_backward("gpu", when=_servable)
def activated_grad(
    xs: list[Spec],
    y: Array,
    dy: Array,
    *,
    activation: str,
    min: float | None,
    max: float | None,
    xp: ArrayModule,
    out: list[Array],
) -> None:
    attrs = {"count": len(xs), "activation": activation, "min": min, "max": max}
    _launch(fused_formulas.activated_grad, [y, dy], out, xp, **attrs)
