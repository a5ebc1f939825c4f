"""Dataclasses as JSON, with each object written once however many others refer to it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from ....kernels.errors import InputError, require

FORMAT = 1
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_STORED_NAMES = {
    "AtenOp": "Op",
    "BackwardPass": "Backward",
    "EntryContext": "Scope",
    "KernelLaunch": "Kernel",
    "ModuleActivation": "Activation",
    "Reproducer": "Evidence",
    "SweepTrial": "Trial",
    "WatchResults": "Results",
    "WatchSettings": "Settings",
}
"""A class's name is part of the format, so one that is renamed keeps its old name in files."""


class Encoder:
    """A value is JSON's own, or else a list that begins with its kind."""

    def __init__(self, modules: Iterable[ModuleType], other: Callable[[Any], list[Any]]) -> None:
        """The modules hold the classes that may occur, and `other` encodes all else."""
        self._kinds, self._other = set(_classes_in(modules).values()), other
        self._objects: list[Any] = []
        self._positions: dict[int, tuple[int, Any]] = {}

    def document(self, value: Any) -> str:
        root = self.encoded(value)
        return json.dumps({"format": FORMAT, "objects": self._objects, "root": root})

    def encoded(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return ["enum", _stored_name(type(value)), value.value]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, dict):
            return ["dict", *([self.encoded(k), self.encoded(x)] for k, x in value.items())]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, *map(self.encoded, value)]
        if type(value) not in self._kinds:
            return self._other(value)
        if id(value) not in self._positions:  # it comes after all that it refers to
            members = {x.name: self.encoded(getattr(value, x.name)) for x in fields(value)}
            self._positions[id(value)] = len(self._objects), value
            self._objects.append([_stored_name(type(value)), members])
        return ["object", self._positions[id(value)][0]]


class Decoder:
    def __init__(self, modules: Iterable[ModuleType], other: Callable[..., Any]) -> None:
        self._kinds, self._other = _classes_in(modules), other
        self._objects: list[Any] = []

    def value_of(self, document: str | bytes) -> Any:
        try:
            parsed = json.loads(document)
            version = parsed["format"]
            require(version == FORMAT, f"it has format {version}, and this reads {FORMAT}")
            for name, members in parsed["objects"]:
                given = {key: self.decoded(x) for key, x in members.items()}
                self._objects.append(self._kinds[name](**given))
            return self.decoded(parsed["root"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"it is damaged, or from another PyTorch: {error!r}") from None

    def decoded(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self.decoded, parts))
        if kind == "dict":
            return {self.decoded(key): self.decoded(x) for key, x in parts}
        if kind in ("object", "enum"):
            return self._objects[parts[0]] if kind == "object" else self._kinds[parts[0]](parts[1])
        return complex(*parts) if kind == "complex" else self._other(kind, *parts)


def _stored_name(kind: type) -> str:
    return _STORED_NAMES.get(kind.__name__, kind.__name__)


def _classes_in(modules: Iterable[ModuleType]) -> dict[str, Any]:
    found = (x for module in modules for x in vars(module).values() if isinstance(x, type))
    return {_stored_name(x): x for x in found if is_dataclass(x) or issubclass(x, Enum)}
