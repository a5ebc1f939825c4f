"""The adapter for JAX."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from ....kernels.arrays import Array, module_of
from ..report import Mode
from .layout import Strides
from .plain import Adapter, FlatFunction, Pullback, Tensor, TensorKind
from .taped import HAS_CUPY


class Jax(Adapter):
    name, package = "JAX", "jax"
    differentiates = conjugates = can_replay = True
    passes_views = has_strides = overwrites = survives_fork = gives_none = False
    modes = tuple(Mode)

    def is_tensor(self, value: Any) -> bool:
        is_array = isinstance(value, jax.Array)
        return is_array and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)

    def device(self, tensor: Tensor) -> Any:
        return getattr(tensor, "sharding", None)  # a tracer has none

    def strides(self, tensor: Tensor) -> Strides | None:
        return None

    def to_array(self, tensor: Tensor) -> Array:
        if HAS_CUPY and [device.platform for device in tensor.devices()] == ["gpu"]:
            import cupy

            is_bfloat16 = tensor.dtype == jax.dtypes.bfloat16
            return cupy.from_dlpack(tensor.astype(np.float32) if is_bfloat16 else tensor)
        return super().to_array(np.asarray(tensor))

    def from_array(self, array: Array, kind: TensorKind) -> Tensor:
        values = array if module_of(array) is np else jax.dlpack.from_dlpack(array.copy())
        tensor = jax.device_put(values, kind.device)
        return tensor.astype(kind.native_dtype) if kind.is_held_in(array) else tensor

    def is_out_of_memory(self, error: BaseException) -> bool:
        status = (
            str(error).partition(":")[0] if isinstance(error, jax.errors.JaxRuntimeError) else ""
        )
        return status == "RESOURCE_EXHAUSTED" or isinstance(error, MemoryError)

    def is_on_host(self, kind: TensorKind) -> bool:
        return bool(jax.default_backend() == "cpu")

    def settings(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        wide = any(array.dtype == np.float64 for array in arrays)
        context: AbstractContextManager[Any] = jax.enable_x64(True) if wide else nullcontext()
        return context

    def poisoning(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        return nullcontext()  # its `empty` gives zeros

    def compiled(self, call: FlatFunction, tensors: list[Tensor]) -> FlatFunction | None:
        whole = jax.jit(lambda tensors: call(tensors))  # a bound method may not be hashable
        return (
            (lambda given: whole(list(given))) if _has_a_loop(whole.trace(tensors).jaxpr) else None
        )

    def differentiate(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int], again: bool
    ) -> tuple[list[Tensor], Pullback]:
        outputs, pullback = jax.vjp(_of(call, tensors, wanted), *(tensors[k] for k in wanted))
        return outputs, lambda dys: pullback(list(dys))

    def cut(self, output: Tensor) -> Tensor:
        return jax.lax.stop_gradient(output)

    def vjp(
        self,
        call: FlatFunction,
        tensors: list[Tensor],
        wanted: Sequence[int],
        dys: Sequence[Tensor],
    ) -> list[Tensor]:
        outputs, pullback = self.differentiate(call, tensors, wanted, again=False)
        return list(pullback([dy.astype(y.dtype) for dy, y in zip(dys, outputs)]))

    def jvp(
        self, call: FlatFunction, tensors: list[Tensor], tangents: Mapping[int, Tensor]
    ) -> list[Tensor]:
        moving = [tensors[k] for k in tangents]
        return list(jax.jvp(_of(call, tensors, list(tangents)), moving, list(tangents.values()))[1])

    def vmap(self, call: FlatFunction, axis: int = 0) -> FlatFunction:
        mapped: FlatFunction = jax.vmap(call, axis)
        return mapped


def _has_a_loop(jaxpr: Any) -> bool:
    """Outside `jit`, where the body of a loop or a branch is compiled each time that it is met."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, equation.params.values()
        if name in ("while", "scan", "cond"):
            return True
        if name not in ("jit", "pjit") and any(_has_a_loop(x) for x in inner if hasattr(x, "eqns")):
            return True
    return False


def _of(
    call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int]
) -> Callable[..., list[Tensor]]:
    """`call` as a function of the wanted tensors alone."""

    def of_wanted(*moving: Tensor) -> list[Tensor]:
        given = dict(zip(wanted, moving))
        return call([given.get(k, tensor) for k, tensor in enumerate(tensors)])

    return of_wanted
