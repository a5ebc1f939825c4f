"""Hooks for Paddle's `PyLayer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from typing import Any

import paddle
from paddle.autograd.py_layer import PyLayerMeta

from ..frameworks.paddle import Paddle
from ..functions import trees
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
        """`apply` is compiled and may be bound already, but looks its methods up for each call."""
        found = lookup(kind, name)
        if name == "backward" and recorder.is_recording:
            return wraps(found)(partial(backward, kind, found))
        if name == "forward" and paddle.is_grad_enabled():
            return wraps(found)(partial(forward, kind, found))
        return found

    def forward(kind: Any, own: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (callee := callee_of(kind)) and recorder.notice(Call(callee, (args, kwargs), _caller)):
            raise Stop
        return own(context, *args, **kwargs)

    def backward(kind: Any, own: Any, context: Any, /, *dys: Any) -> Any:
        flat = [dy for _, dy in trees.leaves(dys)]
        if (callee := callee_of(kind)) and len(flat) > 1:  # an unused output gets zeros
            weighted = [k for k, dy in enumerate(flat) if not _is_zero(dy)]
            recorder.notice_backward(callee.definition, weighted, is_taped=False)
        return own(context, *dys)

    with (
        patched(PyLayerMeta, "__getattribute__", attribute),
        patched(eager, "run_backward", counted(recorder, eager.run_backward)),
        patched(eager, "run_partial_grad", counted(recorder, eager.run_partial_grad)),
    ):
        yield


def _is_zero(dy: Any) -> bool:
    return dy is None or (_ADAPTER.is_tensor(dy) and not dy.astype("bool").any())


def _caller() -> str:
    paths = partial(paddle.nn.Layer.named_sublayers, include_self=True)
    return calling_module(paddle.nn.Layer, paths) or calling_function(paddle)
