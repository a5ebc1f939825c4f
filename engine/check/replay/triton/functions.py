"""The functions of Triton's `math` and of libdevice, each with its derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .....kernels.arrays import Array

DerivativeRule = tuple[Callable[..., Array], ...]
"""A function, and then its derivative by each argument, from the arguments and the result."""


def _special(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


def _zero(*_: Array) -> float:
    return 0.0


def _share(mine: Array, other: Array, result: Array) -> Array:
    """A tie is split, as in PyTorch."""
    return (mine == result) / (1.0 + (other == result))


def _extreme(function: Callable[..., Array]) -> DerivativeRule:
    return function, lambda a, b, y: _share(a, b, y), lambda a, b, y: _share(b, a, y)


_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
RULES: dict[str, DerivativeRule] = {
    "add": (np.add, lambda a, b, y: 1.0, lambda a, b, y: 1.0),
    "sub": (np.subtract, lambda a, b, y: 1.0, lambda a, b, y: -1.0),
    "mul": (np.multiply, lambda a, b, y: b, lambda a, b, y: a),
    "div": (np.divide, lambda a, b, y: 1 / b, lambda a, b, y: -y / b),
    "fmod": (np.fmod, lambda a, b, y: 1.0, lambda a, b, y: -np.trunc(a / b)),
    "fma": (
        lambda a, b, c: a * b + c,
        lambda a, b, c, y: b,
        lambda a, b, c, y: a,
        lambda a, b, c, y: 1.0,
    ),
    "max": _extreme(np.fmax),
    "min": _extreme(np.fmin),
    "maximum": _extreme(np.maximum),
    "minimum": _extreme(np.minimum),
    "pow": (np.power, lambda a, b, y: b * a ** (b - 1), lambda a, b, y: y * np.log(a)),
    "hypot": (np.hypot, lambda a, b, y: a / y, lambda a, b, y: b / y),
    "atan2": (
        np.arctan2,
        lambda a, b, y: b / (a * a + b * b),
        lambda a, b, y: -a / (a * a + b * b),
    ),
    "copysign": (np.copysign, lambda a, b, y: np.sign(a * y), _zero),
    "neg": (np.negative, lambda x, y: -1.0),
    "abs": (np.abs, lambda x, y: np.sign(x)),
    "rcp": (np.reciprocal, lambda x, y: -y * y),
    "sqrt": (np.sqrt, lambda x, y: 0.5 / y),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x, y: -0.5 * y / x),
    "cbrt": (np.cbrt, lambda x, y: y / (3 * x)),
    "exp": (np.exp, lambda x, y: y),
    "exp2": (np.exp2, lambda x, y: _LN2 * y),
    "exp10": (lambda x: 10.0**x, lambda x, y: _LN10 * y),
    "expm1": (np.expm1, lambda x, y: np.exp(x)),
    "log": (np.log, lambda x, y: 1 / x),
    "log2": (np.log2, lambda x, y: 1 / (_LN2 * x)),
    "log10": (np.log10, lambda x, y: 1 / (_LN10 * x)),
    "log1p": (np.log1p, lambda x, y: 1 / (1 + x)),
    "sin": (np.sin, lambda x, y: np.cos(x)),
    "cos": (np.cos, lambda x, y: -np.sin(x)),
    "tan": (np.tan, lambda x, y: 1 + y * y),
    "asin": (np.arcsin, lambda x, y: 1 / np.sqrt(1 - x * x)),
    "acos": (np.arccos, lambda x, y: -1 / np.sqrt(1 - x * x)),
    "atan": (np.arctan, lambda x, y: 1 / (1 + x * x)),
    "sinh": (np.sinh, lambda x, y: np.cosh(x)),
    "cosh": (np.cosh, lambda x, y: np.sinh(x)),
    "tanh": (np.tanh, lambda x, y: 1 - y * y),
    "asinh": (np.arcsinh, lambda x, y: 1 / np.sqrt(x * x + 1)),
    "acosh": (np.arccosh, lambda x, y: 1 / np.sqrt(x * x - 1)),
    "atanh": (np.arctanh, lambda x, y: 1 / (1 - x * x)),
    "erf": (_special(torch.erf), lambda x, y: _ERF * np.exp(-x * x)),
    "erfc": (_special(torch.erfc), lambda x, y: -_ERF * np.exp(-x * x)),
    "erfcx": (_special(torch.special.erfcx), lambda x, y: 2 * x * y - _ERF),
    "erfinv": (_special(torch.erfinv), lambda x, y: np.exp(y * y) / _ERF),
    "normcdf": (_special(torch.special.ndtr), lambda x, y: np.exp(-x * x / 2) * _ERF / 8**0.5),
    "lgamma": (_special(torch.lgamma), lambda x, y: _special(torch.digamma)(x)),
    "saturate": (lambda x: np.clip(x, 0, 1), lambda x, y: x == y),
    "floor": (np.floor, _zero),
    "ceil": (np.ceil, _zero),
    "trunc": (np.trunc, _zero),
    "rint": (np.rint, _zero),
    "round": (lambda x: np.copysign(np.floor(abs(x) + 0.5), x), _zero),
}
PREDICATES = {
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "signbit": np.signbit,
}
_ALIASES = {"divide": "div", "nearbyint": "rint", "saturatef": "saturate"}


def rule_for(name: str) -> str | None:
    """libdevice's fast variants, and those that round one way, are the same function to us."""
    if name.startswith("fast_"):
        name = name.removeprefix("fast_").removesuffix("f")
    stem, _, suffix = name.partition("_")
    name = stem if suffix in ("rn", "rz", "rd", "ru") else name
    name = _ALIASES.get(name, name)
    return name if name in RULES else None
