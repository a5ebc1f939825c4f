"""All that a run needs in order to go on as if it had not stopped.

A file of tensors: `format`, the JSON text `progress` as bytes, and `state/NAME` for each parameter
and for what the optimizer keeps.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, located, require
from ..io.feedfile import read_tensors
from ..io.files import require_storable, save_tensors

FORMAT = 1
_STATE = "state/"


class Epoch(msgspec.Struct):
    epoch: int
    loss: float
    eval: dict[str, Any] | None


class Progress(msgspec.Struct):
    recipe: dict[str, Any]
    """What decides the result, but for the number of epochs."""
    losses: list[float] = []
    """Of each step."""
    epochs: list[Epoch] = []


def require_fit(path: Path, state: Mapping[str, Array]) -> None:
    require_storable(path, ["format", "progress", *(_STATE + name for name in state)])


class Writer:
    """Saves a run again and again. From its first save on, `progress` may only grow."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._recipe = path, _json(progress.recipe)
        self._losses, self._epochs = _GrowingList(progress.losses), _GrowingList(progress.epochs)

    def save(self, state: Mapping[str, Array]) -> None:
        parts = self._recipe, self._losses.text(), self._epochs.text()
        text = np.frombuffer(b'{"recipe": %b, "losses": [%b], "epochs": [%b]}' % parts, np.uint8)
        tensors = {_STATE + name: value for name, value in state.items()}
        save_tensors(self._path, {"format": np.array(FORMAT), "progress": text, **tensors})


def load(path: Path) -> tuple[Progress, dict[str, Array]]:
    tensors = read_tensors(path)
    with located(path):
        require({"format", "progress"} <= tensors.keys(), "is not a checkpoint")
        version = tensors["format"].tolist()
        require(
            version == FORMAT, f"this version reads checkpoints of format {FORMAT}, not {version}"
        )
        try:
            progress = msgspec.convert(json.loads(tensors["progress"].tobytes()), Progress)
        except (ValueError, RecursionError) as error:
            raise InputError(f"its progress is damaged: {error}") from None
        require(progress.losses and progress.epochs, "its progress is damaged: it has no steps")
    return progress, {k.removeprefix(_STATE): v for k, v in tensors.items() if k.startswith(_STATE)}


class _GrowingList:
    """Each item is encoded once, however often the list is saved."""

    def __init__(self, items: Sequence[object]) -> None:
        self._items, self._count, self._text = items, 0, bytearray()

    def text(self) -> bytes:
        """Its JSON, without the brackets."""
        if added := self._items[self._count :]:
            self._text += b", " * bool(self._count) + _json(added)[1:-1]
            self._count += len(added)
        return bytes(self._text)


def _json(value: object) -> bytes:
    """Not by msgspec, which would write a NaN as null."""
    return json.dumps(msgspec.to_builtins(value)).encode()
