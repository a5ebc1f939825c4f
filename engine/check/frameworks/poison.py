"""Uninitialised memory as NaNs, for libraries that have no setting for that."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..patching import patched_on_this_thread


@contextmanager
def poisoned(library: Any, is_float: Callable[[Any], bool]) -> Iterator[None]:
    """Make the library's `empty` and `empty_like` give NaNs."""

    def filled(allocate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_float(tensor := allocate(*args, **kwargs)):
            tensor[...] = math.nan
        return tensor

    with (
        patched_on_this_thread(library, "empty", filled),
        patched_on_this_thread(library, "empty_like", filled),
    ):
        yield
