"""One call of a hand-written derivative, and a copy of it that outlives the call."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from ....kernels.arrays import Array, to_host
from ....kernels.errors import InputError
from ..closeness import largest
from ..frameworks.layout import Strides
from ..frameworks.plain import Adapter, Kind, Tensor
from ..functions import trees
from ..functions.signature import checked_kind
from ..report import Mode
from .definitions import Definition
from .objects import Objects

Values = Mapping[trees.Path, Any]


@dataclass(frozen=True)
class Callee:
    definition: Definition
    adapter: Adapter
    function: Callable[..., Any]
    """Calls it again, under the settings that it ran under."""
    variant: Hashable = None
    """What tells apart two of one definition, such as a factory's classes, or autocast."""


@dataclass(frozen=True)
class Call:
    callee: Callee
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    caller: Callable[[], str]
    differentiated: Collection[trees.Path] | None = None
    """Unless the tensors themselves are marked."""
    modes: Collection[Mode] = (Mode.REVERSE,)

    @cached_property
    def values(self) -> Values:
        return dict(trees.leaves(self.arguments))

    @cached_property
    def tensors(self) -> Values:
        return {path: x for path, x in self.values.items() if self.callee.adapter.is_tensor(x)}

    @cached_property
    def objects(self) -> Objects:
        others = (x for path, x in self.values.items() if path not in self.tensors)
        return Objects.among(self.callee.adapter, others)

    @cached_property
    def marked(self) -> tuple[trees.Path, ...]:
        if self.differentiated is not None:
            return tuple(self.differentiated)
        return tuple(path for path, x in self.tensors.items() if self.callee.adapter.is_marked(x))

    @property
    def signature(self) -> tuple[Hashable, Hashable]:
        """The tensors' layout, and all else."""
        firsts: dict[int, trees.Path] = {}
        layout = (
            (path, firsts.setdefault(id(x), path), self._layout(x))
            for path, x in self.tensors.items()
        )
        others = ((path, _key(x)) for path, x in self.values.items() if path not in self.tensors)
        return tuple(layout), (self.callee.variant, self.marked, self.objects.key, *others)

    def _layout(self, tensor: Tensor) -> object:
        try:
            adapter = self.callee.adapter
            return adapter.kind(tensor), tuple(tensor.shape), adapter.strides(tensor)
        except InputError:
            return type(tensor)


@dataclass(frozen=True, eq=False)
class Stored:
    """On the host, so that it takes none of the script's GPU memory."""

    array: Array
    kind: Kind
    strides: Strides | None
    like: Tensor | None
    """The tensor itself, if it is a parameter or has a class of its own."""


@dataclass(frozen=True)
class Snapshot:
    callee: Callee
    caller: str
    skeleton: Any
    settings: Values
    tensors: Mapping[trees.Path, Stored]
    marked: tuple[trees.Path, ...]
    objects: Objects

    @classmethod
    def of(cls, call: Call) -> "Snapshot":
        distinct = {id(x): x for x in call.tensors.values()}
        stored = {key: _stored(call.callee.adapter, x) for key, x in distinct.items()}
        tensors = {path: copy for path, x in call.tensors.items() if (copy := stored[id(x)])}
        settings = {
            path: x.copy() if isinstance(x, np.ndarray) else x
            for path, x in call.values.items()
            if path not in tensors
        }
        skeleton = trees.replaced(call.arguments, dict.fromkeys(tensors))
        return cls(
            call.callee, call.caller(), skeleton, settings, tensors, call.marked, call.objects
        )

    @property
    def uniform(self) -> list[trees.Path]:
        """Tensors of one value throughout, as scales, biases and masks start."""
        return [path for path, x in self.tensors.items() if _is_uniform(x.array)]

    @property
    def magnitude(self) -> float:
        arrays = [x.array for x in self.tensors.values() if x.kind.is_float]
        has_nan = any(np.isnan(array).any() for array in arrays)
        return math.nan if has_nan else max([1.0, *map(largest, arrays)])

    @contextmanager
    def restored(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        adapter, made = self.callee.adapter, {}
        with ExitStack() as stack:
            stack.enter_context(adapter.settings([x.array for x in self.tensors.values()]))
            stack.enter_context(self.objects.as_they_were())
            for x in set(self.tensors.values()):
                made[x] = adapter.tensor(x.array.copy(), x.kind, x.strides)
                if adapter.is_parameter(x.like):  # the function may reach it by a module too
                    stack.enter_context(adapter.lending(x.like, made[x]))
                    made[x] = x.like
                elif x.like is not None:
                    made[x] = adapter.as_class_of(made[x], x.like)
            tensors = {path: made[x] for path, x in self.tensors.items()}
            yield trees.replaced(self.skeleton, {**self.settings, **tensors})


def _stored(adapter: Adapter, tensor: Tensor) -> Stored | None:
    """None for one that can only be passed as it is."""
    try:
        kind = checked_kind(adapter, tensor, "")
    except InputError:
        return None
    like = None if adapter.is_plain(tensor) else tensor
    return Stored(to_host(adapter.array(tensor)).copy(), kind, adapter.strides(tensor), like)


def _is_uniform(array: Array) -> bool:
    """A single number counts if a formula could leave it out."""
    return bool(
        array.min() == array.max() if array.size > 1 else array.size and array.item() in (0, 1)
    )


def _key(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    if isinstance(value, FunctionType):  # a lambda is made anew for each call
        return value.__code__
    try:
        hash(value)
    except TypeError:
        return type(value)
    return type(value), repr(value) if isinstance(value, float) else value  # NaN is not itself
