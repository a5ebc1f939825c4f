"""Where a hand-written derivative is defined, and who calls it."""

import contextlib
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ....kernels.errors import is_ours


@dataclass(frozen=True)
class Definition:
    name: str
    file: str
    line: int
    parameters: Sequence[str] = field(default=(), compare=False)
    aliases: Sequence[str] = field(default=(), compare=False)

    @classmethod
    def of_function(cls, function: Any, *aliases: str) -> "Definition":
        while isinstance(function := inspect.unwrap(function), partial):
            function = function.func
        if not (code := _code_of(function)):
            return cls.of_class(type(function))
        qualified = f"{function.__module__}.{function.__qualname__}"
        place = code.co_filename, code.co_firstlineno
        return cls(function.__name__, *place, _parameters(code), (qualified, *aliases))

    @classmethod
    def of_class(cls, kind: Any) -> "Definition":
        forward = getattr(kind, "forward", None)
        names = (
            _parameters(code)[inspect.ismethod(forward) :] if (code := _code_of(forward)) else ()
        )
        has_context = "setup_context" not in vars(kind)
        qualified = f"{kind.__module__}.{kind.__qualname__}"
        return cls(kind.__name__, *_class_place(kind), names[has_context:], (qualified,))

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name, p) for p in patterns for name in (self.name, *self.aliases))

    def is_within(self, package: Any) -> bool:
        """Or within this one, whose own helpers are no user's."""
        return is_ours(self.file) or Path(self.file).is_relative_to(package.__path__[0])

    def place(self, folder: Path) -> str:
        file = Path(self.file)
        return f"{file.relative_to(folder) if file.is_relative_to(folder) else file}:{self.line}"


def callers() -> Iterator[FrameType]:
    """From the innermost out, without our own."""
    frame = inspect.currentframe()
    while frame:
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def calling_function(package: Any) -> str:
    """The innermost one that is not the framework's, nor a `with` statement's plumbing."""
    foreign = package.__path__[0], contextlib.__file__
    codes = (frame.f_code for frame in callers())
    outside = (code for code in codes if not code.co_filename.startswith(foreign))
    return next((code.co_qualname for code in outside), "")


def calling_module(module_type: Any, paths: Callable[[Any], Iterable[tuple[str, Any]]]) -> str:
    """The path of the innermost running module, from the outermost one that holds it."""
    owners = (f.f_locals.get("self") for f in callers() if "self" in f.f_code.co_varnames)
    modules = [owner for owner in owners if isinstance(owner, module_type)]
    for root in reversed(modules):
        for path, part in paths(root):
            if part is modules[0]:  # a bare index, or no path at all, needs the class
                return (
                    path if path[:1].isidentifier() else f"{type(root).__name__}.{path}".rstrip(".")
                )
    return ""


def _class_place(kind: type) -> tuple[str, int]:
    """`inspect` would take the first class of that name in the file, and none in a notebook.

    An inherited or borrowed method does not count: it would make a user's class the framework's.
    """
    members = (inspect.unwrap(x) for x in vars(kind).values() if inspect.isroutine(x))
    own = (x for x in members if inspect.isfunction(x) and x.__module__ == kind.__module__)
    if method := next(own, None):
        file, end = method.__code__.co_filename, method.__code__.co_firstlineno
    else:
        file, end = getattr(sys.modules.get(kind.__module__), "__file__", kind.__module__), 0
    start = re.compile(rf"\s*class {re.escape(kind.__name__)}\b")
    found = [n for n, line in enumerate(linecache.getlines(file), 1) if start.match(line)]
    return file, [end, *found, *(number for number in found if number < end)][-1]


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount]
