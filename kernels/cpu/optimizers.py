"""Adam's update in one loop."""

from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.optimizers import adam, adam_update, bias_corrections
from .elementwise import evaluate, repays


def _update(*values: Array, **attrs: Any) -> tuple[Array, ...]:
    return adam_update(*values, xp=np, **attrs)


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
    *tensors, step = values
    corrections = [np.asarray(each) for each in bias_corrections(step, betas, out[0].dtype)]
    attrs = {"learning_rate": learning_rate, "betas": betas, "epsilon": epsilon}
    evaluate(
        _update,
        [*tensors, *corrections],
        out,
        weight_decay=weight_decay,
        decoupled=decoupled,
        **attrs,
    )
