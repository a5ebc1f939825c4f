"""Changing another package while it is loaded, without being the one to import it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def once_imported(
    name: str, change: Callable[[ModuleType], AbstractContextManager[Any]]
) -> Iterator[None]:
    """`change` holds from when the module is imported, which may be now or never."""
    with ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(change(sys.modules[name]))
        else:
            finder = _AfterImport(name, lambda module: stack.enter_context(change(module)))
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


class _AfterImport(MetaPathFinder):
    def __init__(self, module: str, action: Callable[[ModuleType], object]) -> None:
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
