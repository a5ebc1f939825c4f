"""Putting our code in place of another package's function, without importing that package."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Handler = Callable[..., Any]
"""Takes the original function, and then the arguments of the call."""


@contextmanager
def taken_over(module: str, name: str, handler: Handler) -> Iterator[None]:
    """From when the module is imported, under every name that the function has."""
    with ExitStack() as stack:

        def take(loaded: ModuleType) -> None:
            stack.enter_context(_redirected(getattr(loaded, name), handler))

        if module in sys.modules:
            take(sys.modules[module])
        else:
            sys.meta_path.insert(0, finder := _AfterImport(module, take))
            stack.callback(sys.meta_path.remove, finder)
        yield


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


class _AfterImport(MetaPathFinder):
    def __init__(self, module: str, action: Callable[[ModuleType], None]) -> None:
        self._module, self._action = module, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another of these finders may wait for the same module.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self._module else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec
