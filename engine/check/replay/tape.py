"""A record of PyTorch's work: entries that read and write views of buffers.

A buffer is a storage, so views, writes in place and `.data` need no entries of their own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_leaves

from ..frameworks.plain import Tensor


@dataclass(eq=False)
class Buffer:
    dtype: Any
    size: int
    initial: Tensor | None = None
    """Its values, if it was there before the record began, or came from outside PyTorch."""
    final: Tensor | None = None
    """What the record left in such a one, as in a running mean."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Op:
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]
    """One for each leaf of what it returned."""
    mutated: list[View]
    decisions: list[Any]
    """For each result, what it was if it is an index, a mask or a Python value; or else None."""
    line: tuple[str, int]
    choices: Mapping[View, Tensor] = field(default_factory=dict)
    """The floats that it chose among, if it is a maximum or the like."""

    @property
    def views(self) -> list[View]:
        leaves = tree_leaves([self.args, self.kwargs, self.results])
        return [leaf for leaf in leaves if isinstance(leaf, View)]


@dataclass(frozen=True)
class Given:
    """Values that no replay can make: a random draw, or a float's bits."""

    target: View
    values: Tensor

    @property
    def views(self) -> list[View]:
        return [self.target]


@dataclass(frozen=True)
class Kernel:
    launch: Any
    """A Triton launch, with views for its tensors."""
    views: list[View]


Entry = Op | Given | Kernel


@dataclass
class Tape:
    forward: list[Entry] = field(default_factory=list)
    backward: list[Entry] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    dys: list[View] = field(default_factory=list)
    gradients: list[View | None] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    has_tf32: bool = False

    @property
    def entries(self) -> list[Entry]:
        return [*self.forward, *self.backward]

    @property
    def constants(self) -> Iterator[Buffer]:
        """Of floats, and neither made by an op nor an input."""
        given = {view.buffer for view in (*self.inputs, *self.dys)}
        made = (buffer for buffer in self.buffers if buffer not in given)
        return (x for x in made if x.initial is not None and x.dtype.is_floating_point)
