"""One function for each ONNX operator, by family. Importing a family registers it."""

from . import (
    activations,
    arithmetic,
    constants,
    images,
    indexing,
    layout,
    norms,
    reductions,
    resize,
)
from .registry import CONVERTERS

__all__ = [
    "CONVERTERS",
    "activations",
    "arithmetic",
    "constants",
    "images",
    "indexing",
    "layout",
    "norms",
    "reductions",
    "resize",
]
