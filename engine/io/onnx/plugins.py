"""Converters that plugins register. Registering one does not import onnx, which is slow."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

PLUGIN_CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}


def onnx_converter(op_type: str, domain: str = "") -> Callable[[F], F]:
    """Have the decorated function convert the ONNX nodes of this type and domain.

    It takes a tensor for each input, or None for an empty one, and the attributes by name. It
    returns a tensor, or a list of them. `x.op("type", *others, **attrs)` applies a registered
    operator, and `x.like(values)` makes a constant. A tensor has a `shape`, and arithmetic.
    """

    def register(converter: F) -> F:
        PLUGIN_CONVERTERS["" if domain == "ai.onnx" else domain, op_type] = converter
        return converter

    return register
