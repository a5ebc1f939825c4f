"""The adapter for Paddle."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import paddle

from ....kernels.arrays import Array, module_of
from .plain import Kind, Tensor
from .taped import HAS_CUPY, Taped


class Paddle(Taped):
    module_type = paddle.nn.Layer
    passes_views = False  # a PyLayer gets a contiguous copy of dy

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def device(self, tensor: Tensor) -> Any:
        return tensor.place

    def array(self, tensor: Tensor) -> Array:
        tensor = tensor.detach()
        if tensor.dtype == paddle.bfloat16:
            tensor = tensor.astype("float32")
        if tensor.place.is_gpu_place() and HAS_CUPY:
            import cupy

            return cupy.from_dlpack(tensor)
        return tensor.numpy()

    def tensor(self, array: Array, kind: Kind) -> Tensor:
        if module_of(array).__name__ == "cupy":
            tensor = paddle.from_dlpack(array)
        else:
            tensor = paddle.to_tensor(array, place=kind.device)
        return tensor.astype(kind.native_dtype) if kind.is_carried_by(array) else tensor

    def is_marked(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def mark(self, tensor: Tensor, wanted: bool) -> None:
        tensor.stop_gradient = not wanted

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, paddle.base.framework.EagerParamBase)

    def submodules(self, module: Any) -> Iterable[Any]:
        return list(module.sublayers(include_self=True))

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        generators = [
            partial(paddle.set_rng_state, paddle.get_rng_state(device), device)
            for device in {"cpu", paddle.get_device()}
        ]
        return [*generators, *super().saved_state(values)]

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = paddle.enable_grad()
        return context

    def grad(
        self, outputs: list[Tensor], inputs: list[Tensor], dys: list[Tensor], again: bool
    ) -> Sequence[Tensor | None]:
        return list(paddle.grad(outputs, inputs, dys, retain_graph=again, allow_unused=True))
