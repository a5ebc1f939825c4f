"""What a check may be told, whether it is of a function, an operator or a net."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...kernels import errors

UserFunction = Callable[..., Any]
Reference = UserFunction | tuple[UserFunction, UserFunction]
Choice = int | str
"""An input's position or name."""
Sweep = int | Sequence[int | Sequence[int]]
"""How many sizes to draw, or the sizes themselves."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `gradcheck`, which describes them."""

    kwargs: Mapping[str, Any] | None = None
    wrt: Choice | Sequence[Choice] | None = None
    require: float | None = None
    reference: Reference | None = None
    reset: Callable[[], object] | None = None
    widen: bool = True
    contracts: bool = True
    overwrites_dy: bool | None = None
    sweep: Sweep | None = None

    def __post_init__(self) -> None:
        kwargs, require = self.kwargs, self.require
        errors.require(kwargs is None or isinstance(kwargs, Mapping), "kwargs must be a dict")
        errors.require(require is None or require > 0, f"require must be above 0, but is {require}")
