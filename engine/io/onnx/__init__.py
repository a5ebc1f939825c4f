"""ONNX models as networks, and Paddle's, which are converted to ONNX first."""

import contextlib
import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ....kernels.errors import require
from ...runtime.feed import Fed

if TYPE_CHECKING:
    from .model import Model


def is_model(path: Path) -> bool:
    """A network is saved as JSON under any suffix. No ONNX model starts with a brace."""
    is_onnx = path.suffix.lower() == ".onnx" and path.exists() and _start(path)[:1] != b"{"
    return is_onnx or is_paddle(path)


def is_paddle(path: Path) -> bool:
    is_program = re.match(rb'\s*{\s*"base_code"', _start(path))
    return bool(is_program) or (path.suffix.lower() == ".pdmodel" and path.is_file())


def open_model(path: Path, feed: Mapping[str, Fed], apart: Collection[str] = ()) -> "Model":
    """A folded copy of a weight is tied to it again, unless it is fed or named in `apart`."""
    from_paddle = is_paddle(path)
    extra, kind = ("paddle", "a Paddle model") if from_paddle else ("onnx", "ONNX")
    packages = ("onnx", "paddle2onnx", "paddle") if from_paddle else ("onnx",)
    require(
        all(map(find_spec, packages)),
        f"reading {kind} needs an extra: pip install 'paddle-netop[{extra}]'",
    )
    from . import exporters, reader  # onnx is slow to import
    from .model import Model

    if from_paddle:
        proto, record = exporters.paddle.converted(path)
    else:
        proto = reader.read_model(path)
        record = exporters.restore(proto, path, {*feed, *apart})
    return Model(path, proto, record, feed)


def _start(path: Path) -> bytes:
    if path.is_file():  # a pipe would wait
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(64)
    return b""
