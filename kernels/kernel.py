"""A function of an operator, called with just the keywords that it names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .concurrency import cached_property

Function = Callable[..., Any]

OPT_INS = frozenset({"xp", "out", "wanted", "sequences", "seed", "subnet_context"})
"""Keywords that the engine supplies. Any other keyword of a forward kernel is an attribute."""


def keyword_parameters(function: Function) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


@dataclass(frozen=True)
class Kernel:
    function: Function
    device: str | None = None
    """None for the plain kernel, which serves every device; else "cpu" or "gpu"."""
    when: "Kernel | None" = None
    """Takes the kernel's arguments as specs, and says whether it can serve them."""
    overwrites: str | None = None
    """An input slot whose memory the first output may share."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(keyword_parameters(self.function))

    def pick(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: offered[name] for name in self.keywords if name in offered}

    def __call__(self, arguments: list[Any], offered: Mapping[str, Any]) -> Any:
        return self.function(*arguments, **self.pick(offered))
