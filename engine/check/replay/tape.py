"""A record of PyTorch's work: entries that read and write views of buffers.

A buffer is a storage, so views, writes in place and `.data` need no entries of their own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..frameworks.layout import may_overlap
from ..frameworks.plain import Tensor

Line = tuple[str, int]


@dataclass(eq=False)
class Buffer:
    dtype: Any
    size: int
    initial: Tensor | None = None
    """Its values, if it was there before the record began, or came from outside PyTorch."""
    final: Tensor | None = None
    """What the record left in such a one, as in a running mean."""


@dataclass(frozen=True)
class StopGradient:
    """A stop-gradient."""

    line: Line
    is_detach: bool = True
    """Or `.data`. The other kind is `no_grad`."""
    is_inner: bool = False
    """Inside a function's forward, where it means nothing unless a backward runs it again."""


@dataclass(frozen=True)
class View:
    """Of real numbers. A complex tensor has a last axis of two."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_complex: bool = False
    is_flipped: bool = False
    """Whether it is read as its conjugate or, if it is real, as its negative."""
    stop: StopGradient | None = field(default=None, compare=False)
    """What it is read through."""

    @classmethod
    def whole(cls, buffer: Buffer) -> "View":
        return cls(buffer, 0, (buffer.size,), (1,))

    @cached_property
    def is_whole(self) -> bool:
        count = torch.Size(self.shape).numel()
        return count == self.buffer.size and not may_overlap(self.shape, self.strides)

    @property
    def distinct(self) -> tuple[slice, ...]:
        """An index that drops what is broadcast."""
        return tuple(slice(None if step else 1) for step in self.strides)

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)

    def typed(self, real: Tensor) -> Tensor:
        if not self.is_complex:
            return -real if self.is_flipped else real
        tensor = torch.view_as_complex(real)
        return tensor.conj() if self.is_flipped else tensor

    def untyped(self, tensor: Tensor) -> Tensor:
        if not self.is_complex:
            return -tensor if self.is_flipped else tensor
        return torch.view_as_real((tensor.conj() if self.is_flipped else tensor).resolve_conj())


@dataclass(frozen=True, eq=False)
class AtenOp:
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]
    """One for each leaf of what it returned."""
    mutated: list[View]
    decisions: list[Any]
    """For each result, what it was if it is an index, a mask or a Python value; or else None."""
    line: Line
    choices: Mapping[View, Tensor] = field(default_factory=dict)
    """The floats that it chose among, if it is a maximum or the like."""

    @cached_property
    def reads(self) -> list[View]:
        return [leaf for leaf in tree_leaves([self.args, self.kwargs]) if isinstance(leaf, View)]

    @cached_property
    def writes(self) -> list[View]:
        return [*filter(None, self.results), *self.mutated]


@dataclass(frozen=True, eq=False)
class Given:
    """Values that no replay can make: a random draw, or a float's bits."""

    target: View
    values: Tensor
    foreign: str = ""
    """Where they came from, if they were computed out of sight and may depend on anything."""

    @property
    def reads(self) -> list[View]:
        return []

    @property
    def writes(self) -> list[View]:
        return [self.target]


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    launch: Any
    """A Triton launch, with views for its tensors."""
    reads: list[View]
    writes: list[View]
    """Those that it may have."""
    changes: list[View]


@dataclass(frozen=True, eq=False)
class Tap:
    """A tensor at one moment, whose values or adjoint a replay may want."""

    view: View

    @property
    def reads(self) -> list[View]:
        return [self.view]

    @property
    def writes(self) -> list[View]:
        return []


TapeEntry = AtenOp | Given | KernelLaunch | Tap


def views_of(entry: TapeEntry) -> list[View]:
    return [*entry.reads, *entry.writes]


def copying(source: View, target: View, line: Line) -> AtenOp:
    return AtenOp(torch.ops.aten.clone.default, (source,), {}, [target], [], [None], line)


@dataclass
class Tape:
    forward: list[TapeEntry] = field(default_factory=list)
    backward: list[TapeEntry] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    dys: list[View] = field(default_factory=list)
    gradients: list[View | None] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    has_tf32: bool = False

    @property
    def entries(self) -> list[TapeEntry]:
        return [*self.forward, *self.backward]

    @property
    def constants(self) -> Iterator[Buffer]:
        """Of floats, and neither made by an op nor an input."""
        given = {view.buffer for view in (*self.inputs, *self.dys)}
        made = (buffer for buffer in self.buffers if buffer not in given)
        return (x for x in made if x.initial is not None and x.dtype.is_floating_point)
