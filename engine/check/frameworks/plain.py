"""The adapter for NumPy and CuPy arrays, which the frameworks' adapters extend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ....kernels.arrays import Array, is_floating, module_of, to_host
from ....kernels.errors import InputError
from ..report import Mode
from .layout import Strides, as_complex, as_pairs, conjugated, with_strides
from .poison import poisoned

Tensor: TypeAlias = Any
"""An array of the kind that the function under test takes."""

FlatFunction = Callable[[Sequence[Tensor]], list[Tensor]]
Pullback = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""From one dy per output to one gradient per wanted input."""


@dataclass(frozen=True)
class TensorKind:
    """What a tensor is besides its values."""

    dtype: str
    native_dtype: Any
    device: Any

    @property
    def is_float(self) -> bool:
        """Real or complex."""
        return "float" in self.dtype or self.is_complex

    @property
    def is_complex(self) -> bool:
        return "complex" in self.dtype

    def is_held_in(self, array: Array) -> bool:
        """NumPy and CuPy have no bfloat16, so the checker sees its values as float32."""
        return self.dtype == "bfloat16" and array.dtype == np.float32


class Adapter:
    differentiates = False
    can_replay = False
    survives_fork = True
    """Whether a forked process can compute on the host."""
    always_records = False
    """Whether `evaluate` runs the very code that `differentiate` does."""
    gives_none = True
    """Whether the gradient of an input that no output depends on is None, and not zeros."""
    passes_views = True
    """Whether a backward can meet a dy that is strided, or that others still read."""
    has_strides = True
    """Whether a function can meet an input that is not dense."""
    overwrites = True
    """Whether a function can write to its inputs."""
    conjugates = False
    """Whether a complex gradient is ∂/∂re − i·∂/∂im, and not ∂/∂re + i·∂/∂im."""
    name, package = "NumPy", "numpy"
    modes: Sequence[Mode] = (Mode.REVERSE,)
    refuses_unwanted = False
    """Whether the framework raises if a backward gives a gradient that is not wanted."""

    def is_tensor(self, value: object) -> bool:
        if isinstance(value, np.generic):  # an integer scalar is a setting
            return value.dtype.kind == "c" or is_floating(value.dtype)
        if isinstance(value, module_of(value).ndarray):
            return value.dtype.kind in "biuc" or is_floating(value.dtype)
        return False

    def as_result(self, value: object) -> object:
        """Code on plain arrays may return a Python float for a scalar."""
        return np.float64(value) if isinstance(value, float) and not self.differentiates else value

    def kind(self, tensor: Tensor) -> TensorKind:
        dtype = tensor.dtype  # NumPy spells a foreign byte order as ">f8"
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]
        return TensorKind(name, dtype, self.device(tensor))

    def device(self, tensor: Tensor) -> Any:
        return None

    def strides(self, tensor: Tensor) -> Strides | None:
        """None if it is dense."""
        if tensor.flags.c_contiguous or any(step % tensor.itemsize for step in tensor.strides):
            return None
        return tuple(step // tensor.itemsize for step in tensor.strides)

    def array(self, tensor: Tensor) -> Array:
        """The tensor's values for the checker, which are real. They may share its memory."""
        return as_pairs(self.to_array(tensor))

    def host_copy(self, tensor: Tensor) -> Array:
        """As `array`, in memory of its own, and without taking any of the device's."""
        return to_host(self.array(tensor)).copy()

    def extremes(self, tensor: Tensor) -> tuple[float, float]:
        """The lowest and the highest value, of one that has any."""
        array = self.array(tensor)
        return float(array.min()), float(array.max())

    def tensor(self, array: Array, kind: TensorKind, strides: Strides | None = None) -> Tensor:
        """The way back. It keeps the array's type, unless that is a carrier."""
        array = as_complex(array) if kind.is_complex else array
        return self.from_array(with_strides(array, strides) if strides else array, kind)

    def cotangent(self, array: Array, kind: TensorKind) -> Array:
        """From the checker's convention to the framework's, or back."""
        return conjugated(array) if kind.is_complex and self.conjugates else array

    def as_class_of(self, tensor: Tensor, given: Tensor) -> Tensor:
        """With the caller's subclass, which may run other code."""
        if type(given) is np.ndarray or not isinstance(given, np.ndarray):
            return tensor
        twin = tensor.view(type(given))
        twin.__array_finalize__(given)
        return twin

    def to_array(self, tensor: Tensor) -> Array:
        if module_of(tensor) is not np:  # `asarray` would move it to the current GPU
            return tensor
        array = np.asarray(np.ma.filled(tensor, 0))
        native = np.float32 if array.dtype.name == "bfloat16" else array.dtype.newbyteorder("=")
        return array.astype(native, copy=False)

    def from_array(self, array: Array, kind: TensorKind) -> Tensor:
        return array.astype(kind.native_dtype) if kind.is_held_in(array) else array

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def is_marked(self, tensor: Tensor) -> bool:
        """Whether the framework tracks its gradient."""
        return False

    def may_get_a_dy(self, output: Tensor) -> bool:
        return self.is_marked(output) if self.always_records else self.kind(output).is_float

    def is_parameter(self, tensor: Tensor) -> bool:
        return False

    def is_plain(self, tensor: Tensor) -> bool:
        """Whether a new tensor with its values can stand in for it."""
        return not self.is_parameter(tensor)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    def prepare_to_fork(self) -> None:
        """Load what each forked check would otherwise load for itself."""

    def release_memory(self) -> None:
        """Give back what the framework holds of a device's memory and does not use."""

    def is_on_host(self, kind: TensorKind) -> bool:
        return True

    def gradients_kept(self, members: Iterable[Tensor]) -> AbstractContextManager[Any]:
        """Undo what a backward of the function's own accumulates in a module."""
        return nullcontext()

    def members(self, value: object) -> dict[str, Tensor]:
        """The parameters and buffers by name, if `value` is a module."""
        return {}

    def parts(self, value: object) -> Iterable[Any]:
        """`value`, and if it is a module, those inside it."""
        return [value]

    def substituting(self, member: Tensor, tensor: Tensor) -> AbstractContextManager[Any]:
        """Make a module's parameter or buffer hold `tensor` for a while."""
        return nullcontext()

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        """What puts the random generators, and the modules among `values`, back as they are."""
        return []

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        """The global settings that a call on these inputs needs."""
        return nullcontext()

    def poisoning(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        """Make uninitialised floats NaN for a while."""
        return poisoned(module_of(arrays[0]), lambda x: x.dtype.kind in "fc")

    def all_or_none(self, outputs: Sequence[Tensor]) -> str:
        """An op behind `outputs` that needs all its gradients wanted. It may use up their graph."""
        return ""

    def dropping(self, kept: list[Tensor], dropped: Sequence[Tensor]) -> list[Tensor]:
        """Some outputs of one call, where the others get no dy."""
        return kept

    def evaluate(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int]
    ) -> list[Tensor]:
        return call(tensors)

    def compiled(self, call: FlatFunction, tensors: list[Tensor]) -> FlatFunction | None:
        """`call`, compiled once, if the framework would compile a part of it on every call."""
        return None

    def differentiate(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int], again: bool
    ) -> tuple[list[Tensor], Pullback]:
        """The outputs and their pullback, which with `again` can be called more than once."""
        raise InputError("plain arrays need a backward: backward(*inputs, *dys)")

    # A framework has those of the rest that its `modes` need.

    def cut(self, output: Tensor) -> Tensor:
        """The same values, through which no dy comes back."""
        raise NotImplementedError

    def vjp(
        self,
        call: FlatFunction,
        tensors: list[Tensor],
        wanted: Sequence[int],
        dys: Sequence[Tensor],
    ) -> list[Tensor]:
        """The gradients, such that they can be differentiated again."""
        raise NotImplementedError

    def jvp(
        self, call: FlatFunction, tensors: list[Tensor], tangents: Mapping[int, Tensor]
    ) -> list[Tensor]:
        """The outputs' tangents, from those of the inputs at some positions."""
        raise NotImplementedError

    def vmap(self, call: FlatFunction, axis: int = 0) -> FlatFunction:
        """Over `axis` of every input, and the first axis of every output."""
        raise NotImplementedError
