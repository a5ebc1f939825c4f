"""Putting our code in place of another package's function, without importing that package."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from ..engine.check.watch.imports import once_imported

Handler = Callable[..., Any]
"""Takes the original function, and then the arguments of the call."""


def taken_over(module: str, name: str, handler: Handler) -> AbstractContextManager[None]:
    """From when the module is imported, under every name that the function has."""
    return once_imported(module, lambda loaded: _redirected(getattr(loaded, name), handler))


@contextmanager
def _redirected(function: FunctionType, handler: Handler) -> Iterator[None]:
    """The object stays and its code changes, so references that others already hold follow."""
    code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, defaults)
    original.__kwdefaults__ = keywords
    vars(function)["__signature__"] = inspect.signature(original)
    function.__code__, function.__defaults__ = _relay.__code__, None
    function.__kwdefaults__ = {"_target": partial(handler, original)}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = code, defaults, keywords
        del vars(function)["__signature__"]


def _relay(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    __tracebackhide__ = True  # pytest leaves this frame out
    return _target(*args, **kwargs)
