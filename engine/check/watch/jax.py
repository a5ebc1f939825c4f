"""Hooks for `jax.custom_vjp` and `jax.custom_jvp`.

Under `jit` or `scan` a function only ever sees tracers. So its results go through an identity
whose derivative rule, which runs just where they are differentiated, sends the arguments back.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import ad
from jax.custom_derivatives import SymbolicZero
from jax.extend.source_info_util import current_name_stack

from ....kernels.arrays import Array
from ..definitions import Definition, callers, calling_function
from ..frameworks.jax import Jax
from ..frameworks.plain import Tensor, TensorKind
from ..frameworks.versions import backward_entries
from ..functions import trees
from ..patching import patched, patched_on_this_thread
from ..steps.jax_functions import (
    Mark,
    definition_among,
    definition_of,
    definition_of_primitive,
    scopes_of,
)
from ..usage import Usage
from .calls import Callee, WatchedCall
from .gaps import Gap
from .jax_steps import Steps
from .jax_taps import noting_dy, send, sent_by_twins
from .recorder import Recorder, Stop


class _Unplaced(Jax):
    """A callback gets its arrays on the CPU, wherever they were, so JAX places them anew."""

    def device(self, tensor: Tensor) -> Any:
        return None

    def from_array(self, array: Array, kind: TensorKind) -> Tensor:
        return jnp.asarray(np.asarray(array), kind.native_dtype if kind.is_held_in(array) else None)


_ADAPTER = _Unplaced()
_CUSTOM_JVP = jax.custom_jvp.__call__
"""Without the hooks."""
_TRACED_FOR = jax.make_user_context()
"""Part of the key of `jit`'s cache, so that traces with and without the hooks stay apart."""


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    steps = Steps(recorder, recorder.ledger) if recorder.ledger else None
    watcher = _Watcher(recorder, definition_of, steps)
    with ExitStack() as stack:
        if steps:
            stack.enter_context(patched(ad, "linearize", steps.linearize))
        stack.enter_context(watcher.on_calls())
        for trace in ad.JVPTrace, ad.LinearizeTrace:
            stack.enter_context(patched(trace, "process_primitive", watcher.process_primitive))
        for owner, name in backward_entries(jax):
            stack.enter_context(patched(owner, name, watcher.pull))
        stack.enter_context(sent_by_twins(steps.paced if steps else None))
        stack.enter_context(_TRACED_FOR(object()))
        yield


def are_working() -> bool:
    """By tracing alone: a computation would fix the devices before the script has chosen them."""
    recorder, passes = Recorder(), list[None]()
    trial = jax.custom_vjp(lambda x: x)
    trial.defvjp(lambda x: (x, None), lambda _, dy: (dy,))
    definition = Definition.of_function(are_working)

    def pull(original: Callable[..., Any], /, *args: Any) -> Any:
        passes.append(None)
        return original(*args)

    with ExitStack() as stack:
        watcher = _Watcher(recorder, lambda custom: definition if custom is trial else None)
        stack.enter_context(watcher.on_calls())
        stack.enter_context(sent_by_twins())
        for owner, name in backward_entries(jax):
            stack.enter_context(patched_on_this_thread(owner, name, pull))
        x = jax.ShapeDtypeStruct((), np.float32)
        jaxpr = jax.make_jaxpr(lambda x: jax.vjp(trial, x)[1](x))(x)
    return bool(passes and jaxpr.effects and recorder.records[definition].usage.has_run)


