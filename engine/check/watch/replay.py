"""A failing call as a file. The script runs only until it has the function, and then stops."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import InputError, located, require
from ...io.feedfile import read_tensors
from ...io.files import save_tensors
from ..definitions import Definition
from ..functions.signature import name_of
from ..repro import stem_in
from ..usage import Usage
from .calls import Snapshot
from .objects import PLAIN
from .recorder import FunctionRecord, Recorder
from .sampling import SampledCall, Selection

FORMAT = 1
_DESCRIPTION = "call"
_UNREADABLE = json.JSONDecodeError, UnicodeError, msgspec.ValidationError


def save_call(snapshot: Snapshot, usage: Usage, folder: Path, label: str) -> Path:
    settings = snapshot.settings.items()
    description = {
        "format": FORMAT,
        "function": snapshot.callee.definition.name,
        "caller": snapshot.caller,
        "form": _form(snapshot),
        "strides": {name_of(path): x.strides for path, x in snapshot.tensors.items()},
        "settings": {name_of(path): x for path, x in settings if type(x) in PLAIN},
        "usage": msgspec.to_builtins(usage, order="sorted"),
    }
    arrays = {name_of(path): x.array for path, x in snapshot.tensors.items()}
    arrays[_DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    save_tensors(path := stem_in(folder, label).with_suffix(".npz"), arrays)
    return path


@dataclass(frozen=True)
class SavedCall:
    function: str
    caller: str
    form: list[list[str]]
    strides: dict[str, list[int] | None]
    settings: dict[str, Any]
    arrays: dict[str, Array]
    usage: Usage | None
    """Where the file does not say, every contract counts."""

    @classmethod
    def read(cls, path: Path) -> "SavedCall":
        arrays = read_tensors(path)
        with located(path):
            try:
                description = json.loads(arrays.pop(_DESCRIPTION).tobytes())
                version = description.pop("format")
                require(version == FORMAT, f"it has format {version}, and this reads {FORMAT}")
                usage = msgspec.convert(description.pop("usage", None), Usage | None)
                saved = cls(**description, arrays=arrays, usage=usage)
                require(saved.strides.keys() == arrays.keys(), "a tensor is missing from it")
            except (KeyError, TypeError, AttributeError, *_UNREADABLE):
                raise InputError("it is no call that `script --repro` saved") from None
        return saved

    def fits(self, live: Snapshot) -> bool:
        return live.callee.definition.name == self.function and _form(live) == self.form

    def records(self, recorder: Recorder) -> Iterator[tuple[Definition, FunctionRecord]]:
        """This call, in place of the first that fits it."""
        for definition, record in recorder.records.items():
            for trait, sample in record.selection.holders.items():
                if self.fits(sample.snapshot):
                    selection = Selection({trait: SampledCall(self.placed_in(sample.snapshot))})
                    yield (
                        definition,
                        FunctionRecord(1, selection, self.usage or Usage(is_known=False)),
                    )

    def placed_in(self, live: Snapshot) -> Snapshot:
        """The live call lends the function, the devices, and arguments that no file can hold."""
        twins = {}
        for path, x in live.tensors.items():
            array, strides = self.arrays[name_of(path)], self.strides[name_of(path)]
            twins[x] = replace(x, array=array, strides=tuple(strides) if strides else None)
        return replace(
            live,
            caller=self.caller,
            tensors={path: twins[x] for path, x in live.tensors.items()},
            settings={p: self.settings.get(name_of(p), x) for p, x in live.settings.items()},
        )


def _form(snapshot: Snapshot) -> list[list[str]]:
    """What two calls must share for the values of one to fit the other."""
    tensors = ([name_of(path), x.kind.dtype] for path, x in snapshot.tensors.items())
    settings = ([name_of(path), type(x).__name__] for path, x in snapshot.settings.items())
    return [*tensors, *settings, list(map(name_of, snapshot.marked))]
