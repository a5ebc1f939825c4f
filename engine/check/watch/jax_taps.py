"""Primitives that report from inside a JAX program, and leave its compiled code as it was."""

import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, pjit
from jax._src.debugging import DebugEffect, OrderedDebugEffect
from jax._src.interpreters.mlir import wrap_with_sharding_op
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..definitions import Definition
from ..frameworks.plain import Tensor
from ..patching import patched, patched_on_this_thread
from ..replay.jax_interpreter import inner, is_jaxpr, parts
from ..steps.jax_step import Axis

Receiver = Callable[[Sequence[Tensor]], object]
Pace = Callable[[Any, Callable[[], object]], object]
"""Takes a program's jaxpr, and its twin to call or not."""
MOST_MAPPED = 2**20
"""If the examples of a `vmap` have more elements, and need not be together, the first is sent."""


class _Sending(DebugEffect):  # type: ignore[misc]
    """Allowed wherever a debug callback is."""


class _TapState(threading.local):
    is_twin = False


_SENDING, _state = _Sending(), _TapState()
_listeners: list[object] = []
"""What is checked later holds taps, which must then say nothing."""
_send_p, _whole_p, _dy_p = map(Primitive, ["send_values", "send_whole", "note_dy"])


def send(arrays: Sequence[Tensor], receive: Receiver, definition: Definition | None = None) -> None:
    """When the arrays have been computed. Under `vmap`, those of the first example."""
    plain, restored = _without_keys(arrays)
    _send_p.bind(*plain, receive=lambda *found: receive(restored(found)), definition=definition)


def send_whole(arrays: Sequence[Tensor], receive: Callable[..., None]) -> None:
    """`receive` gets the device's place in a `shard_map`, the axes of `vmap`s, and the arrays."""
    if core.trace_state_clean():
        receive((), (), *arrays)
        return
    place = list(map(jax.lax.axis_index, jax.sharding.get_abstract_mesh().manual_axes))
    plain, restored = _without_keys(arrays)
    count = len(place)

    def received(axes: tuple[Axis, ...], *found: Tensor) -> None:
        device = tuple(int(np.ravel(x)[0]) for x in found[:count])
        receive(device, axes, *restored(found[count:]))

    _whole_p.bind(*place, *plain, receive=received, axes=())


def noting_dy(note: Callable[[], object], tangent: Tensor, *anchor: Tensor) -> Tensor:
    """The same tangent. `note` is called if a dy comes back through it, or forward mode uses it.

    JAX would take a constant tangent out of the backward, unless it seems to depend on `anchor`.
    """
    return _dy_p.bind(tangent, *anchor, note=note)


