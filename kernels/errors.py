"""The two ways that a run can go wrong through no fault of ours."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from .spelling import Vocabulary

_ROOT = Path(__file__).parents[1]
_OUR_FOLDERS = tuple(_ROOT / name for name in ("cli", "engine", "kernels"))


class InputError(ValueError):
    """Input that cannot be used. Holds one line for each independent problem."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class UserCodeError(Exception):
    """A plugin, kernel or function under test raised; the exception is in `__cause__`."""

    def user_traceback(self) -> str:
        """The cause's traceback without this package's frames."""
        trace = traceback.TracebackException.from_exception(self.__cause__ or self)
        trace.stack[:] = [frame for frame in trace.stack if not is_ours(frame.filename)]
        return "".join(trace.format())


@lru_cache(4096)
def is_ours(filename: str) -> bool:
    return any(map(Path(filename).is_relative_to, _OUR_FOLDERS))


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix every problem raised inside with the place where it was found."""
    try:
        yield
    except InputError as error:
        raise InputError(*(f"{place}: {problem}" for problem in error.problems)) from None


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Mark whatever is raised inside as coming from the user's own code."""
    try:
        yield
    except (InputError, UserCodeError, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # sys.exit(1) must not read as a wrong gradient
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


class Problems:
    """Gathers independent problems, so that one message reports them all."""

    def __init__(self) -> None:
        self.found: list[str] = []

    @contextmanager
    def at(self, place: object = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.found += (f"{place}: {text}" if place else text for text in error.problems)

    def raise_any(self) -> None:
        if self.found:
            raise InputError(*self.found)


def printable(content: object) -> str:
    """`content` with control characters spelt out, so that they stay text wherever they go."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(content))


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(problem)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is unknown, with the nearest known name. For many, share a `Vocabulary`."""
    return Vocabulary(known).unknown(kind, name)
