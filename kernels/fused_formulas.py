"""The plain kernels of fused elementwise ops, on flat lists, for both devices to trace."""

from typing import Any

import numpy as np

from .ops.chain import (
    Step,
    add_activation,
    add_activation_grad,
    elementwise_chain,
    elementwise_chain_grad,
)


def chain(*xs: Any, steps: tuple[Step, ...]) -> list[Any]:
    return [elementwise_chain.plain.function(xs, steps=steps, xp=np)]


def chain_grad(*values: Any, steps: tuple[Step, ...]) -> list[Any]:
    return elementwise_chain_grad(list(values[:-1]), values[-1], steps=steps, xp=np)


def activated(*xs: Any, **attrs: Any) -> list[Any]:
    return [add_activation.plain.function(xs, xp=np, **attrs)]


def activated_grad(y: Any, dy: Any, *, count: int, **attrs: Any) -> list[Any]:
    return add_activation_grad([y] * count, y, dy, xp=np, **attrs)
