"""Runs the parts of a kernel on the pool's threads, which wait for them in machine code.

Waking a thread and handing it the GIL takes tens of microseconds, and a step has hundreds of
kernels. So a worker stays awake for a moment, and looks for a job between turns that it yields to
other processes. A job that no worker has taken is run by its caller, so none depends on one.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ...concurrency import loading
from .. import threads
from .control import loop, until, when
from .target import BYTES, INDEX, stage
from .values import Index

GRAIN = 1 << 14
"""The least work, in elements moved, that repays handing it to a worker that is awake."""
_PATIENCE = 4096
"""How often a worker looks before it sleeps: a millisecond or two."""
_JOB, _DONE = range(2)
"""Words of a worker's mailbox."""
_CONTENT = bytes.__basicsize__ - 1
"""Where in a `bytes` its content starts."""


class Job(NamedTuple):
    words: bytes
    """A kernel's address, and then its arguments."""
    owners: Any
    """What those point into."""


def parts(count: int, work: int) -> list[tuple[int, int]]:
    """The start and stop of each. They depend on the sizes alone, so sums repeat exactly."""
    many = max(min(threads.THREADS, count, work // GRAIN), 1)
    return [(count * k // many, count * (k + 1) // many) for k in range(many)]


def run(jobs: Sequence[Job]) -> None:
    crew = _crew(os.getpid())
    if len(jobs) == 1 or crew.lock.locked():
        for job in jobs:
            _lead(job.words, b"", 0)
        return
    with crew.lock:
        posts = [crew.post(worker, job) for worker, job in enumerate(jobs[1:], 1)]
        _lead(jobs[0].words, b"".join(posts), len(posts))


def run_rows(kernel: Callable[..., Job], *arrays: Any) -> None:
    """For a kernel on matrices, whose rows lie along the last axis of these arrays."""
    matrices = [x.reshape(-1, x.shape[-1]) for x in arrays]
    run([kernel(*matrices, *span) for span in parts(len(matrices[0]), 2 * arrays[0].size)])


class _Crew:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._mailboxes: dict[int, tuple[Any, int]] = {}

    def post(self, worker: int, job: Job) -> bytes:
        """Wake a worker if it sleeps. Gives the addresses of its mailbox and of its job."""
        if worker not in self._mailboxes:
            mailbox = np.zeros(32, np.int64)  # with a cache line to itself
            self._mailboxes[worker] = mailbox, mailbox[16:].ctypes.data
        address = self._mailboxes[worker][1]
        threads.keep_awake(worker, _wait, address)
        return struct.pack("qq", address, id(job.words) + _CONTENT)


@functools.cache
def _crew(_process: int) -> _Crew:
    return _Crew()


def _word(address: Any, number: Any) -> Any:
    words = stage.builder.inttoptr(address, INDEX.as_pointer())
    return stage.builder.gep(words, [number.code if isinstance(number, Index) else INDEX(number)])


def _read(word: Any) -> Index:
    return Index(stage.builder.load_atomic(word, "acquire", 8))


def _swap(word: Any, value: Any) -> Index:
    return Index(stage.builder.atomic_rmw("xchg", word, value, "acq_rel"))


def _do(job: Any) -> None:
    kernel = ir.FunctionType(ir.VoidType(), [BYTES]).as_pointer()
    function = stage.builder.inttoptr(stage.builder.load(_word(job, 0)), kernel)
    stage.builder.call(function, [stage.builder.inttoptr(job, BYTES)])


def _take(mailbox: Any) -> None:
    job = _swap(_word(mailbox, _JOB), INDEX(0))
    with when(job > 0):
        _do(job.code)
        _swap(_word(mailbox, _DONE), INDEX(1))


def _yield_turn() -> None:
    if os.name == "posix":
        address = INDEX(ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value)
        kind = ir.FunctionType(ir.VoidType(), []).as_pointer()
        stage.builder.call(stage.builder.inttoptr(address, kind), [])


def _write_lead(job: Any, posts: Any, count: Any) -> None:
    builder = stage.builder
    for k in loop(0, Index(count)):
        mailbox, theirs = (builder.load(_word(posts, 2 * k + field)) for field in range(2))
        _swap(_word(mailbox, _DONE), INDEX(0))
        _swap(_word(mailbox, _JOB), theirs)
    _do(job)
    for k in loop(0, Index(count)):
        _take(mailbox := builder.load(_word(posts, 2 * k)))
        for _ in until(lambda mailbox=mailbox: _read(_word(mailbox, _DONE)) > 0):  # type: ignore[misc]
            _yield_turn()


def _write_wait(mailbox: Any, recall: Any) -> None:
    builder = stage.builder
    looks = builder.alloca(INDEX)
    builder.store(INDEX(0), looks)
    for _ in until(lambda: _read(looks) + _read(_word(recall, 0)) * _PATIENCE > _PATIENCE - 1):
        builder.store((_read(looks) + 1).code, looks)
        with when(_read(_word(mailbox, _JOB)) > 0):
            _take(mailbox)
            builder.store(INDEX(0), looks)
        _yield_turn()


def _built(write: Any, *types: Any) -> Any:
    with loading:
        write(*stage.begin(np.dtype("float32"), [INDEX] * len(types)))
        engine = stage.finish(keep=False)  # it holds an address of this process
    function: Any = ctypes.CFUNCTYPE(None, *types)(engine.get_function_address("kernel"))
    function.engine = engine
    return function


_lead = _built(_write_lead, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
_wait = _built(_write_wait, ctypes.c_void_p, ctypes.c_void_p)
