"""Running a user's script as Python would, or a command as a shell would."""

import atexit
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from ..kernels.errors import InputError, is_ours, printable, require

GRACE = 30.0
"""Seconds that an interrupted command has to end by itself."""
_ASSIGNMENT = re.compile(r"\w+=")


@dataclass(frozen=True)
class Script:
    target: str
    is_module: bool
    arguments: Sequence[str]

    @property
    def words(self) -> list[str]:
        return ["-m", self.target] if self.is_module else [self.target]

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Its functions may import and open files when they are checked, too."""
        argv, path, folder = sys.argv, list(sys.path), Path.cwd()
        sys.argv = [self.target, *self.arguments]
        sys.path.insert(0, str(folder if self.is_module else Path(self.target).resolve().parent))
        try:
            if self.is_module:
                package = self.target.partition(".")[0]
                require(package and find_spec(package), f"{self.target}: no such module")
            else:
                require(Path(self.target).exists(), f"{self.target}: no such file")
            yield
        finally:
            sys.argv, sys.path[:] = argv, path
            os.chdir(folder)

    def run(self) -> str:
        """How it failed, after its traceback has been shown; empty if it did not."""
        before = set(threading.enumerate())
        try:
            if self.is_module:
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(self.target).absolute()), run_name="__main__")
        except SystemExit as end:
            if end.code:
                return f"{self.target} exited with {end.code!r}"
        except Exception as error:
            trace = traceback.TracebackException.from_exception(error)
            trace.stack[:] = [frame for frame in trace.stack if not _is_scaffolding(frame.filename)]
            for line in "".join(trace.format()).splitlines():
                print(printable(line), file=sys.stderr)
            return f"{self.target} raised {type(error).__name__}: {error}"
        _await_threads(before)
        return ""


@dataclass(frozen=True)
class CommandLine:
    """Any program. Only the Python processes that it starts are watched."""

    line: str
    arguments: Sequence[str] = ()

    @classmethod
    def of(cls, line: str) -> "CommandLine":
        try:
            program = [word for word in shlex.split(line) if not _ASSIGNMENT.match(word)][:1]
        except ValueError as error:
            raise InputError(f"{line}: {str(error).lower()}") from None
        is_script = program and program[0].endswith(".py") and Path(program[0]).is_file()
        is_there = is_script or (program and shutil.which(program[0], path=_path()))
        require(is_there, f"{line}: no such program")
        return cls(line)

    @property
    def words(self) -> list[str]:
        return ["--command", self.line]

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        sys.path.insert(0, folder := str(Path.cwd()))
        try:
            yield
        finally:
            sys.path.remove(folder)

    def run(self) -> str:
        words, environment = shlex.split(self.line), {**os.environ, "PATH": _path()}
        while _ASSIGNMENT.match(words[0]):
            name, _, environment[name] = words.pop(0).partition("=")
        words = [sys.executable] * (words[0].endswith(".py") and Path(words[0]).is_file()) + words
        with subprocess.Popen(words, env=environment) as process:
            try:
                status = process.wait()
            except KeyboardInterrupt:  # from a terminal it has had one too, and is tidying up
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE)
                process.terminate()
                raise
        return f"{self.line} exited with {status}" if status else ""


def _path() -> str:
    """This Python's programs come last, so that its environment need not be active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


@contextmanager
def printing_to(stream: IO[str], results: IO[str]) -> Iterator[None]:
    """Away from `results`, this holds for compiled code, child processes and exit handlers too."""
    kept = None
    if stream is not results and _is_descriptor(results, 1):
        results.flush()
        kept = os.dup(1)
        os.dup2(2, 1)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        if kept is not None:
            results.flush()
            os.dup2(kept, 1)
            os.close(kept)
            atexit.register(os.dup2, 2, 1)  # the last to be registered runs first


def _await_threads(before: Collection[threading.Thread]) -> None:
    """The script's own. A library's workers, such as a pool's, end only as Python exits."""
    libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))
    for thread in threading.enumerate():
        code = getattr(getattr(thread, "_target", None) or thread.run, "__code__", None)
        is_own = code and not code.co_filename.startswith(libraries)
        if is_own and not (thread.daemon or thread in before):
            thread.join()


def _is_descriptor(stream: IO[str], number: int) -> bool:
    with suppress(OSError, ValueError):
        return stream.fileno() == number
    return False


def _is_scaffolding(filename: str) -> bool:
    return is_ours(filename) or filename == runpy.run_path.__code__.co_filename
