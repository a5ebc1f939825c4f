"""Parameter updates, by PyTorch's formulas."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from .. import Array, ArrayModule, Sample, Slot, Spec, Variable, operator, require, uniform
from ..attributes import NonNegative
from ..spec import same_shape


@operator(
    [
        Slot("Param", grad_needs="nothing"),
        Slot("Grad", grad_needs="nothing"),
        Slot("Velocity", optional=True, grad_needs="nothing"),
    ],
    ["Out", Slot("VelocityOut", optional=True)],
    samples=[
        Sample((3, 4), (3, 4), (3, 4), learning_rate=0.1, momentum=0.9),
        Sample((5,), (5,), learning_rate=0.5, weight_decay=0.1),
    ],
)
def sgd(
    param: Array,
    grad: Array,
    velocity: Array | None,
    *,
    learning_rate: NonNegative,
    momentum: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
) -> tuple[Array, Array]:
    """VelocityOut = momentum · Velocity + Grad + weight_decay · Param.

    Out = Param - learning_rate · VelocityOut.
    """
    grad = grad + weight_decay * param if weight_decay else grad
    step = grad if velocity is None else momentum * velocity + grad
    return param - learning_rate * step, step


@sgd.shape
def sgd_shape(param: Spec, grad: Spec, velocity: Spec | None) -> tuple[Spec, Spec]:
    return same_shape(param, grad, velocity or grad), param


@sgd.backward
def sgd_grad(
    dout: Array,
    dvelocity: Array | None,
    *,
    learning_rate: float,
    momentum: float,
    weight_decay: float,
) -> tuple[Array, Array, Array]:
    dstep = (0 if dvelocity is None else dvelocity) - learning_rate * dout
    return dout + weight_decay * dstep if weight_decay else dout, dstep, momentum * dstep


Beta = Annotated[float, Meta(ge=0, lt=1)]


def bias_corrections(step: Array, betas: tuple[float, float], dtype: np.dtype[Any]) -> list[Array]:
    """In float64, where 1 - 0.999 keeps its digits."""
    return [(1 - beta ** step.astype(np.float64)).astype(dtype) for beta in betas]


def adam_update(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    *corrections: Array,
    learning_rate: float,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
    decoupled: bool,
    xp: ArrayModule,
) -> tuple[Array, Array, Array]:
    if weight_decay and decoupled:
        param = param * (1 - learning_rate * weight_decay)
    elif weight_decay:
        grad = grad + weight_decay * param
    mean = mean + (1 - betas[0]) * (grad - mean)
    square = betas[1] * square + (1 - betas[1]) * grad * grad
    spread = xp.sqrt(square) / xp.sqrt(corrections[1]) + epsilon
    return param - learning_rate / corrections[0] * (mean / spread), mean, square


def _adam_sample(step: int, **attrs: Any) -> Sample:
    count = Variable(value=step, dtype="int64")
    return Sample((3, 4), (3, 4), (3, 4), uniform((3, 4), 0, 2), count, **attrs)


@operator(
    [
        *(Slot(name, differentiable=False) for name in ("Param", "Grad", "Mean", "Square")),
        Slot("Step", dtype="int"),
    ],
    ["Out", "MeanOut", "SquareOut"],
    samples=[
        _adam_sample(1),
        _adam_sample(7, learning_rate=0.1, weight_decay=0.2),
        _adam_sample(30, betas=[0.5, 0.9], weight_decay=0.2, decoupled=True),
    ],
)
def adam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step: Array,
    *,
    learning_rate: NonNegative = 1e-3,
    betas: tuple[Beta, Beta] = (0.9, 0.999),
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled: bool = False,
    xp: ArrayModule,
) -> tuple[Array, Array, Array]:
    """Out = Param - learning_rate · m / (√v + epsilon).

    MeanOut and SquareOut are running means of Grad and of its square, and m and v are those over
    1 - beta^Step, where Step counts from 1. `weight_decay` · Param is first added to Grad or, if
    `decoupled` as in AdamW, taken from Param at the learning rate.
    """
    return adam_update(
        *(param, grad, mean, square, *bias_corrections(step, betas, param.dtype)),
        learning_rate=learning_rate,
        betas=betas,
        epsilon=epsilon,
        weight_decay=weight_decay,
        decoupled=decoupled,
        xp=xp,
    )


@adam.shape
def adam_shape(param: Spec, grad: Spec, mean: Spec, square: Spec, step: Spec) -> list[Spec]:
    require(not step.ndim, f"Step must be one number, without axes, not {step}")
    return [same_shape(param, grad, mean, square)] * 3
