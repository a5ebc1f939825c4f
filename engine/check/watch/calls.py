"""One call of a hand-written derivative, and a copy of it that outlives the call."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import InputError
from ..definitions import Definition
from ..frameworks.layout import Strides
from ..frameworks.plain import Adapter, Tensor, TensorKind
from ..functions import trees
from ..functions.signature import checked_kind
from ..report import Mode
from .objects import Objects

ValuesByPath = Mapping[trees.KeyPath, Any]


@dataclass(frozen=True)
class Callee:
    definition: Definition
    adapter: Adapter
    function: Callable[..., Any]
    """Calls it again, under the settings that it ran under."""
    variant: Hashable = None
    """What tells apart two of one definition, such as a factory's classes, or autocast."""


@dataclass(frozen=True)
class WatchedCall:
    callee: Callee
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    caller: str
    differentiated: Collection[trees.KeyPath]
    modes: Collection[Mode] = (Mode.REVERSE,)
    may_be_read: bool = True
    """Not while a GPU's work is captured as a graph."""

    @cached_property
    def values(self) -> ValuesByPath:
        return dict(trees.leaves(self.arguments))

    @cached_property
    def tensors(self) -> ValuesByPath:
        return {path: x for path, x in self.values.items() if self.callee.adapter.is_tensor(x)}

    @cached_property
    def readable(self) -> ValuesByPath:
        """The other tensors can only be passed on as they are."""
        return {path: x for path, x in self.tensors.items() if _is_readable(self.callee.adapter, x)}

    @cached_property
    def settings(self) -> ValuesByPath:
        return {path: x for path, x in self.values.items() if path not in self.tensors}

    @cached_property
    def objects(self) -> Objects:
        return Objects.among(self.callee.adapter, self.settings.values())

    @cached_property
    def marked(self) -> tuple[trees.KeyPath, ...]:
        return tuple(self.differentiated)


class Pool:
    """One copy of the same values, however many calls hold them.

    Neither a tensor's identity nor its version would do: optimizers write through `.data`.
    """

    def __init__(self) -> None:
        self._arrays = WeakValueDictionary[Hashable, Array]()

    def shared(self, array: Array) -> Array:
        array = np.asarray(array, order="C")
        key = array.shape, array.dtype, hashlib.sha256(array.reshape(-1).view(np.uint8)).digest()
        return self._arrays.setdefault(key, array)


@dataclass(frozen=True, eq=False)
class Stored:
    """On the host, so that it takes none of the script's GPU memory."""

    array: Array
    kind: TensorKind
    strides: Strides | None
    like: Tensor | None
    """The tensor itself, if it is a parameter or has a class of its own."""


@dataclass(frozen=True)
class Snapshot:
    callee: Callee
    caller: str
    skeleton: Any
    settings: ValuesByPath
    tensors: Mapping[trees.KeyPath, Stored]
    marked: tuple[trees.KeyPath, ...]
    objects: Objects

    @classmethod
    def of(cls, call: WatchedCall, pool: Pool) -> "Snapshot":
        distinct = {id(x): x for x in call.readable.values()}
        stored = {key: _stored(call.callee.adapter, x, pool) for key, x in distinct.items()}
        tensors = {path: stored[id(x)] for path, x in call.readable.items()}
        settings = {
            path: x.copy() if isinstance(x, np.ndarray) else x
            for path, x in call.values.items()
            if path not in tensors
        }
        skeleton = trees.replaced(call.arguments, dict.fromkeys(tensors))
        return cls(call.callee, call.caller, skeleton, settings, tensors, call.marked, call.objects)

    @property
    def arrays(self) -> list[Array]:
        return [x.array for x in self.tensors.values()]

    @property
    def uniform(self) -> list[trees.KeyPath]:
        """Tensors of one value throughout, as scales, biases and masks start."""
        return [path for path, x in self.tensors.items() if _is_uniform(x.array)]

    @contextmanager
    def restored(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        adapter, made = self.callee.adapter, {}
        with ExitStack() as stack:
            stack.enter_context(adapter.settings(self.arrays))
            stack.enter_context(self.objects.as_they_were())
            for x in set(self.tensors.values()):
                made[x] = adapter.tensor(x.array.copy(), x.kind, x.strides)
                if adapter.is_parameter(x.like):  # the function may reach it by a module too
                    stack.enter_context(adapter.substituting(x.like, made[x]))
                    made[x] = x.like
                elif x.like is not None:
                    made[x] = adapter.as_class_of(made[x], x.like)
            tensors = {path: made[x] for path, x in self.tensors.items()}
            yield trees.replaced(self.skeleton, {**self.settings, **tensors})


def _is_readable(adapter: Adapter, tensor: Tensor) -> bool:
    try:
        checked_kind(adapter, tensor, "")
    except InputError:
        return False
    return True


def _stored(adapter: Adapter, tensor: Tensor, pool: Pool) -> Stored:
    like = None if adapter.is_plain(tensor) else tensor
    array = pool.shared(adapter.host_copy(tensor))
    return Stored(array, adapter.kind(tensor), adapter.strides(tensor), like)


def _is_uniform(array: Array) -> bool:
    """A single number counts if a formula could leave it out."""
    return bool(
        array.min() == array.max() if array.size > 1 else array.size and array.item() in (0, 1)
    )
