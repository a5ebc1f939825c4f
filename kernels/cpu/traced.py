"""Gives an elementwise operator a generated loop, as a chain of one step would have."""

import inspect
from typing import Any

import numpy as np

from ..arrays import Array
from ..declaration import Operator
from ..ops.chain import Step
from .elementwise import evaluate, repays


def _value(*xs: Array, step: Step) -> list[Array]:
    return [step.value(list(xs), np)]


def _gradients(*values: Array, step: Step, arity: int) -> list[Array]:
    """An operator keeps its inputs, its output or neither, and looks at nothing else."""
    return step.gradients(list(values[:arity]), values[0], values[-1], np)


def vectorise(declared: Operator, *, backward: bool = True) -> None:
    def forward(*xs: Array, out: Array, **attrs: Any) -> None:
        evaluate(_value, xs, [out], step=Step(declared.type, **attrs))

    def gradients(*values: Array, out: Any, **attrs: Any) -> None:
        outputs = out if isinstance(out, tuple) else [out]
        step = Step(declared.type, **attrs)
        evaluate(_gradients, values, outputs, step=step, arity=len(outputs))

    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("out", *declared.attributes)
    ]
    for kernel in forward, gradients:  # a kernel gets the keywords that it names
        vars(kernel)["__signature__"] = inspect.Signature(keywords)
    declared.fast("cpu", when=repays, overwrites="X")(forward)
    if backward:
        declared.fast_backward("cpu", when=repays, overwrites="Out@GRAD")(gradients)
