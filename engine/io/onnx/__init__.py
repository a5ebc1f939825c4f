"""ONNX models as networks."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ....kernels.errors import require

if TYPE_CHECKING:
    from .model import Model


def open_model(path: Path) -> "Model":
    require(find_spec("onnx"), "reading ONNX needs an extra: pip install 'paddle-netop[onnx]'")
    from .model import Model  # onnx is slow to import

    return Model(path)
