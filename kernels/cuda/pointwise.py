"""Runs the plain kernel of an elementwise operator as one launch, by tracing it."""

import functools
from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from ..declaration import Operator
from ..kernel import Function
from .launch import Kernels, cached, servable
from .tracing import positional, traced

_KERNEL = """
KERNEL pointwise(Index count, Out out, {parameters}) {{
  Index i = thread_index();
  if (i < count) out[i] = formula({values});
}}
"""


@cached
def _kernels(formula: Function, xp: ArrayModule, dtype: np.dtype[Any], **attrs: Any) -> Kernels:
    parameters = ", ".join(f"In {name}" for name in positional(formula))
    values = ", ".join(f"{name}[i]" for name in positional(formula))
    kernel = _KERNEL.format(parameters=parameters, values=values)
    return Kernels(traced(formula, "formula", **attrs) + kernel, xp, dtype)


def launch_pointwise(
    formula: Function, *inputs: Array, xp: ArrayModule, out: Array, **attrs: Any
) -> None:
    _kernels(formula, xp, out.dtype, **attrs).each("pointwise", out.size, out, *inputs)


def fuse(*operators: Operator | None) -> None:
    """Give each of these operators, which have no attributes, its traced kernel."""
    for declared in filter(None, operators):
        declared.fast("gpu", when=servable)(
            functools.partial(launch_pointwise, declared.plain.function)
        )
