"""One operator applied to named variables."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...kernels.concurrency import cached_property
from ...kernels.declaration import Operator, Slot
from ...kernels.errors import InputError, unknown

EMPTY = "@EMPTY@"
Generated = Literal["sum", "zeros", "seed"]
Arguments = Mapping[str, tuple[str, ...]]
"""The variables in each slot, in the order that the slots are declared."""


@dataclass(frozen=True, eq=False)
class Op:
    operator: Operator
    input_slots: Arguments
    output_slots: Arguments
    attrs: Mapping[str, Any]
    name: str = ""
    place: str = ""
    """Where a file has this op, or the op that it was generated from."""
    generated: Generated | None = None
    """Why backward added this op, if it is not a grad op."""
    temporaries: frozenset[str] = frozenset()
    """Those of its variables that no user named."""
    seed_is_implied: bool = False
    """Its seed comes from its output's name, and was not given."""

    @property
    def type(self) -> str:
        return self.operator.type

    @property
    def is_grad(self) -> bool:
        return self.operator.forward is not None

    @property
    def inputs(self) -> list[str]:
        """The flat form: `input_format` says where each slot starts."""
        return [name for names in self.input_slots.values() for name in names]

    @property
    def outputs(self) -> list[str]:
        return [name for names in self.output_slots.values() for name in names]

    @property
    def input_format(self) -> list[int]:
        return format_of(self.input_slots)

    @property
    def output_format(self) -> list[int]:
        return format_of(self.output_slots)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name != EMPTY)

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name != EMPTY)

    @property
    def values_read(self) -> list[str]:
        """The inputs whose values the kernel gets, and not only their shapes."""
        return [name for slot, name in self.input_entries() if slot.reads == "value"]

    def input(self, slot: str) -> Any:
        """A slot's variable, a list of them if it is variadic, or None if it is empty."""
        return _named_slot(self.operator.inputs, self.input_slots, slot)

    def output(self, slot: str) -> Any:
        return _named_slot(self.operator.outputs, self.output_slots, slot)

    def input_entries(self) -> Iterator[tuple[Slot, str]]:
        return _entries(self.operator.inputs, self.input_slots)

    def output_entries(self) -> Iterator[tuple[Slot, str]]:
        return _entries(self.operator.outputs, self.output_slots)

    def renamed(self, read: Callable[[str], str], write: Callable[[str], str]) -> "Op":
        """Every input is renamed before any output."""
        inputs = {slot: tuple(map(read, names)) for slot, names in self.input_slots.items()}
        outputs = {slot: tuple(map(write, names)) for slot, names in self.output_slots.items()}
        return replace(self, input_slots=inputs, output_slots=outputs)

    def leaves(self) -> Iterator["Op"]:
        yield self

    def __str__(self) -> str:
        return label(self.place, self.type, self.name)


def label(place: str, kind: str, name: str) -> str:
    """How a message points to an op."""
    return " ".join(filter(None, [place, kind, name and repr(name)]))


def format_of(arguments: Arguments) -> list[int]:
    return list(itertools.accumulate(map(len, arguments.values()), initial=0))


def as_declared(slot: Slot, entries: Sequence[Any]) -> Any:
    """A slot's entries as kernels see them: a list, one entry, or None."""
    return list(entries) if slot.variadic else entries[0] if entries else None


def _entries(slots: Sequence[Slot], arguments: Arguments) -> Iterator[tuple[Slot, str]]:
    return ((slot, name) for slot in slots for name in arguments[slot.name] if name != EMPTY)


def _named_slot(slots: Sequence[Slot], arguments: Arguments, name: str) -> Any:
    if name not in arguments:
        raise InputError(unknown("slot", name, arguments))
    return as_declared(next(slot for slot in slots if slot.name == name), arguments[name])
