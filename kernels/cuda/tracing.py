"""Turns a Python formula into CUDA, so that both devices have one definition of it."""

import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ..kernel import Function, Kernel
from ..symbols import Symbol

_FORMS: dict[Callable[..., Any], str] = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.divide: "{} / {}",
    np.negative: "-{}",
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.bitwise_and: "{} && {}",
    np.where: "{} ? {} : {}",
    np.maximum: "maximum({}, {})",
    np.clip: "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
    np.sign: "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    np.absolute: "fabs({})",
    np.sqrt: "sqrt({})",
    np.exp: "exp({})",
    np.log: "log({})",
    np.log1p: "log1p({})",
    np.tanh: "tanh({})",
    Symbol.erf: "erf({})",
}
_INFINITIES = {math.inf: "(-LOWEST)", -math.inf: "LOWEST"}


def statements(formula: Function, inputs: Sequence[str]) -> tuple[str, list[str]]:
    """C source that computes `formula` of these expressions, and a name for each of its results."""
    lines: list[str] = []

    class Value(Symbol):
        def emit(self, function: Callable[..., Any], *operands: Any) -> "Value":
            return named(_FORMS[function].format(*map(_text, operands)))

    def named(expression: str) -> Value:
        lines.append(f"T v{len(lines)} = {expression};")
        return Value(f"v{len(lines) - 1}")

    results = formula(*map(named, inputs))
    return " ".join(lines), list(map(_text, results))


def _text(operand: Any) -> str:
    if isinstance(operand, Symbol):
        return str(operand.code)
    # A bare literal is a double, which would widen the whole of a float formula.
    return _INFINITIES.get(operand) or f"T({operand!r})"


def positional(formula: Function) -> list[str]:
    parameters = inspect.signature(formula).parameters.values()
    return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]


def traced(formula: Function, name: str = "", **attrs: Any) -> str:
    """A device function with the formula's positional parameters, and by default its name."""
    names = positional(formula)
    kernel = Kernel(FunctionType(formula.__code__, formula.__globals__ | {"select": np.where}))
    body, (result,) = statements(lambda *xs: [kernel(list(xs), {"xp": np, **attrs})], names)
    parameters = ", ".join(f"T {parameter}" for parameter in names)
    head = f"__device__ inline T {name or formula.__name__}({parameters})"
    return f"{head} {{ {body} return {result}; }}\n"