@contextmanager
def sent_by_twins(pace: Pace | None = None) -> Iterator[None]:
    """A callback changes how XLA fuses and shards, and so the last bits of the results.

    So a program is compiled without its callbacks, and a twin of it that returns and prints
    nothing runs first. One that has other effects must run only once, and keeps them.
    """

    @lru_cache(256)
    def halves_of(jaxpr: Any) -> tuple[Any, Any]:
        twin = jaxpr_as_fun(_without(jaxpr, jaxpr.effects - {_SENDING}))
        return jax.jit(lambda *args: twin(*args)[:0]), _without(jaxpr, {_SENDING})

    def has_reported(jaxpr: Any, args: Sequence[Tensor]) -> bool:
        try:
            _state.is_twin, twin = True, partial(halves_of(jaxpr)[0], *args)
            pace(jaxpr, twin) if pace else twin()
        except Exception:  # the program itself says what is wrong, if anything is
            return False
        finally:
            _state.is_twin = False
        return True

    def run(original: Callable[..., Any], /, *args: Any, jaxpr: Any, **params: Any) -> Any:
        if _state.is_twin or not (_has_twin(jaxpr) and has_reported(jaxpr, args)):
            return original(*args, jaxpr=jaxpr, **params)
        # Without an executable to cache, JAX comes back here for the next call.
        return pjit._pjit_call_impl(*args, jaxpr=halves_of(jaxpr)[1], **params), None, None, []

    def lower(original: Callable[..., Any], traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _has_twin(traced.jaxpr):
            return original(traced, *args, **kwargs)
        with patched_on_this_thread(pjit, "_pjit_lower", lower_silent):
            lowered = original(traced, *args, **kwargs)
        ahead[lowered] = traced.jaxpr
        return lowered

    def lower_silent(original: Callable[..., Any], jaxpr: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(_without(jaxpr, {_SENDING}), *args, **kwargs)

    def compile_(original: Callable[..., Any], lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
        ahead[compiled := original(lowered, *args, **kwargs)] = ahead.get(lowered)
        return compiled

    def call(original: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if jaxpr := ahead.get(compiled):
            has_reported(jaxpr, jax.tree.leaves((args, kwargs)))
        return original(compiled, *args, **kwargs)

    ahead = WeakKeyDictionary[Any, Any]()  # the jaxpr of what is compiled ahead of time
    with (
        patched(pjit, "_pjit_call_impl_python", run),
        patched(jax.stages.Traced, "lower", lower),
        patched(jax.stages.Lowered, "compile", compile_),
        patched(jax.stages.Compiled, "__call__", call),
    ):
        _listeners.append(run)
        try:
            yield
        finally:
            _listeners.remove(run)


def _without(value: Any, effects: Set[Any]) -> Any:
    """A jaxpr, or a parameter that may hold some, less the equations that have these effects."""
    if type(value) is tuple:
        return tuple(_without(x, effects) for x in value)
    if not is_jaxpr(value) or effects.isdisjoint(value.effects):
        return value
    jaxpr = parts(value)[0]
    equations = [
        x.replace(
            params={name: _without(param, effects) for name, param in x.params.items()},
            effects=x.effects - effects,
        )
        for x in jaxpr.eqns
        if x.outvars or inner(x) or effects.isdisjoint(x.effects)
    ]
    rest = jaxpr.replace(eqns=equations, effects=jaxpr.effects - effects)
    return rest if jaxpr is value else value.replace(jaxpr=rest)


def _has_twin(jaxpr: Any) -> bool:
    effects = jaxpr.effects
    return _SENDING in effects and all(
        isinstance(x, DebugEffect | OrderedDebugEffect) for x in effects
    )


def _without_keys(arrays: Sequence[Tensor]) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
    """A callback takes no keys. The function makes them again."""
    arrays = list(map(jnp.asarray, arrays))
    keys = {k: jax.random.key_impl(x) for k, x in enumerate(arrays) if _is_key(x)}

    def restored(found: Sequence[Tensor]) -> list[Tensor]:
        wrap = jax.random.wrap_key_data
        return [wrap(x, impl=keys[k]) if k in keys else x for k, x in enumerate(found)]

    return [jax.random.key_data(x) if k in keys else x for k, x in enumerate(arrays)], restored


def _is_key(array: Tensor) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _receiver(params: dict[str, Any]) -> Any:
    return partial(params["receive"], params["axes"]) if "axes" in params else params["receive"]


def _sent_now(*arrays: Tensor, **params: Any) -> list[Tensor]:
    if _listeners:
        _receiver(params)(*(x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays))
    return []


def _sent_later(receive: Callable[..., None], *arrays: Tensor) -> list[Tensor]:
    jax.debug.callback(receive, *arrays)
    return []


def _lower_send(context: Any, *arrays: Any, **params: Any) -> Any:
    if not _listeners:
        return []
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        arrays = tuple(map(partial(_replicated, context), arrays, context.avals_in))
    return mlir.lower_fun(partial(_sent_later, _receiver(params)))(context, *arrays)


def _replicated(context: Any, array: Any, aval: Any) -> Any:
    """XLA logs a warning for each array that goes straight from its shards to a callback."""
    if not jax.config.jax_use_shardy_partitioner:
        return array
    everywhere = jax.sharding.SingleDeviceSharding(jax.devices()[0])._to_sdy_sharding(aval.ndim)
    return wrap_with_sharding_op(context, array, aval, everywhere)


def _send_all(
    data: Any, arrays: Sequence[Tensor], dims: Sequence[int | None], **params: Any
) -> Any:
    name = None if data.name is core.no_axis_name else data.name
    if data.size and (name is not None or any(k is not None for k in dims)):
        whole = [batching.bdim_at_front(x, k, data.size) for x, k in zip(arrays, dims)]
        is_whole = name is not None or sum(x.size for x in whole) <= MOST_MAPPED
        axis = Axis(name, data.size, data.size if is_whole else 1)
        arrays, params["axes"] = [x[: axis.kept] for x in whole], (*params["axes"], axis)
    if data.size:
        _whole_p.bind(*arrays, **params)
    return [], []


def _send_first(arrays: Sequence[Tensor], axes: Sequence[int | None], **params: Any) -> Any:
    if all(axis is None or x.shape[axis] for x, axis in zip(arrays, axes)):
        first = partial(jax.lax.index_in_dim, index=0, keepdims=False)
        _send_p.bind(
            *(x if k is None else first(x, axis=k) for x, k in zip(arrays, axes)), **params
        )
    return [], []


def _noted(tangent: Tensor, *_: Tensor, note: Callable[[], object]) -> Tensor:
    if _listeners:
        note()
    return tangent


def _transpose_dy(dy: Any, tangent: Any, *anchor: Any, note: Callable[[], object]) -> list[Any]:
    if _listeners and type(dy) is not ad.Zero:
        note()
    return [dy if ad.is_undefined_primal(tangent) else None, *(None for _ in anchor)]


def _untouched(primitive: Any, arrays: Sequence[Tensor], _: Any, **params: Any) -> Any:
    return primitive.bind(*arrays, **params), []


for _primitive in _send_p, _whole_p:
    _primitive.multiple_results = True
    _primitive.def_impl(_sent_now)
    _primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {_SENDING}))
    mlir.register_lowering(_primitive, _lower_send, cacheable=False)
    ad.primitive_jvps[_primitive] = partial(_untouched, _primitive)
    ad.primitive_transposes[_primitive] = lambda _, *arrays, **__: [None] * len(arrays)
batching.primitive_batchers[_send_p] = _send_first
batching.fancy_primitive_batchers[_whole_p] = _send_all

_dy_p.def_impl(_noted)
_dy_p.def_abstract_eval(lambda tangent, *_, note: tangent)
mlir.register_lowering(_dy_p, lambda _, *xs, note: [_noted(*xs, note=note)], cacheable=False)
batching.primitive_batchers[_dy_p] = lambda xs, axes, note: (_dy_p.bind(*xs, note=note), axes[0])
ad.deflinear2(_dy_p, _transpose_dy)
