"""Running a check where it cannot take the script, its device or the other checks down with it.

A fork has everything just as the script left it, but cannot use a GPU or JAX's threads. A new
process can, but has only what could be pickled, so it must first show that it computes the same.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Generic, Protocol, TypeVar

import numpy as np

from ..patching import warnings_ignored
from .children import VARIABLE
from .pickling import pickled

Result = TypeVar("Result", covariant=True)
PATIENCE = 5.0
"""A fork that uses no CPU for this many seconds waits for a thread that it did not inherit."""
SAME = 1e-2
"""Two processes compute the same if their figures are this close. Atomics reorder sums."""


class IsolatedJob(Protocol, Generic[Result]):
    def rehearse(self) -> list[float]:
        """Figures from doing only what the script did, which has proved harmless."""

    def run(self) -> Result: ...


class Declined(Exception):
    """The job cannot run in that place."""


class Fatal(Exception):
    """The job ended its process, or left it unable to rehearse."""


def here(job: IsolatedJob[Result]) -> Result:
    """A device assert shows only as errors in all that follows, which are no verdicts."""
    try:
        job.rehearse()
    except Exception:  # the run says why
        return job.run()
    return _run_and_survive(job)


def in_a_fork(job: IsolatedJob[Result]) -> Result:
    if sys.platform != "linux":
        raise Declined
    reading, writing = os.pipe()
    sys.stdout.flush(), sys.stderr.flush()
    with warnings_ignored():  # of threads, whose absence the rehearsal and the patience meet
        process = os.fork()
    if not process:
        try:
            # OpenMP would wait for the pool that the forking thread had.
            thread = threading.Thread(target=_answer, args=[job, None, os.fdopen(writing, "wb")])
            thread.start()
            thread.join()
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as answers:
            ticks = None
            while not select.select([answers], [], [], PATIENCE)[0]:
                if ticks == (ticks := _cpu_ticks(process)):
                    raise Declined
            answer = _read(answers)
    finally:
        os.kill(process, signal.SIGKILL)  # an ending that it has begun keeps its own status
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    result: Result = _unpacked(answer, status)
    return result


class WorkerProcess:
    """A new Python, which serves one job after another until one ends it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: Sequence[IsolatedJob[Any]] = ()

    def run(self, job: IsolatedJob[Result], among: Sequence[IsolatedJob[Result]] = ()) -> Result:
        """Jobs that are sent together share their objects, and so what is compiled for them."""
        batch = None
        try:
            if job not in self._loaded:
                jobs = among if job in among else [job]
                batch = pickled(jobs)
            expected = job.rehearse()
        except Exception:
            raise Declined from None
        self._loaded = jobs if batch else self._loaded
        process = self._process = self._process or _started()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            pickle.dump((sys.path, batch, self._loaded.index(job), expected), process.stdin)
            process.stdin.flush()
        if (answer := _read(process.stdout)) is None or isinstance(answer, Fatal):
            self.close()
        result: Result = _unpacked(answer, process.returncode)
        return result

    def close(self) -> None:
        process, self._process, self._loaded = self._process, None, ()
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def serve() -> None:
    answers, jobs = os.fdopen(os.dup(1), "wb"), list[IsolatedJob[Any]]()
    os.dup2(2, 1)
    while request := _read(sys.stdin.buffer):
        sys.path[:], batch, position, expected = request
        if batch:
            jobs = []
            with suppress(Exception):
                jobs = pickle.loads(batch)
        _answer(jobs[position], expected, answers) if jobs else _write(answers, Declined())


def _answer(job: IsolatedJob[Any], expected: list[float] | None, answers: IO[bytes]) -> None:
    try:
        figures = job.rehearse()
        if expected is not None and not np.allclose(figures, expected, SAME, 0, equal_nan=True):
            raise Declined
        answer = _run_and_survive(job)
    except Fatal as fatal:
        answer = fatal
    except Exception:
        answer = Declined()
    _write(answers, answer)


def _run_and_survive(job: IsolatedJob[Result]) -> Result:
    result = job.run()
    try:
        job.rehearse()
    except MemoryError:
        raise
    except Exception as error:
        raise Fatal(f"afterwards {error}".partition("\n")[0]) from None
    return result


def _unpacked(answer: Any, status: int | None) -> Any:
    if answer is None:
        how = signal.Signals(-status).name if status and status < 0 else f"status {status}"
        raise Fatal(f"its process ended with {how}")
    if isinstance(answer, Declined | Fatal):
        raise answer
    return answer


def _write(answers: IO[bytes], answer: Any) -> None:
    sys.stdout.flush(), sys.stderr.flush()
    answers.write(pickle.dumps(answer))
    answers.flush()


def _read(stream: IO[bytes]) -> Any:
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(stream)
    return None


def _cpu_ticks(process: int) -> list[str]:
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]


def _started() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    # The script's process still holds its share of the GPU.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment.pop(VARIABLE, None)  # it is no child of the script's
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
