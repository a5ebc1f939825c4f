"""What keeps runs safe in several threads, and in a child that one of them forks."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")

loading = threading.RLock()
"""Held while kernels are imported or compiled, which takes Python's, numba's and LLVM's locks."""
blas_setting = threading.RLock()
"""Held while BLAS is kept to one thread."""

# A child has none of the other threads, so a lock that one of them held would never be released.
# A fork waits for both: in the reverse of this order, as a kernel may compile within a product.
if hasattr(os, "register_at_fork"):
    for _lock in loading, blas_setting:
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


_listeners: list[Callable[[str], object]] = []


@contextmanager
def on_compiling(listener: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile, `listener` is told the name of each kernel that is about to be compiled."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def compiling(kernel: Callable[..., Any]) -> None:
    for listener in _listeners:
        listener(kernel.__module__.rpartition(".")[2])


class cached_property(Generic[T]):
    """That of functools, less the lock that it has in Python 3.11, which a child could inherit."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, _owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self.compute.__name__, self.compute(instance))
        return value
