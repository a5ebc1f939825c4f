"""Hooks for Paddle's `PyLayer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from typing import Any

import paddle
from paddle.autograd.py_layer import PyLayerMeta

from ..frameworks.paddle import Paddle
from .calls import Call, Callee
from .definitions import Definition, calling_function, calling_module
from .hooks import counted
from .imports import patched
from .recorder import Recorder, Stop

_ADAPTER = Paddle()


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    lookup, eager = PyLayerMeta.__getattribute__, paddle.base.core.eager

    @lru_cache(1024)
    def callee_of(kind: Any) -> Callee | None:
        definition = Definition.of_class(kind)
        is_users = not definition.is_within(paddle)
        return Callee(definition, _ADAPTER, kind.apply, kind) if is_users else None

    def attribute(kind: Any, name: str) -> Any:
        """`apply` is compiled and may be bound already, but looks `forward` up for each call."""
        found = lookup(kind, name)
        if name != "forward" or not paddle.is_grad_enabled():
            return found

        @wraps(found)
        def forward(context: Any, /, *args: Any, **kwargs: Any) -> Any:
            callee = callee_of(kind)
            if callee and recorder.notice(Call(callee, (args, kwargs), _caller)):
                raise Stop
            return found(context, *args, **kwargs)

        return forward

    with (
        patched(PyLayerMeta, "__getattribute__", attribute),
        patched(eager, "run_backward", counted(recorder, eager.run_backward)),
        patched(eager, "run_partial_grad", counted(recorder, eager.run_partial_grad)),
    ):
        yield


def _caller() -> str:
    paths = partial(paddle.nn.Layer.named_sublayers, include_self=True)
    return calling_module(paddle.nn.Layer, paths) or calling_function(paddle)
