"""Two primitives that report from inside a JAX program, and leave its compiled code as it was."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import pjit
from jax._src.debugging import DebugEffect
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..frameworks.plain import Tensor
from ..patching import patched

Receiver = Callable[[Sequence[Tensor]], object]


class _Sending(DebugEffect):  # type: ignore[misc]
    """Allowed wherever a debug callback is."""


class _State(threading.local):
    is_twin = is_silent = False


_SENDING, _state = _Sending(), _State()
_send_p, _dy_p = Primitive("send_values"), Primitive("note_dy")


def send(arrays: Sequence[Tensor], receive: Receiver) -> None:
    """When the arrays have been computed. Under `vmap`, those of the first example."""
    arrays = list(map(jnp.asarray, arrays))
    keys = {k: jax.random.key_impl(x) for k, x in enumerate(arrays) if _is_key(x)}

    def with_keys(*found: Tensor) -> None:
        wrap = jax.random.wrap_key_data
        receive([wrap(x, impl=keys[k]) if k in keys else x for k, x in enumerate(found)])

    plain = (jax.random.key_data(x) if k in keys else x for k, x in enumerate(arrays))
    _send_p.bind(*plain, receive=with_keys)


def noting_dy(note: Callable[[], object], tangent: Tensor, *anchor: Tensor) -> Tensor:
    """The same tangent. `note` is called if a dy comes back through it, or forward mode uses it.

    JAX would take a constant tangent out of the backward, unless it seems to depend on `anchor`.
    """
    return _dy_p.bind(tangent, *anchor, note=note)


@contextmanager
def sent_by_twins() -> Iterator[None]:
    """A callback changes how XLA fuses and shards, and so the last bits of the results.

    So a program is compiled without its callbacks, and a twin of it that returns nothing runs
    first. One that has other effects must run only once, and keeps them.
    """

    @lru_cache(256)
    def twin_of(jaxpr: Any) -> Any:
        return jax.jit(lambda *args: jaxpr_as_fun(jaxpr)(*args)[:0])

    def run(original: Callable[..., Any], /, *args: Any, jaxpr: Any, **params: Any) -> Any:
        if _state.is_twin or set(jaxpr.effects) != {_SENDING}:
            return original(*args, jaxpr=jaxpr, **params)
        try:
            _state.is_twin = True
            twin_of(jaxpr)(*args)
            _state.is_silent = True
        except Exception:  # the program itself says what is wrong, if anything is
            pass
        try:
            return original(*args, jaxpr=jaxpr, **params)
        finally:
            _state.is_twin = _state.is_silent = False

    with patched(pjit, "_pjit_call_impl_python", run):
        yield


def _is_key(array: Tensor) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _sent_now(*arrays: Tensor, receive: Callable[..., None]) -> list[Tensor]:
    receive(*(x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays))
    return []


def _sent_later(*arrays: Tensor, receive: Callable[..., None]) -> list[Tensor]:
    if not _state.is_silent:
        jax.debug.callback(receive, *arrays)
    return []


def _lower_send(context: Any, *arrays: Any, receive: Callable[..., None]) -> Any:
    # A new function each time, or the trace with the callback would serve for the one without.
    return mlir.lower_fun(partial(_sent_later, receive=receive))(context, *arrays)


def _send_first(arrays: Sequence[Tensor], axes: Sequence[int | None], **params: Any) -> Any:
    if all(axis is None or x.shape[axis] for x, axis in zip(arrays, axes)):
        first = partial(jax.lax.index_in_dim, index=0, keepdims=False)
        _send_p.bind(
            *(x if k is None else first(x, axis=k) for x, k in zip(arrays, axes)), **params
        )
    return [], []


def _noted(tangent: Tensor, *_: Tensor, note: Callable[[], object]) -> Tensor:
    note()
    return tangent


def _transpose_dy(dy: Any, tangent: Any, *anchor: Any, note: Callable[[], object]) -> list[Any]:
    if type(dy) is not ad.Zero:
        note()
    return [dy if ad.is_undefined_primal(tangent) else None, *(None for _ in anchor)]


_send_p.multiple_results = True
_send_p.def_impl(_sent_now)
_send_p.def_effectful_abstract_eval(lambda *_, receive: ([], {_SENDING}))
mlir.register_lowering(_send_p, _lower_send, cacheable=False)
batching.primitive_batchers[_send_p] = _send_first
ad.primitive_jvps[_send_p] = lambda arrays, _, **params: (_send_p.bind(*arrays, **params), [])
ad.primitive_transposes[_send_p] = lambda _, *arrays, receive: [None] * len(arrays)

_dy_p.def_impl(_noted)
_dy_p.def_abstract_eval(lambda tangent, *_, note: tangent)
mlir.register_lowering(_dy_p, lambda _, *xs, note: [_noted(*xs, note=note)], cacheable=False)
batching.primitive_batchers[_dy_p] = lambda xs, axes, note: (_dy_p.bind(*xs, note=note), axes[0])
ad.deflinear2(_dy_p, _transpose_dy)
