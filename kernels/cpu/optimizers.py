"""An optimizer's update in one loop, which in training also writes over its state."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from ..declaration import Operator
from ..ops.optimizers import adam, adam_update, bias_corrections, sgd
from ..spec import Spec
from .elementwise import Formula, evaluate, repays
from .vector import where


def _adam(*values: Array, **attrs: Any) -> tuple[Array, ...]:
    return adam_update(*values, xp=np, **attrs)


def _corrected(values: Sequence[Array], betas: tuple[float, float]) -> list[Array]:
    """Adam's inputs, with its bias corrections in place of the step."""
    *tensors, step = values
    return [*tensors, *map(np.asarray, bias_corrections(step, betas, tensors[0].dtype))]


@adam.fast("cpu", when=lambda param, *_others: repays(param))
def fused_adam(
    *values: Array,
    learning_rate: float,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
    decoupled: bool,
    out: tuple[Array, ...],
) -> None:
    attrs = {"learning_rate": learning_rate, "betas": betas, "epsilon": epsilon}
    inputs = _corrected(values, betas)
    evaluate(_adam, inputs, out, weight_decay=weight_decay, decoupled=decoupled, **attrs)


def _has_velocity(param: Spec, grad: Spec, velocity: Spec | None) -> bool:
    return velocity is not None and repays(param)


@sgd.fast("cpu", when=_has_velocity)
def fused_sgd(
    *values: Array,
    learning_rate: float,
    momentum: float,
    weight_decay: float,
    out: tuple[Array, ...],
) -> None:
    attrs = {"learning_rate": learning_rate, "momentum": momentum, "weight_decay": weight_decay}
    evaluate(sgd.plain.function, values, out, **attrs)


def is_finite(x: Array) -> bool:
    evaluate(_misfits, [x], [count := np.empty((), x.dtype)])
    return not count


def update_in_place(
    optimizer: Operator,
    state: Sequence[Array],
    gradient: Array,
    step: Array,
    attrs: Mapping[str, Any],
) -> list[bool]:
    """Whether each of `state` got only finite values. Where one did not, all keep the old."""
    parameter, *slots = state
    formula, inputs = sgd.plain.function, [parameter, gradient, *slots]
    if optimizer is adam:
        formula, inputs = _adam, _corrected([*inputs, step], attrs["betas"])
    counts = [np.empty((), parameter.dtype) for _ in state]
    evaluate(_guarded, inputs, [*state, *counts], update=formula, **attrs)
    return [not count for count in counts]


def _guarded(
    parameter: Any, gradient: Any, *others: Any, update: Formula, **attrs: Any
) -> list[Any]:
    news = update(parameter, gradient, *others, **attrs)
    is_sound = functools.reduce(np.bitwise_and, (abs(new) < math.inf for new in news))
    kept = (where(is_sound, new, old) for new, old in zip(news, (parameter, *others)))
    return [*kept, *_misfits(*news)]


def _misfits(*values: Any) -> list[Any]:
    return [where(abs(value) < math.inf, 0, 1) for value in values]