class _Watcher:
    def __init__(
        self,
        recorder: Recorder,
        definition_of: Callable[[Any], Definition | None],
        steps: Steps | None = None,
    ) -> None:
        self.recorder, self._definition_of, self._steps = recorder, definition_of, steps
        self._stop = partial(_stop, threading.get_ident())

    @contextmanager
    def on_calls(self) -> Iterator[None]:
        with (
            patched(jax.custom_vjp, "__call__", self._call),
            patched(jax.custom_jvp, "__call__", self._call),
        ):
            yield

    def process_primitive(self, process: Any, trace: Any, primitive: Any, *rest: Any) -> Any:
        arguments, parameters = rest
        if definition := definition_of_primitive(primitive) or definition_among(parameters):
            tangents = (trace.to_primal_tangent_pair(x)[1] for x in arguments)
            if any(type(tangent) is not ad.Zero for tangent in tangents):
                self.recorder.miss(definition, Gap.PRIMITIVE)
                self._differentiates(definition)
        return process(trace, primitive, *rest)

    def pull(self, pull: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        with recorder.nested() as is_outermost:
            if is_outermost and self._steps and recorder.is_recording:
                pull = partial(self._steps.pull, pull)
            gradients = pull(*args, **kwargs)
        if is_outermost and recorder.steps and recorder.is_recording:
            # The callback waits for what it is given.
            arrays = [dx for dx in jax.tree.leaves(gradients) if isinstance(dx, jax.Array)]
            send(list(map(jnp.sum, arrays)), lambda _: recorder.count_pass() and self._stop())
        elif is_outermost:
            recorder.count_pass()
        return gradients

    def _differentiates(self, definition: Definition) -> None:
        if self._steps:
            self._steps.differentiates(definition)

    def _call(self, call: Callable[..., Any], custom: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Mark(definition := self._definition_of(custom)).set():
            result = call(custom, *args, **kwargs)
        traced = {p: x for p, x in trees.leaves((args, kwargs)) if _is_traced_array(x)}
        if not (traced and definition):
            return result
        skeleton, caller = trees.replaced((args, kwargs), dict.fromkeys(traced)), _caller()
        paths, tensors = list(traced), [x for x in trees.leaves(result) if _ADAPTER.is_tensor(x[1])]
        outputs = {k: x for k, x in enumerate(tensors) if jnp.issubdtype(x[1].dtype, jnp.inexact)}
        positions = list(outputs)

        def rule(primals: Any, tangents: Any) -> Any:
            (xs, ys), (dxs, dys) = primals, tangents
            moving = {p: dx for p, dx in zip(paths, dxs) if not isinstance(dx, SymbolicZero)}
            if not (moving and (record := self.recorder.record_of(definition))):
                return ys, dys
            self._differentiates(definition)
            is_staged = isinstance(jnp.zeros(()) + 0, jax.core.Tracer)
            function = partial(_compiled, custom) if is_staged else partial(custom)
            callee, marked = Callee(definition, _ADAPTER, function, custom), list(moving)

            def receive(found: Sequence[Tensor]) -> None:
                arguments = trees.replaced(skeleton, dict(zip(paths, found)))
                if self.recorder.notice(WatchedCall(callee, arguments, caller, marked)):
                    self._stop()

            send(xs, receive, definition)
            anchor = None if custom.symbolic_zeros else next(iter(moving.values()))
            return ys, [_followed(record.usage, anchor, *each) for each in zip(positions, ys, dys)]

        identity = jax.custom_jvp(_results)
        identity.defjvp(rule, symbolic_zeros=True)
        with Mark(is_tap=True).set():
            tapped = _CUSTOM_JVP(identity, list(traced.values()), [y for _, y in outputs.values()])
        return trees.replaced(result, {path: y for (path, _), y in zip(outputs.values(), tapped)})


def _results(_arguments: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    return results


def _is_traced_array(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and isinstance(value, jax.Array)


def _followed(usage: Usage, anchor: Tensor | None, position: int, y: Tensor, dy: Tensor) -> Tensor:
    """A rule that can return symbolic zeros, and does, says that the output has no derivative."""

    def note() -> None:
        usage.has_run = True
        usage.weighted.add(position)

    if anchor is None:
        return dy if isinstance(dy, SymbolicZero) else noting_dy(note, dy)
    return noting_dy(note, jnp.zeros_like(y) if isinstance(dy, SymbolicZero) else dy, anchor)


@dataclass(frozen=True)
class _Static:
    """All of a call but its arrays."""

    custom: Any
    paths: tuple[trees.KeyPath, ...]
    others: tuple[Hashable, ...]
    skeleton: Any = field(compare=False)


def _compiled(custom: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As it ran. Op by op, a `scan` inside would be compiled again for every probe."""
    values = dict(trees.leaves((args, kwargs)))
    arrays = {path: x for path, x in values.items() if isinstance(x, jax.Array)}
    others = tuple((path, id(x)) for path, x in values.items() if path not in arrays)
    skeleton = trees.replaced((args, kwargs), dict.fromkeys(arrays))
    return _jitted(_Static(custom, tuple(arrays), others, skeleton), *arrays.values())


@partial(jax.jit, static_argnums=0)
def _jitted(static: _Static, *arrays: Tensor) -> Any:
    args, kwargs = trees.replaced(static.skeleton, dict(zip(static.paths, arrays)))
    return static.custom(*args, **kwargs)


def _caller() -> str:
    return ".".join(scopes_of(current_name_stack())) or calling_function(jax)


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
