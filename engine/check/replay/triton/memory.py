"""The tensors of one launch, behind made-up addresses, so that each access can be vetted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .....kernels.arrays import Array
from ...options import DISTINCT_STORES, WITHIN_TENSORS, WRITTEN_FIRST
from ..base import Uninterpretable

UNWRITTEN = 0x7FF8_5A5A_5A5A_5A5A
"""The bits of the NaN that a replay's `empty` holds."""
UNWRITTEN_INDEX = -0x5A5A_5A5A
_REGION = 48
"""An address has its operand's number above this bit, and starts in the middle of those below."""


@dataclass(eq=False)
class Storage:
    values: Array
    """Flat. Floats of every type are float64."""
    adjoint: Array | None = None
    moves: bool = False
    """Whether it holds anything that depends on the inputs being differentiated."""

    @cached_property
    def writers(self) -> Array:
        """The last program to store to each element, counted from 1."""
        return np.zeros(self.values.size, np.int32)

    @cached_property
    def is_read(self) -> Array:
        """Which elements the launch has read before it wrote them."""
        return np.zeros(self.values.size, bool)


@dataclass(frozen=True)
class TensorArgument:
    """A tensor that is passed to a kernel."""

    name: str
    storage: Storage
    start: int
    extent: int
    dtype: str
    """In PyTorch's words."""


@dataclass(frozen=True)
class Access:
    operand: TensorArgument
    lanes: Array
    """Flat positions in the block."""
    elements: Array


@dataclass
class LaunchMemory:
    where: Callable[[], str]
    """The kernel's line that is running."""
    program: int = 0
    holds_a_lock: bool = False
    """Whether the last value that this program swapped in atomically was other than 0."""
    breaches: dict[str, str] = field(default_factory=dict)
    _operands: list[tuple[TensorArgument, int]] = field(default_factory=list)

    def address_of(self, operand: TensorArgument, itemsize: int) -> int:
        self._operands.append((operand, itemsize))
        return (len(self._operands) << _REGION) + (1 << _REGION - 1)

    def accesses(self, addresses: Array, mask: Array, itemsize: int, verb: str) -> Iterator[Access]:
        """One for each tensor that the lanes point into, without those that miss its storage."""
        lanes = np.flatnonzero(np.broadcast_to(mask, addresses.shape))
        addresses = addresses.reshape(-1)[lanes].astype(np.int64)
        regions = addresses >> _REGION
        is_one = lanes.size and regions.min() == regions.max()
        for region in regions[:1] if is_one else np.unique(regions):
            if not 0 < region <= len(self._operands):
                raise Uninterpretable(f"{self.where()} follows a pointer that is no argument")
            operand, own_size = self._operands[region - 1]
            if own_size != itemsize:
                raise Uninterpretable(f"{self.where()} reads {operand.name} as another type")
            these = slice(None) if is_one else regions == region
            offsets = (addresses[these] - (region << _REGION) - (1 << _REGION - 1)) // itemsize
            yield self._vetted(operand, lanes[these], offsets, verb)

    def read(self, access: Access) -> Array:
        storage = access.operand.storage
        values = storage.values[access.elements]
        storage.is_read[access.elements] |= storage.writers[access.elements] == 0
        if values.dtype.kind == "f":
            is_unwritten = values.view(np.int64) == UNWRITTEN
        else:
            is_unwritten = values == UNWRITTEN_INDEX
        if is_unwritten.any():
            what = _element(access, is_unwritten)
            self._breach(WRITTEN_FIRST, f"loads {what}, which nothing has written")
        return values

    def write(self, access: Access, values: Array, is_atomic: bool = False) -> None:
        storage, elements = access.operand.storage, access.elements
        writers = storage.writers[elements]
        is_anothers = (writers > 0) & (writers != self.program)
        if not (is_atomic or self.holds_a_lock) and is_anothers.any():
            before = storage.values[elements]
            clashes = is_anothers & ~np.isclose(values, before, 1e-9, 1e-300, equal_nan=True)
            if clashes.any():
                both = f"{values[clashes][0]:.6g} where another stored {before[clashes][0]:.6g}"
                self._breach(DISTINCT_STORES, f"stores to {_element(access, clashes)}: {both}")
        storage.values[elements] = values
        storage.writers[elements] = self.program

    def _vetted(self, operand: TensorArgument, lanes: Array, offsets: Array, verb: str) -> Access:
        elements = operand.start + offsets
        if offsets.min() >= 0 and offsets.max() < operand.extent:
            return Access(operand, lanes, elements)
        first = offsets[(offsets < 0) | (offsets >= operand.extent)][0]
        what = f"{verb} element {first:,} of {operand.name}, which spans {operand.extent:,}"
        self._breach(WITHIN_TENSORS, what)
        exists = (elements >= 0) & (elements < operand.storage.values.size)
        return Access(operand, lanes[exists], elements[exists])

    def _breach(self, contract: str, what: str) -> None:
        if contract not in self.breaches:
            self.breaches[contract] = f"at {self.where()}, program {self.program - 1} {what}"


def _element(access: Access, chosen: Array) -> str:
    return f"element {access.elements[chosen][0] - access.operand.start:,} of {access.operand.name}"
