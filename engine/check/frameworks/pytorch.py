"""The adapter for PyTorch."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.autograd import forward_ad

from ....kernels.arrays import Array
from ....kernels.errors import require
from ..patching import held
from ..report import Mode
from .layout import Strides, extent
from .plain import FlatFunction, Tensor, TensorKind
from .taped import HAS_CUPY, Keep, Taped
from .torch_graph import accumulated, grads_set_aside, is_reentrant, nodes_behind


class PyTorch(Taped):
    name, package, library, module_type = "PyTorch", "torch", torch, torch.nn.Module
    modes, can_replay = tuple(Mode), True
    _is_reentrant = False
    """Of a function that this adapter has run."""

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def as_result(self, value: Any) -> object:
        is_subclass = isinstance(value, torch.Tensor) and type(value) is not torch.Tensor
        return value.as_subclass(torch.Tensor) if is_subclass else value

    def device(self, tensor: Tensor) -> Any:
        require(not torch.nn.parameter.is_lazy(tensor), "it is lazy; run its module once first")
        dense = tensor.layout == torch.strided and not tensor.is_nested
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        holds_values = not (tensor.is_meta or tensor.is_quantized or is_wrapper)
        require(dense and holds_values, "only dense tensors that hold values work")
        if (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor) and tensor.numel():
            require(tensor.untyped_storage().nbytes(), "its storage has been freed")
        return tensor.device

    def strides(self, tensor: Tensor) -> Strides | None:
        return None if tensor.is_contiguous() else tuple(tensor.stride())

    def as_class_of(self, tensor: Tensor, given: Tensor) -> Tensor:
        if type(given) is torch.Tensor:
            return tensor
        twin = tensor.as_subclass(type(given))
        vars(twin).update(vars(given))
        return twin

    def to_array(self, tensor: Tensor) -> Array:
        """Of a copy: memory that an array has seen can no longer be resized, as FSDP must."""
        tensor = tensor.detach().to_dense()  # an embedding's gradient may be sparse
        tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        stays = tensor.is_cuda and HAS_CUPY
        tensor = tensor.to(tensor.device if stays else "cpu", copy=True)
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        if stays:
            import cupy

            return cupy.from_dlpack(tensor)
        return tensor.numpy()

    def host_copy(self, tensor: Tensor) -> Array:
        return self.array(tensor.detach().cpu())

    def extremes(self, tensor: Tensor) -> tuple[float, float]:
        tensor = tensor.detach()
        if not tensor.is_floating_point():  # not every integer type has the kernel
            return super().extremes(tensor.cpu())
        return float(tensor.amin()), float(tensor.amax())

    def from_array(self, array: Array, kind: TensorKind) -> Tensor:
        dtype = kind.native_dtype if kind.is_held_in(array) else None
        if array.flags.c_contiguous:
            return torch.from_dlpack(array).to(kind.device, dtype)
        # A cast or a move would close the gaps, so the layout is built anew.
        distinct = array[tuple(slice(None if step else 1) for step in array.strides)]
        values = torch.from_dlpack(distinct.copy()).to(kind.device, dtype)
        strides = tuple(step // array.itemsize for step in distinct.strides)
        return _with_strides(values, strides).expand(array.shape)

    def copy(self, tensor: Tensor) -> Tensor:
        strides = self.strides(tensor)
        return _with_strides(tensor, strides) if strides else tensor.clone()

    def is_marked(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def mark(self, tensor: Tensor, wanted: bool) -> None:
        tensor.requires_grad_(wanted)

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def is_plain(self, tensor: Tensor) -> bool:
        return type(tensor) is torch.Tensor

    def is_out_of_memory(self, error: BaseException) -> bool:
        # The host's allocator has no class of its own, and gives the system's error.
        is_on_host = type(error) is RuntimeError and os.strerror(errno.ENOMEM) in str(error)
        return is_on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)

    def prepare_to_fork(self) -> None:
        import_module("torch.fx.experimental.symbolic_shapes")  # as a backward with a dy does

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def is_on_host(self, kind: TensorKind) -> bool:
        return bool(kind.device.type == "cpu")

    def gradients_kept(self, members: Iterable[Tensor]) -> AbstractContextManager[Any]:
        return grads_set_aside(member for member in members if member.is_leaf)

    def submodules(self, module: Any) -> Iterable[Any]:
        return list(module.modules())

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        values = list(values)
        generators = [torch.default_generator]
        generators += (value for value in values if isinstance(value, torch.Generator))
        steps: list[Callable[[], Any]] = [partial(g.set_state, g.get_state()) for g in generators]
        for device in {value.device for value in values if self.is_tensor(value)}:
            if device.type != "cpu":
                backend = torch.get_device_module(device)
                steps.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
        # Autocast remembers a parameter's cast by the object, whatever values that now holds.
        return [*steps, torch.clear_autocast_cache, *super().saved_state(values)]

    @contextmanager
    def settings(self, arrays: Sequence[Array]) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # our patches hold on one thread
        ):
            yield

    def poisoning(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        # This mode fills what `empty` gives, in C++ extensions too.
        mode = torch.get_deterministic_debug_mode
        return held(mode, torch.set_deterministic_debug_mode, mode() or "warn")

    def all_or_none(self, outputs: Sequence[Tensor]) -> str:
        found = is_reentrant(outputs)
        self._is_reentrant |= found
        return "a reentrant backward" if found else ""

    def grad(
        self, outputs: list[Tensor], inputs: list[Tensor], dys: list[Tensor], *, keep: Keep
    ) -> Sequence[Tensor | None]:
        retain, record = keep != "nothing", keep == "history"
        if not record and self._is_reentrant:
            return accumulated(outputs, inputs, dys, retain)
        found = torch.autograd.grad(outputs, inputs, dys, retain, record, allow_unused=True)
        # Such a node raises only under `backward()`. Here it would read as a derivative of zero.
        behind = nodes_behind([dx for dx in found if record and dx is not None])
        if any(isinstance(node, torch._C._functions.Error) for node in behind):
            raise NotImplementedError("a backward is marked as once_differentiable")
        return list(found)

    def cut(self, output: Tensor) -> Tensor:
        return _GradientBarrier.apply(output)

    def jvp(
        self, call: FlatFunction, tensors: list[Tensor], tangents: Mapping[int, Tensor]
    ) -> list[Tensor]:
        with forward_ad.dual_level():
            duals = [
                self._dual(tensor, tangents[k]) if k in tangents else tensor
                for k, tensor in enumerate(tensors)
            ]
            pairs = map(forward_ad.unpack_dual, call(duals))
            return [torch.zeros_like(y) if dy is None else dy.clone() for y, dy in pairs]

    def vmap(self, call: FlatFunction, axis: int = 0) -> FlatFunction:
        mapped: FlatFunction = torch.vmap(call, axis)
        return mapped

    def _dual(self, tensor: Tensor, tangent: Tensor) -> Tensor:
        if not self.is_parameter(tensor):
            return forward_ad.make_dual(tensor, tangent)
        # A module reaches its parameter by the object, so that must hold the tangent.
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensor):
            return tensor.copy_(forward_ad.make_dual(tensor.detach().clone(), tangent))


class _GradientBarrier(torch.autograd.Function):  # type: ignore[misc]
    """Unlike `detach`, it lets earlier backwards run, with None for dy."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(_ctx: Any, _dy: Tensor) -> None:
        return None


def _with_strides(values: Tensor, strides: Strides) -> Tensor:
    memory = values.new_zeros(extent(values.shape, strides))
    return memory.as_strided(values.shape, strides).detach().copy_(values)
