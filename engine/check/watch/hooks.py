"""Putting each framework's hooks in place, once the watched code imports it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from .imports import once_imported
from .recorder import Recorder, Stop

_HOOKS = {"torch": ".pytorch", "jax": ".jax", "paddle": ".paddle"}
"""Each module has `hooks(recorder)`, a context manager."""


@contextmanager
def hooked(recorder: Recorder, *packages: str) -> Iterator[None]:
    def hooks(name: str, _package: ModuleType) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = import_module(name, __package__).hooks(recorder)
        return context

    with ExitStack() as stack:
        for package in packages or _HOOKS:
            stack.enter_context(once_imported(package, partial(hooks, _HOOKS[package])))
        yield


def finish_pending_calls() -> None:
    """JAX runs ahead of Python."""
    if jax := sys.modules.get("jax"):
        jax.effects_barrier()


def counted(recorder: Recorder, backward: Callable[..., Any]) -> Callable[..., Any]:
    def counted_backward(*args: Any, **kwargs: Any) -> Any:
        with recorder.backward_pass() as is_outermost:
            result = backward(*args, **kwargs)
        if is_outermost and recorder.count_pass():
            raise Stop
        return result

    return counted_backward
