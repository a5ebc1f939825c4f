"""The adapter for PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ....kernels.arrays import Array
from ....kernels.errors import require
from .plain import Kind, Tensor
from .taped import HAS_CUPY, Taped


class PyTorch(Taped):
    module_type = torch.nn.Module

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def device(self, tensor: Tensor) -> Any:
        require(not torch.nn.parameter.is_lazy(tensor), "it is lazy; run its module once first")
        dense = tensor.layout == torch.strided and not tensor.is_nested
        require(dense and not tensor.is_meta, "only dense tensors that hold values work")
        return tensor.device

    def array(self, tensor: Tensor) -> Array:
        tensor = tensor.detach().to_dense()  # an embedding's gradient may be sparse
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()
        if tensor.is_cuda and HAS_CUPY:
            import cupy

            return cupy.from_dlpack(tensor)
        return tensor.numpy(force=True)

    def tensor(self, array: Array, kind: Kind) -> Tensor:
        dtype = kind.native_dtype if kind.is_carried_by(array) else None
        if array.flags.c_contiguous:
            return torch.from_dlpack(array).to(kind.device, dtype)
        # A cast or a move would close the gaps, so the layout is built anew.
        distinct = array[tuple(slice(None if step else 1) for step in array.strides)]
        values = torch.from_dlpack(distinct.copy()).to(kind.device, dtype)
        strides = [step // array.itemsize for step in distinct.strides]
        return values.new_empty_strided(distinct.shape, strides).copy_(values).expand(array.shape)

    def is_marked(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def mark(self, tensor: Tensor, wanted: bool) -> None:
        tensor.requires_grad_(wanted)

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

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
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def grad(
        self, outputs: list[Tensor], inputs: list[Tensor], dys: list[Tensor], again: bool
    ) -> Sequence[Tensor | None]:
        return list(torch.autograd.grad(outputs, inputs, dys, again, allow_unused=True))
