"""Hooks for Paddle's `PyLayer`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import paddle
from paddle.autograd.py_layer import PyLayerMeta

from ..definitions import Definition, calling_function, calling_module
from ..frameworks.paddle import Paddle
from ..frameworks.versions import backward_entries
from ..functions import trees
from ..patching import patched
from .calls import Callee, WatchedCall
from .gaps import Gap
from .hooks import counted
from .recorder import Recorder, Stop

_ADAPTER = Paddle()


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    watcher = _Watcher(recorder, _definition_of)
    # `to_static` would translate the hooks themselves.
    paddle.base.core.eval_frame_skip_file_prefix((str(Path(__file__).parents[2]),))
    with ExitStack() as stack:
        stack.enter_context(patched(PyLayerMeta, "__getattribute__", watcher.attribute))
        stack.enter_context(patched(paddle._C_ops, "_run_custom_op", watcher.run_custom_op))
        for owner, name in backward_entries(paddle):
            stack.enter_context(patched(owner, name, partial(counted, recorder)))
        yield


def are_working() -> bool:
    watcher = _Watcher(recorder := Recorder.listener(), Definition.of_class)
    with (
        paddle.base.dygraph.guard(paddle.CPUPlace()),
        paddle.enable_grad(),
        patched(PyLayerMeta, "__getattribute__", watcher.attribute),
    ):
        _TrialLayer.apply(paddle.to_tensor([1.0], stop_gradient=False))
    return bool(recorder.differentiated and backward_entries(paddle))


class _TrialLayer(paddle.autograd.PyLayer):  # type: ignore[misc]
    forward = staticmethod(lambda _, x: x + 0)
    backward = staticmethod(lambda _, dy: dy)


class _Watcher:
    def __init__(self, recorder: Recorder, definition_of: Callable[[Any], Definition | None]):
        self.recorder, self._definition_of = recorder, definition_of
        self._has_run = WeakSet[Any]()

    def attribute(self, lookup: Callable[[Any, str], Any], kind: Any, name: str) -> Any:
        """`apply` is compiled and may be bound already, but looks its methods up for each call."""
        found = lookup(kind, name)
        if name not in ("forward", "backward"):
            return found
        if not paddle.in_dynamic_mode():
            if name == "backward" and (definition := self._definition_of(kind)):
                self.recorder.miss(definition, Gap.STATIC)
            return found
        if name == "backward" and self.recorder.is_recording:
            return wraps(found)(partial(self._backward, kind, found))
        if name == "forward" and paddle.is_grad_enabled():
            return wraps(found)(partial(self._forward, kind, found))
        return found

    def run_custom_op(self, run: Callable[..., Any], name: str, /, *args: Any) -> Any:
        outputs = run(name, *args)
        tensors = (y for _, y in trees.leaves(outputs) if _ADAPTER.is_tensor(y))
        if any(y.grad_fn for y in tensors):
            self.recorder.miss(Definition(name, "", 0), Gap.NATIVE)
        return outputs

    def _forward(self, kind: Any, own: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        values = trees.leaves((args, kwargs))
        marked = [p for p, x in values if _ADAPTER.is_tensor(x) and _ADAPTER.is_marked(x)]
        definition = self._definition_of(kind)
        if definition and marked and self.recorder.record_of(definition):
            callee = Callee(definition, _ADAPTER, partial(_apply, kind), kind)
            with paddle.amp.auto_cast(False):
                if self.recorder.notice(WatchedCall(callee, (args, kwargs), _caller(), marked)):
                    raise Stop
        with self.recorder.nested():
            return own(context, *args, **kwargs)

    def _backward(self, kind: Any, own: Any, context: Any, /, *dys: Any) -> Any:
        definition = self._definition_of(kind)
        if definition and (record := self.recorder.records.get(definition)):
            usage, flat = record.usage, [dy for _, dy in trees.leaves(dys)]
            usage.has_run, usage.repeats = True, usage.repeats or context in self._has_run
            self._has_run.add(context)
            if len(flat) > 1:  # an unused output gets zeros
                usage.weighted.update(k for k, dy in enumerate(flat) if not _is_zero(dy))
        return own(context, *dys)


@lru_cache(1024)
def _definition_of(kind: Any) -> Definition | None:
    """None for Paddle's own."""
    definition = Definition.of_class(kind, behind=paddle)
    return None if definition.is_within(paddle) else definition


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Below any `apply` of the class's own, since the arguments were seen there."""
    return super(paddle.autograd.PyLayer, kind).apply(*args, **kwargs)


def _is_zero(dy: Any) -> bool:
    return dy is None or (_ADAPTER.is_tensor(dy) and not dy.astype("bool").any())


def _caller() -> str:
    paths = partial(paddle.nn.Layer.named_sublayers, include_self=True)
    return calling_module(paddle.nn.Layer, paths) or calling_function(paddle)
