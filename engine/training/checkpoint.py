"""All that a run needs in order to go on as if it had not stopped.

A file of tensors: `format`, the JSON text `progress` as bytes, and `state/NAME` for each parameter
and for what the optimizer keeps.
"""

import json
from collections.abc import Mapping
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


def save(path: Path, progress: Progress, state: Mapping[str, Array]) -> None:
    text = np.frombuffer(json.dumps(msgspec.to_builtins(progress)).encode(), np.uint8)
    tensors = {_STATE + name: value for name, value in state.items()}
    save_tensors(path, {"format": np.array(FORMAT), "progress": text, **tensors})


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
