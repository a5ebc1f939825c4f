"""ONNX models as networks."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from ....kernels.errors import require
from ....kernels.spec import Shape
from ...graph.network import Network


def import_onnx(path: Path, shapes: Mapping[str, Shape], batch: int | None = None) -> Network:
    """The model at `path`, for inputs of these `shapes`. Names that are no inputs are ignored."""
    require(find_spec("onnx"), "reading ONNX needs an extra: pip install 'paddle-netop[onnx]'")
    from .importer import convert_model
    from .reader import read_model

    return convert_model(read_model(path), path, shapes, batch)
