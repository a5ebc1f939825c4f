"""One function for each ONNX operator, by family. Importing a family registers it."""

import importlib
import pkgutil

from .registry import CONVERTERS

__all__ = ["CONVERTERS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
