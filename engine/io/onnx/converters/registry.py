"""How a converter is declared, and how it reads what must be known while loading.

A converter takes the node's inputs by position and its attributes by name; an attribute that it
does not name is refused. It may also ask for `opset`, the `builder`, the number of `outputs`, and
the `call` of PyTorch that the node came from, which decides its gradient at a kink. It gives a
tensor or an array, or a list of them.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from .....kernels.errors import require
from ..builder import NetTensor

Converter = Callable[..., Any]
F = TypeVar("F", bound=Converter)
Ints = NetTensor | Sequence[int] | None
"""An attribute in early opsets, and an input in later ones."""

CONVERTERS: dict[str, Converter] = {}


def converts(kind: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS[kind] = converter
        return converter

    return register


def ints(source: Ints) -> list[int]:
    return source.known().ravel().tolist() if isinstance(source, NetTensor) else list(source or ())


def number(source: NetTensor) -> Any:
    require(source.spec.size == 1, f"{source.name!r} must be one number, not {source.spec}")
    return source.known().item()


def axes_of(x: NetTensor, axes: Ints) -> list[int]:
    """Counted from the front."""
    found = [x.spec.axis(axis) for axis in ints(axes)]
    require(len(set(found)) == len(found), f"axes {ints(axes)} name one axis twice")
    return found


def require_choice(attribute: str, value: str, supported: Collection[str]) -> None:
    require(value in supported, f"{attribute} {value!r} is not supported")
