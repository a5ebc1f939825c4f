"""Learning that a process which the watched code started has run a backward."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

from ..definitions import Definition
from ..patching import held
from .gaps import Gap
from .recorder import Record, Recorder

CHILD = Definition("child process", "", 0)
_FOLDER = "PADDLE_GRADCHECK_CHILDREN"
"""The variable that tells `startup/sitecustomize.py` where each such process leaves a file."""
_STARTUP = str(Path(__file__).with_name("startup"))


@contextmanager
def children_followed(recorder: Recorder) -> Iterator[None]:
    """A new Python finds the start-up file on its path, and a fork has the hooks already."""
    folder, parent = Path(mkdtemp(prefix="paddle-gradcheck-")), os.getpid()
    recorder.on_pass_in_fork = partial(_leave_file, folder)
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    try:
        with held(_variables, _set_variables, {"PYTHONPATH": path, _FOLDER: str(folder)}):
            yield
    finally:
        if os.getpid() == parent:  # a fork may unwind through here
            if any(folder.iterdir()):
                recorder.records[CHILD] = Record(gap=Gap.CHILD)
            rmtree(folder, ignore_errors=True)


def _leave_file(folder: Path) -> None:
    with suppress(OSError):  # the watch may have ended
        (folder / str(os.getpid())).touch()


def _variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in ("PYTHONPATH", _FOLDER)}


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
