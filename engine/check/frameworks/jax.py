"""The adapter for JAX."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from ....kernels.arrays import Array, module_of
from .plain import Adapter, Call, Kind, Pullback, Tensor
from .taped import HAS_CUPY


class Jax(Adapter):
    differentiates = True
    passes_views = False

    def is_tensor(self, value: Any) -> bool:
        is_array = isinstance(value, jax.Array)
        return is_array and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)

    def device(self, tensor: Tensor) -> Any:
        return tensor.sharding

    def array(self, tensor: Tensor) -> Array:
        if tensor.dtype == jax.dtypes.bfloat16:
            tensor = tensor.astype(np.float32)
        if HAS_CUPY and [device.platform for device in tensor.devices()] == ["gpu"]:
            import cupy

            return cupy.from_dlpack(tensor)
        return np.asarray(tensor)

    def tensor(self, array: Array, kind: Kind) -> Tensor:
        values = array if module_of(array) is np else jax.dlpack.from_dlpack(array.copy())
        tensor = jax.device_put(values, kind.device)
        return tensor.astype(kind.native_dtype) if kind.is_carried_by(array) else tensor

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        wide = any(array.dtype == np.float64 for array in arrays)
        context: AbstractContextManager[Any] = jax.enable_x64(True) if wide else nullcontext()
        return context

    def differentiate(
        self, call: Call, tensors: list[Tensor], wanted: Sequence[int], again: bool
    ) -> tuple[list[Tensor], Pullback]:
        def of_wanted(*moving: Tensor) -> list[Tensor]:
            given = dict(zip(wanted, moving))
            return call([given.get(k, tensor) for k, tensor in enumerate(tensors)])

        outputs, pullback = jax.vjp(of_wanted, *(tensors[k] for k in wanted))
        return outputs, lambda dys: pullback(list(dys))
