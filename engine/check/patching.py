"""Every change that is made to another package, and its undoing.

Changes of one thing may overlap, on any threads, and end in any order. A watched script's child
processes load this file on its own, so it imports only the standard library.
"""

import inspect
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Handler = Callable[..., Any]
"""Takes the original function, and then the arguments of the call."""

_lock = threading.RLock()
_patches: dict[tuple[int, str], "_Patch"] = {}
_holders = Counter[Callable[[Any], object]]()
_before_held: dict[Callable[[Any], object], Any] = {}


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self.own, self.original = vars(owner).get(name), getattr(owner, name)
        self.handlers: list[Handler] = []
        self.chain = self.original

        def relay(*args: Any, **kwargs: Any) -> Any:
            return self.chain(*args, **kwargs)

        self.relay = wraps(self.original, updated=())(relay)

    def link(self) -> None:
        chain = self.original
        for handler in self.handlers:
            chain = partial(handler, chain)
        self.chain = chain


@contextmanager
def patched(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Calls of a module's function or a class's method go to `handler`."""
    key = id(owner), name
    with _lock:
        if key not in _patches:
            _patches[key] = _Patch(owner, name)
            setattr(owner, name, _patches[key].relay)
        patch = _patches[key]
        patch.handlers.append(handler)
        patch.link()
    try:
        yield
    finally:
        with _lock:
            patch.handlers.remove(handler)
            patch.link()
            if not patch.handlers:
                del _patches[key]
                if vars(owner).get(name) is patch.relay:  # else another's patch lies over ours
                    delattr(owner, name) if patch.own is None else setattr(owner, name, patch.own)


def patched_on_this_thread(owner: Any, name: str, handler: Handler) -> AbstractContextManager[None]:
    thread = threading.get_ident()

    def if_here(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    return patched(owner, name, if_here)


@contextmanager
def held(get: Callable[[], Any], set_to: Callable[[Any], object], value: Any) -> Iterator[None]:
    """A setting of the whole process, which is put back when its last holder leaves."""
    with _lock:
        _before_held.setdefault(set_to, get())
        _holders[set_to] += 1
        set_to(value)
    try:
        yield
    finally:
        with _lock:
            _holders[set_to] -= 1
            if not _holders[set_to]:
                set_to(_before_held.pop(set_to))


def warnings_ignored() -> AbstractContextManager[None]:
    """`catch_warnings` leaves its filter behind if two threads leave it out of turn."""
    return held(lambda: warnings.filters, _set_filters, [("ignore", None, Warning, None, 0)])


def taken_over(module: str, name: str, handler: Handler) -> AbstractContextManager[None]:
    """As `patched`, from when the module is imported, and under every name that it has."""
    return once_imported(module, lambda loaded: _redirected(getattr(loaded, name), handler))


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


@contextmanager
def _redirected(function: FunctionType, handler: Handler) -> Iterator[None]:
    """The object stays and its code changes, so references that others already hold follow."""
    with _lock:
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        original = FunctionType(code, function.__globals__, function.__name__, defaults)
        original.__kwdefaults__ = keywords
        vars(function)["__signature__"] = inspect.signature(original)
        function.__code__, function.__defaults__ = _to_target.__code__, None
        function.__kwdefaults__ = {"_target": partial(handler, original)}
    try:
        yield
    finally:
        with _lock:
            function.__code__, function.__defaults__ = code, defaults
            function.__kwdefaults__ = keywords
            del vars(function)["__signature__"]


def _set_filters(filters: Any) -> None:
    warnings.filters = filters


def _to_target(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    __tracebackhide__ = True  # pytest leaves this frame out
    return _target(*args, **kwargs)
