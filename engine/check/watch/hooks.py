"""Putting each framework's hooks in place, once the watched code imports it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ....kernels.errors import InputError, printable
from ..frameworks.versions import unsupported
from ..patching import once_imported
from .recorder import Recorder, Stop

_HOOKS = {"torch": ".pytorch", "jax": ".jax", "paddle": ".paddle"}
"""Each module has `hooks(recorder)`, a context manager, and `are_working()`, which tries them on
a tiny call. That may run as the framework is imported, so it starts no device and draws nothing."""


class Unsupported(InputError):
    """The hooks do not work on this version of a framework."""


class _ImportRefusal(BaseException):
    """Leaves the watched code's `import`, past its own `except Exception`."""


@contextmanager
def hooked(recorder: Recorder, *packages: str) -> Iterator[None]:
    try:
        with ExitStack() as stack:
            for package in packages or _HOOKS:
                stack.enter_context(once_imported(package, partial(_proven_hooks, recorder)))
            try:
                yield
            finally:
                finish_pending_calls()
    except _ImportRefusal as refusal:
        raise Unsupported(str(refusal)) from None


def finish_pending_calls() -> None:
    """JAX runs ahead of Python."""
    if jax := sys.modules.get("jax"):
        jax.effects_barrier()


def counted(recorder: Recorder, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with recorder.nested() as is_outermost:
        result = backward(*args, **kwargs)
    if is_outermost and recorder.count_pass():
        raise Stop
    return result


def _proven_hooks(recorder: Recorder, package: ModuleType) -> ExitStack:
    stack = ExitStack()
    try:
        module = import_module(_HOOKS[package.__name__], __package__)
        if not module.are_working():
            raise _ImportRefusal(unsupported(package, "a trial call went unseen"))
        stack.enter_context(module.hooks(recorder))
    except Exception as error:
        why = printable(f"{type(error).__name__}: {error}".partition("\n")[0].rstrip("."))
        raise _ImportRefusal(unsupported(package, f"a trial call raised {why}")) from error
    return stack
