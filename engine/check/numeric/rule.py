"""A rule is a named exception to the plain method: one purpose, and constants of its own.

Where a rule does not apply it gives something false. So a test can switch it off, and the
tests have a case for each that goes wrong without it.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Rule(Generic[Arguments, Result]):
    def __init__(self, apply: Callable[Arguments, Result]) -> None:
        self.apply = apply

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.apply(*args, **kwargs)
