"""Following the Python processes that the watched code starts.

Each watches itself, and leaves its results in the folder of the watch that it came from.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....kernels.errors import InputError, located
from ...io.files import replacing
from .. import definitions, findings, log, report
from ..definitions import Definition
from ..findings import Check
from ..patching import held
from ..report import Report, Verdict, Witness
from ..steps import declarations, ledger
from ..steps.documents import Decoder, Encoder
from . import conclusion, settings
from .conclusion import Finding, WatchResults
from .gaps import Gap
from .settings import WatchSettings

CHILD = Definition("child process", "", 0)
VARIABLE = "PADDLE_GRADCHECK_CHILDREN"
"""It tells `startup/sitecustomize.py` the folder."""
_STARTUP = str(Path(__file__).with_name("startup"))
_SETTINGS = "settings.json"
_KINDS = conclusion, declarations, definitions, findings, ledger, log, report, settings


@contextmanager
def children_followed(home: Path, given: WatchSettings) -> Iterator[None]:
    """A new Python finds the start-up file on its path, and a fork has the hooks already."""
    named = {glob: x for glob, x in given.declarations.references.items() if isinstance(x, str)}
    _write(
        home / _SETTINGS, replace(given, declarations=replace(given.declarations, references=named))
    )
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    with held(_variables, _set_variables, {"PYTHONPATH": path, VARIABLE: str(home)}):
        yield


def settings_in(home: Path) -> WatchSettings:
    found: WatchSettings = _read(home / _SETTINGS)
    return found


def note_backward(home: Path) -> None:
    """So that it is missed, if this process leaves no results."""
    with suppress(OSError):  # the watch may have ended
        (home / f"{os.getpid()}.began").touch()


def leave_results(folder: Path, results: WatchResults) -> None:
    with suppress(OSError, InputError):
        _write(folder / f"{os.uname().nodename}-{os.getpid()}.results", results)


def results_in(folder: Path) -> Iterator[WatchResults]:
    files = sorted(folder.glob("*.results"))
    yield from map(_read, files)
    ended = {file.stem.rpartition("-")[2] for file in files}
    if any(file.stem not in ended for file in folder.glob("*.began")):
        check = Check(CHILD.name, "", Report(Verdict.INCONCLUSIVE, (), str(Gap.CHILD)))
        yield WatchResults([Finding(CHILD, check)])


def _write(path: Path, value: object) -> None:
    def other(value: Any) -> Any:
        if isinstance(value, Witness):  # of a kind that only words it otherwise
            return encoder.encoded(Witness(**vars(value)))
        return encoder.encoded(value.item() if hasattr(value, "item") else None)

    with replacing(path) as file:
        file.write((encoder := Encoder(_KINDS, other)).document(value).encode())


def _read(path: Path) -> Any:
    with located(path):
        return Decoder(_KINDS, lambda *_: None).value_of(path.read_bytes())


def _variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in ("PYTHONPATH", VARIABLE)}


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
