"""Turns a Python formula into CUDA, so that both devices have one definition of it."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from ..kernel import Function, Kernel

_FORMS: dict[Callable[..., Any], str] = {
    np.add: "({} + {})",
    np.subtract: "({} - {})",
    np.multiply: "({} * {})",
    np.divide: "({} / {})",
    np.negative: "(-{})",
    np.greater: "({} > {})",
    np.where: "({} ? {} : {})",
    np.exp: "exp({})",
    np.tanh: "tanh({})",
}


class _Expression(np.lib.mixins.NDArrayOperatorsMixin):
    """C source that grows as NumPy functions and operators are applied to it."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        return _apply(ufunc, operands)

    def __array_function__(self, function: Function, types: Any, operands: Any, _: Any) -> Any:
        return _apply(function, operands)

    def __bool__(self) -> bool:
        raise TypeError("a traced formula cannot branch; use select or xp.where")


def _apply(function: Function, operands: tuple[Any, ...]) -> _Expression:
    # A bare literal is a double, which would widen the whole of a float formula.
    texts = (a.text if isinstance(a, _Expression) else f"T({a!r})" for a in operands)
    return _Expression(_FORMS[function].format(*texts))


_INTRINSICS = {"select": np.where, "_erf": lambda x, xp: _Expression(f"erf({x.text})")}
"""Helpers that a formula may call, and that CUDA has its own way to say."""


def positional(formula: Function) -> list[str]:
    parameters = inspect.signature(formula).parameters.values()
    return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]


def traced(formula: Function, name: str = "", **attrs: Any) -> str:
    """A device function with the formula's positional parameters, and by default its name."""
    names = positional(formula)
    traceable = FunctionType(formula.__code__, formula.__globals__ | _INTRINSICS)
    body = Kernel(traceable)([*map(_Expression, names)], {"xp": np, **attrs}).text
    parameters = ", ".join(f"T {parameter}" for parameter in names)
    return f"__device__ inline T {name or formula.__name__}({parameters}) {{ return {body}; }}\n"
