"""What the rest of the checker knows of Triton, which may not be installed."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

from ..frameworks.versions import can_interpret
from ..patching import once_imported


class _LaunchState(threading.local):
    def __init__(self) -> None:
        self.on_launch: Callable[[Any, Callable[[], Any]], Any] | None = None
        """Takes a launch, and what carries it out."""
        self.is_launching = False
        self.remembered: dict[Any, list[Any]] | None = None
        self.remembered_size = 0
        self.configuration: int | None = None
        """Which of its configurations every autotuned kernel must take."""
        self.configurations = 1
        """The most that any has had."""
        self.chosen: dict[str, str] = {}


state = _LaunchState()
listeners: list[Callable[[Any, Callable[[], Any]], Any]] = []
"""As `on_launch`, on every thread that has none."""


def kernels_on_the_cpu() -> AbstractContextManager[None]:
    """From when Triton is imported, a launch on CPU tensors is interpreted."""
    return once_imported("triton", _hooks)


@contextmanager
def launches_remembered() -> Iterator[None]:
    outer, state.remembered, state.remembered_size = state.remembered, {}, 0
    try:
        yield
    finally:
        state.remembered = outer


def each_configuration() -> Generator[dict[str, str], None, None]:
    """While the caller runs its kernels. It yields what they will have been given, by name."""
    state.configuration, state.configurations = 0, 1
    try:
        while state.configuration < state.configurations:
            state.chosen = {}
            yield state.chosen
            state.configuration += 1
    finally:
        state.configuration = None


def _hooks(triton: ModuleType) -> AbstractContextManager[Any]:
    if not can_interpret(triton):
        return nullcontext()
    if "torch" not in sys.modules:
        return once_imported("torch", lambda _: _hooks(triton))
    try:
        hooks: AbstractContextManager[Any] = import_module(".triton.launches", __package__).hooks()
    except ImportError:  # it is laid out anew, and its kernels are native code to us
        return nullcontext()
    return hooks
