"""The adapter for NumPy and CuPy arrays, which the frameworks' adapters extend."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ....kernels.arrays import Array, is_floating, module_of
from ....kernels.errors import InputError

Tensor: TypeAlias = Any
"""An array of the kind that the function under test takes."""

Call = Callable[[Sequence[Tensor]], list[Tensor]]
Pullback = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""From one dy per output to one gradient per wanted input."""


@dataclass(frozen=True)
class Kind:
    """What a tensor is besides its values."""

    dtype: str
    native_dtype: Any
    device: Any

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def is_carried_by(self, array: Array) -> bool:
        """NumPy and CuPy have no bfloat16, so the checker sees its values as float32."""
        return self.dtype == "bfloat16" and array.dtype == np.float32


class Adapter:
    differentiates = False
    always_records = False
    """Whether `evaluate` runs the very code that `differentiate` does."""
    passes_views = True
    """Whether a backward can meet a dy that is strided, or that others still read."""

    def is_tensor(self, value: object) -> bool:
        if isinstance(value, np.generic):  # an integer scalar is a setting
            return value.dtype.kind == "c" or is_floating(value.dtype)
        if isinstance(value, module_of(value).ndarray):
            return value.dtype.kind in "biuc" or is_floating(value.dtype)
        return False

    def as_result(self, value: object) -> object:
        """Code on plain arrays may return a Python float for a scalar."""
        return np.float64(value) if isinstance(value, float) and not self.differentiates else value

    def kind(self, tensor: Tensor) -> Kind:
        dtype = tensor.dtype  # NumPy spells a foreign byte order as ">f8"
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]
        return Kind(name, dtype, self.device(tensor))

    def device(self, tensor: Tensor) -> Any:
        return None

    def array(self, tensor: Tensor) -> Array:
        """The tensor's values for the checker. They may share its memory."""
        if module_of(tensor) is not np:  # `asarray` would move it to the current GPU
            return tensor
        array = np.asarray(tensor)
        native = np.float32 if array.dtype.name == "bfloat16" else array.dtype.newbyteorder("=")
        return array.astype(native, copy=False)

    def tensor(self, array: Array, kind: Kind) -> Tensor:
        """The way back, which keeps the array's strides, and its type unless that is a carrier."""
        return array.astype(kind.native_dtype) if kind.is_carried_by(array) else array

    def is_marked(self, tensor: Tensor) -> bool:
        """Whether the framework tracks its gradient."""
        return False

    def is_parameter(self, tensor: Tensor) -> bool:
        return False

    def members(self, value: object) -> dict[str, Tensor]:
        """The parameters and buffers by name, if `value` is a module."""
        return {}

    def lending(self, member: Tensor, tensor: Tensor) -> AbstractContextManager[Any]:
        """Make a module's parameter or buffer hold `tensor` for a while."""
        return nullcontext()

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        """What puts the random generators, and the modules among `values`, back as they are."""
        return []

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        """The global settings that a call on these inputs needs."""
        return nullcontext()

    def all_or_none(self, outputs: Sequence[Tensor]) -> str:
        """A built-in op behind `outputs` whose backward needs all its gradients wanted, if any."""
        return ""

    def evaluate(self, call: Call, tensors: list[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        return call(tensors)

    def differentiate(
        self, call: Call, tensors: list[Tensor], wanted: Sequence[int], again: bool
    ) -> tuple[list[Tensor], Pullback]:
        """The outputs and their pullback, which with `again` can be called more than once."""
        raise InputError("plain arrays need a backward: backward(*inputs, *dys)")
