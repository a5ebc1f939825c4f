"""One pool of threads for fused loops and matrix products alike.

BLAS's threads spin for milliseconds after each product, and starve any other pool. So fast kernels
hold BLAS to one thread, and each part of a product runs on one of ours. The pool is bare queues,
because `concurrent.futures` takes 150 µs longer to hand a part over and back.
"""

import atexit
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ..arrays import Array
from ..concurrency import blas_setting

T = TypeVar("T")

GRAIN = 1 << 16
"""The least work, in elements moved, that repays waking another thread."""

_BLAS = ThreadpoolController().select(user_api="blas").lib_controllers
THREADS: int = min((library.num_threads for library in _BLAS), default=os.cpu_count() or 1)


def share(task: Callable[..., T], count: int, work: int, *arguments: Any) -> list[T]:
    """Call `task(*arguments, start, stop)` on parts of `range(count)`, and give each result.

    The parts depend on the sizes alone, so sums of the results repeat exactly.
    """
    if work < 2 * GRAIN or (parts := min(THREADS, count, work // GRAIN)) < 2:
        return [task(*arguments, 0, count)]
    replies: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, parts)]
    for part, reply in enumerate(replies, 1):
        span = count * part // parts, count * (part + 1) // parts
        _worker(os.getpid(), part).give(functools.partial(task, *arguments, *span), reply)
    try:
        first = task(*arguments, 0, count // parts)
    finally:
        others = [reply.get() for reply in replies]
    for result in others:
        if isinstance(result, Exception):
            raise result
    return [first, *others]


def share_sum(task: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """`share` for a task that overwrites its last argument with its part of a sum."""
    if work < 2 * GRAIN:
        task(*arguments, 0, count)
        return
    *others, total = arguments

    def part(start: int, stop: int) -> Array:
        own = np.empty_like(total) if start else total
        task(*others, own, start, stop)
        return own

    for own in share(part, count, work)[1:]:
        total += own


def keep_awake(worker: int, wait: Callable[[int, Any], None], mailbox: int) -> None:
    """Have a worker call `wait(mailbox, flag)`, which must return once the flag is set."""
    _worker(os.getpid(), worker).keep_awake(wait, mailbox)


class _Worker:
    def __init__(self) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._recall = ctypes.c_int64()
        self._is_waiting = False
        threading.Thread(target=self._work, daemon=True).start()
        atexit.register(self._come_back, os.getpid())

    def give(self, task: Callable[[], object], reply: SimpleQueue[Any]) -> None:
        self._recall.value = 1
        self._inbox.put(functools.partial(_answer, task, reply))

    def keep_awake(self, wait: Callable[[int, Any], None], mailbox: int) -> None:
        def waiting() -> None:
            wait(mailbox, ctypes.byref(self._recall))
            self._is_waiting = False

        if not self._is_waiting:
            self._is_waiting, self._recall.value = True, 0
            self._inbox.put(waiting)

    def _come_back(self, process: int) -> None:
        """From machine code that is about to be freed."""
        if self._is_waiting and process == os.getpid():
            self.give(lambda: None, reply := SimpleQueue[Any]())
            reply.get()

    @np.errstate(all="ignore")  # each thread has its own setting
    def _work(self) -> None:
        while True:
            self._inbox.get()()


def _answer(task: Callable[[], object], reply: SimpleQueue[Any]) -> None:
    try:
        reply.put(task())
    except Exception as error:
        reply.put(error)


@functools.cache
def _worker(_process: int, _number: int) -> _Worker:
    """It starts at its first use. A forked process has none of its parent's."""
    return _Worker()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with blas_setting:
        before = [library.num_threads for library in _BLAS]
        try:
            for library in _BLAS:
                library.set_num_threads(1)
            yield
        finally:
            for library, threads in zip(_BLAS, before):
                library.set_num_threads(threads)
