"""A generated loop for each chain, traced from the plain kernels."""

from .. import fused_formulas
from ..arrays import Array
from ..ops.chain import (
    Step,
    add_activation,
    elementwise_chain,
)
from ..spec import Spec
from .elementwise import evaluate


@elementwise_chain.fast("cpu", overwrites="X")
def generated_chain(xs: list[Array], *, steps: tuple[Step, ...], out: Array) -> None:
    evaluate(fused_formulas.chain, xs, [out], steps=steps)


@elementwise_chain.fast_backward("cpu", overwrites="Out@GRAD")
def generated_chain_grad(
    xs: list[Array], dy: Array, *, steps: tuple[Step, ...], out: list[Array]
) -> None:
    evaluate(fused_formulas.chain_grad, [*xs, dy], out, steps=steps)


@add_activation.fast("cpu", overwrites="X")
def generated_activation(
    xs: list[Array], *, activation: str, min: float | None, max: float | None, out: Array
) -> None:
    evaluate(fused_formulas.activated, xs, [out], activation=activation, min=min, max=max)


@add_activation.fast_backward("cpu", overwrites="Out@GRAD")
def generated_activation_grad(
    xs: list[Spec],
    y: Array,
    dy: Array,
    *,
    activation: str,
    min: float | None,
    max: float | None,
    out: list[Array],
) -> None:
    evaluate(
        fused_formulas.activated_grad,
        [y, dy],
        out,
        count=len(xs),
        activation=activation,
        min=min,
        max=max,
    )
