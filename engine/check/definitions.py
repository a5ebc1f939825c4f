"""Where a hand-written derivative is defined, and who calls it."""

import contextlib
import inspect
import linecache
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ...kernels.errors import is_ours

_paths: dict[tuple[int, int], str] = {}


@dataclass(frozen=True)
class Definition:
    name: str
    file: str
    line: int
    parameters: Sequence[str] = field(default=(), compare=False)
    aliases: Sequence[str] = field(default=(), compare=False)

    @classmethod
    def of_function(cls, function: Any, *aliases: str, behind: Any = None) -> "Definition":
        """With `behind`, a framework, a decorator's wrapper stands for what it was given."""
        while isinstance(function := inspect.unwrap(function), partial):
            function = function.func
        if not (code := _code_of(function)):
            return cls.of_class(type(function))
        qualified = f"{function.__module__}.{function.__qualname__}"
        place = code.co_filename, code.co_firstlineno
        own = cls(function.__name__, *place, _parameters(code), (qualified, *aliases))
        return own.or_author_behind(function, behind) if behind else own

    @classmethod
    def of_class(cls, kind: Any, behind: Any = None) -> "Definition":
        forward = getattr(kind, "forward", None)
        names = (
            _parameters(code)[inspect.ismethod(forward) :] if (code := _code_of(forward)) else ()
        )
        has_context = "setup_context" not in vars(kind)
        qualified = f"{kind.__module__}.{kind.__qualname__}"
        own = cls(kind.__name__, *_class_place(kind), names[has_context:], (qualified,))
        return own.or_author_behind(inspect.unwrap(forward), behind) if behind and forward else own

    def or_author_behind(self, wrapper: Any, framework: Any) -> "Definition":
        """A decorator makes one wrapper for everyone's functions, each of which deserves a row."""
        if len(given := _functions_given_to(wrapper)) != 1:
            return self
        author = self.of_function(given[0], self.name, *self.aliases, behind=framework)
        return self if author.is_within(framework) else author

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name, p) for p in patterns for name in (self.name, *self.aliases))

    def is_within(self, package: Any) -> bool:
        """Or within this one, whose own helpers are no user's."""
        return is_ours(self.file) or self.file.startswith(package.__path__[0] + os.sep)

    def place(self, folder: Path) -> str:
        if not self.file:
            return ""
        file = Path(self.file)
        return f"{file.relative_to(folder) if file.is_relative_to(folder) else file}:{self.line}"


def closed_over(function: Any) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                found[name] = cell.cell_contents
    return found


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
    if not modules:
        return ""
    key = id(modules[0]), id(modules[-1])
    if key not in _paths:  # finding one takes a walk over the model
        found = ((root, p) for root in modules[::-1] for p, x in paths(root) if x is modules[0])
        root, path = next(found)
        is_clear = path[:1].isidentifier()  # a bare index, or no path at all, needs the class
        _paths[key] = path if is_clear else f"{type(root).__name__}.{path}".rstrip(".")
        for module in modules[0], modules[-1]:
            weakref.finalize(module, _paths.pop, key, None)
    return _paths[key]


def _functions_given_to(wrapper: Any) -> list[Any]:
    """The named ones that it holds, itself or by an attribute, and that were not made beside it."""
    if not inspect.isfunction(wrapper):
        return []
    maker = wrapper.__code__.co_qualname.rpartition("<locals>")[0]
    values = list(closed_over(wrapper).values())
    holders = [vars(x) for x in values if not inspect.isroutine(x) and hasattr(x, "__dict__")]
    values += (each[name] for each in holders for name in wrapper.__code__.co_names if name in each)
    functions = {inspect.unwrap(x) for x in values if inspect.isfunction(x)}
    named = (x for x in functions if inspect.isfunction(x) and x.__name__.isidentifier())
    return [x for x in named if not x.__code__.co_qualname.startswith(maker)]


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
