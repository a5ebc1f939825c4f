"""The adapter for Paddle."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import paddle

from ....kernels.arrays import Array, module_of
from ....kernels.errors import require
from ..report import Mode
from .layout import Strides
from .plain import Tensor, TensorKind
from .poison import poisoned
from .taped import HAS_CUPY, Keep, Taped

_ALL_OR_NONE = {
    "BatchNormGradNode": "batch_norm",
    "HsigmoidLossGradNode": "hsigmoid_loss",
    "InstanceNormGradNode": "instance_norm",
    "PreluGradNode": "prelu",
    "RnnGradNode": "rnn",
}
"""In Paddle 3.3, an input with `stop_gradient` makes these raise, crash or drop a gradient."""


class Paddle(Taped):
    name, package, library, module_type = "Paddle", "paddle", paddle, paddle.nn.Layer
    passes_views = has_strides = False  # a PyLayer gets contiguous copies
    modes = Mode.REVERSE, Mode.SECOND
    refuses_unwanted = True

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def device(self, tensor: Tensor) -> Any:
        require(
            not tensor.is_sparse() and _has_place(tensor),
            "only dense tensors that hold values work",
        )
        return tensor.place

    def strides(self, tensor: Tensor) -> Strides | None:
        return None

    def to_array(self, tensor: Tensor) -> Array:
        tensor = _dense(tensor.detach())
        if tensor.dtype == paddle.bfloat16:
            tensor = tensor.astype("float32")
        if tensor.place.is_gpu_place() and HAS_CUPY:
            import cupy

            return cupy.from_dlpack(tensor)
        return tensor.numpy()

    def from_array(self, array: Array, kind: TensorKind) -> Tensor:
        if module_of(array).__name__ == "cupy":
            tensor = paddle.from_dlpack(array)
        else:
            tensor = paddle.to_tensor(array, place=kind.device)
        return tensor.astype(kind.native_dtype) if kind.is_held_in(array) else tensor

    def is_marked(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def mark(self, tensor: Tensor, wanted: bool) -> None:
        tensor.stop_gradient = not wanted

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, paddle.base.framework.EagerParamBase)

    def members(self, value: Any) -> dict[str, Tensor]:
        return {name: x for name, x in super().members(value).items() if _has_place(x)}

    def submodules(self, module: Any) -> Iterable[Any]:
        return list(module.sublayers(include_self=True))

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        host = paddle.base.core.default_cpu_generator()
        generators = [
            partial(host.set_state, host.get_state()),
            partial(paddle.set_rng_state, paddle.get_rng_state()),  # of the current device
        ]
        return [*generators, *super().saved_state(values)]

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = paddle.enable_grad()
        return context

    def poisoning(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        return poisoned(paddle, paddle.is_floating_point)

    def is_on_host(self, kind: TensorKind) -> bool:
        return bool(kind.device.is_cpu_place())

    def cut(self, output: Tensor) -> Tensor:
        return paddle.where(paddle.to_tensor(False), output, output.detach())

    def dropping(self, kept: list[Tensor], dropped: Sequence[Tensor]) -> list[Tensor]:
        nothing = sum(self.cut(y).sum() - y.detach().sum() for y in dropped)
        return [kept[0] + paddle.nan_to_num(nothing).astype(kept[0].dtype), *kept[1:]]

    def all_or_none(self, outputs: Sequence[Tensor]) -> str:
        pending, seen = [y.grad_fn for y in outputs if self.is_marked(y)], set()
        while pending:
            if (node := pending.pop()) is not None and node.node_ptr() not in seen:
                if node.name() in _ALL_OR_NONE:
                    return f"Paddle's {_ALL_OR_NONE[node.name()]}"
                seen.add(node.node_ptr())
                pending += node.next_functions
        return ""

    def grad(
        self, outputs: list[Tensor], inputs: list[Tensor], dys: list[Tensor], *, keep: Keep
    ) -> Sequence[Tensor | None]:
        distinct = [output.clone() for output in outputs]  # Paddle refuses a tensor given twice
        retain, record = keep != "nothing", keep == "history"
        return list(paddle.grad(distinct, inputs, dys, retain, record, allow_unused=True))


def _has_place(tensor: Tensor) -> bool:
    """A recurrent layer has a buffer for cuDNN's state, which is nowhere until cuDNN fills it."""
    return "undefined" not in str(tensor.place)


def _dense(tensor: Tensor) -> Tensor:
    """A sparse embedding's gradient is a list of rows, which may repeat."""
    if not tensor.is_selected_rows():
        return tensor
    rows = tensor.numpy()
    total = np.zeros((tensor.get_selected_rows().height(), *rows.shape[1:]), rows.dtype)
    np.add.at(total, tensor.rows(), rows)
    return paddle.to_tensor(total, place=tensor.place)
