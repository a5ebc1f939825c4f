"""Hooks for `jax.custom_vjp` and `jax.custom_jvp`.

Under `jit` or `scan` a function only ever sees tracers. So its arguments go through an identity
whose derivative rule, which runs just where they are differentiated, sends their values back.
"""

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax._src.api import VJP
from jax.custom_derivatives import SymbolicZero
from jax.extend.source_info_util import current_name_stack

from ..frameworks.jax import Jax
from ..frameworks.plain import Tensor
from ..functions import trees
from .calls import Call, Callee
from .definitions import Definition, callers, calling_function
from .imports import patched
from .recorder import Recorder, Stop


class _OnDefaultDevice(Jax):
    def device(self, tensor: Tensor) -> Any:
        """A callback gets its arrays on the CPU, wherever they were."""
        return None


_ADAPTER = _OnDefaultDevice()
_TRACED_FOR = jax.make_user_context()
"""Part of the key of `jit`'s cache, so that traces with and without the hooks stay apart."""


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    stop, pull = partial(_stop, threading.get_ident()), VJP.__call__

    def notice(call: Call) -> None:
        if recorder.notice(call):
            stop()

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def watched_call(custom: Any, /, *args: Any, **kwargs: Any) -> Any:
            if definition := _definition(custom):
                args, kwargs = _tapped(custom, definition, (args, kwargs), notice)
            return call(custom, *args, **kwargs)

        return watched_call

    def counted_pull(pullback: Any, *dys: Any) -> Any:
        with recorder.backward_pass() as is_outermost:
            gradients = pull(pullback, *dys)
        if is_outermost and recorder.steps and recorder.is_recording:
            # The callback waits for what it is given.
            ends = [
                dx.ravel()[:1] for dx in jax.tree.leaves(gradients) if isinstance(dx, jax.Array)
            ]
            _send(ends, lambda _: recorder.count_pass() and stop())
        return gradients

    with (
        patched(jax.custom_vjp, "__call__", watched(jax.custom_vjp.__call__)),
        patched(jax.custom_jvp, "__call__", watched(jax.custom_jvp.__call__)),
        patched(VJP, "__call__", counted_pull),
        _TRACED_FOR(object()),
    ):
        yield


def _tapped(custom: Any, definition: Definition, given: Any, notice: Callable[[Call], None]) -> Any:
    """The same arguments. If they are differentiated, `notice` gets the call with their values."""
    values = dict(trees.leaves(given))
    traced = {path: x for path, x in values.items() if isinstance(x, jax.core.Tracer)}
    skeleton, paths = trees.replaced(given, dict.fromkeys(traced)), list(traced)
    caller = _caller()

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def identity(*arrays: Tensor) -> Sequence[Tensor]:
        return arrays

    def rule(arrays: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
        marked = [path for path, d in zip(paths, tangents) if not isinstance(d, SymbolicZero)]
        is_staged = isinstance(jnp.zeros(()) + 0, jax.core.Tracer)
        function = partial(_compiled, {}, custom) if is_staged else partial(custom)
        callee = Callee(definition, _ADAPTER, function, custom)

        def receive(found: Sequence[Tensor]) -> None:
            arguments = trees.replaced(skeleton, dict(zip(paths, found)))
            notice(Call(callee, arguments, lambda: caller, marked))

        _send(arrays, receive)
        return arrays, tangents

    identity.defjvp(rule, symbolic_zeros=True)
    return trees.replaced(given, dict(zip(paths, identity(*traced.values())))) if traced else given


def _send(arrays: Sequence[Tensor], receive: Callable[[Sequence[Tensor]], object]) -> None:
    """When the arrays have been computed. Under `vmap`, those of the first example."""
    keys = {k: x.dtype for k, x in enumerate(arrays) if not _ADAPTER.is_tensor(x)}

    def callback(*found: Tensor) -> None:
        wrap = jax.random.wrap_key_data
        receive([wrap(x, dtype=keys[k]) if k in keys else x for k, x in enumerate(found)])

    @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
    def send(*given: Tensor) -> tuple[()]:
        jax.debug.callback(callback, *given)
        return ()

    def send_first(_size: int, batched: Sequence[bool], *given: Tensor) -> Any:
        return send(*(x[0] if is_batched else x for x, is_batched in zip(given, batched))), ()

    send.def_vmap(send_first)
    plain = [jax.random.key_data(x) if k in keys else x for k, x in enumerate(arrays)]
    send(*jax.lax.stop_gradient(plain))


def _compiled(cache: dict[Any, Any], custom: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As it ran. Op by op, a `scan` inside would be compiled again for every probe."""
    given = args, kwargs
    arrays = {path: x for path, x in trees.leaves(given) if _ADAPTER.is_tensor(x)}
    paths, skeleton = list(arrays), trees.replaced(given, dict.fromkeys(arrays))

    def function(*found: Tensor) -> Any:
        args, kwargs = trees.replaced(skeleton, dict(zip(paths, found)))
        return custom(*args, **kwargs)

    return cache.setdefault("function", jax.jit(function))(*arrays.values())


def _definition(custom: Any) -> Definition | None:
    """None for JAX's own. `custom_jvp(jnp.sin)` is a user's, and is defined where its rule is."""
    own, rule = (
        Definition.of_function(custom.fun),
        vars(custom).get("bwd") or vars(custom).get("jvp"),
    )
    if not own.is_within(jax._src):
        return own
    wrapped = _closed_over(custom.fun).get("fun")  # by `custom_gradient`
    parts = filter(callable, [wrapped, *_closed_over(rule).get("jvps", [rule])])
    users = (d for d in map(Definition.of_function, parts) if not d.is_within(jax._src))
    found = next(users, None)
    return found if wrapped or not found else replace(own, file=found.file, line=found.line)


def _closed_over(function: Any) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _caller() -> str:
    scopes = [part.name for part in current_name_stack().stack if type(part).__name__ == "Scope"]
    return ".".join(scopes) or calling_function(jax)


def _stop(thread: int) -> None:
    """An exception in a callback would be taken for a failed computation."""

    def raise_stop(*_: object) -> NoReturn:
        raise Stop

    if threading.get_ident() != thread:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stop))
        return
    for frame in reversed(list(callers())):  # at the next line of the code that called JAX
        if frame.f_code.co_filename.startswith(jax.__path__[0]):
            break
        frame.f_trace = raise_stop
    sys.settrace(lambda *_: None)
