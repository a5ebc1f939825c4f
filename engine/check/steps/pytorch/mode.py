"""The dispatch mode that shows a script's ops to a scribe, from under the script's own modes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ...replay.torch_record import is_collective, looked_into
from .reader import is_wrapper
from .record import Node
from .scribe import Scribe

_DENSE = torch._C.DispatchKey.CompositeExplicitAutograd


class _ModeState(threading.local):
    is_paused = False
    diversion: Callable[..., Any] | None = None
    """Runs an op in its own way. It takes the op, its arguments, and what would have run it."""


class StepMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.scribe: Scribe | None = None
        self.local = _ModeState()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That imports Dynamo, slowly, and `set_eval_frame` does as well."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def active(self) -> Scribe | None:
        is_off = self.local.is_paused or torch.is_inference_mode_enabled() or is_capturing()
        return None if is_off or not self.scribe or self.scribe.problem else self.scribe

    @property
    def is_entered(self) -> bool:
        """On this thread. A backward's threads take over the modes of the one that began it."""
        return self in _stack()

    def enter(self) -> None:
        """On this thread. The script's own modes are none the wiser."""
        self._restack([self])

    def leave(self) -> bool:
        """Whether it was there."""
        return self._restack([])

    @contextmanager
    def lifted(self) -> Iterator[None]:
        was_there = self.leave()
        try:
            yield
        finally:
            if was_there:
                self.enter()

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        outer, self.local.is_paused = self.local.is_paused, is_paused
        try:
            yield
        finally:
            self.local.is_paused = outer

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = set_eval_frame(None)
        try:
            kwargs = kwargs or {}
            run = partial(op, *args, **kwargs)
            if diversion := self.local.diversion:
                run = partial(diversion, op, args, kwargs, run)
            return self._dispatched(op, args, kwargs, run)
        finally:
            set_eval_frame(compiler)

    def _dispatched(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        scribe = self.active
        if not scribe or torch._C._len_torch_dispatch_stack():  # below us, something traces
            return run()
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        with torch._C.DisableTorchFunction():
            is_empty = any(isinstance(x, FakeTensor) or x.is_meta for x in tensors)
        if is_empty:
            return run()
        if any(map(is_wrapper, tensors)):
            scribe.on_wrappers(args, kwargs)
            return NotImplemented
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._unfolded(op, args, kwargs) if _DENSE in op.py_kernels else run()
        if is_collective(op, args) or op.namespace == "_dtensor":
            is_known = "c10d" in op.namespace or op.namespace == "_dtensor"
            return scribe.on_collective(op, args, kwargs, run) if is_known else run()
        if op.namespace in ("aten", "prims"):
            return scribe.on_op(op, args, kwargs, run)
        return self._looked_into(scribe, op, args, kwargs) if tensors else run()

    def _unfolded(self, op: Any, args: Any, kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return op.dispatch(_DENSE, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _looked_into(self, scribe: Scribe, op: Any, args: Any, kwargs: Any) -> Any:
        """Autograd sees nothing of what a custom op does, as with a function's forward."""
        is_bare = torch.is_grad_enabled() and not scribe.local.calls
        if not (is_bare and any(getattr(x, "requires_grad", False) for x in tree_leaves(args))):
            return looked_into(self, op, args, kwargs)
        node, result = Node(op.name(), is_call=True), None
        scribe.begin_call(node, None, args, is_taping=True)
        try:
            result = looked_into(self, op, args, kwargs)
        finally:
            scribe.end_call(node, args, result, is_taping=False)
        return result

    def on_launch(self, launch: Any, run: Callable[[], Any]) -> Any:
        if not (self.is_entered and (scribe := self.active)):
            return run()
        with _disable_current_modes():
            return scribe.on_launch(launch, run)

    def _restack(self, bottom: list["StepMode"]) -> bool:
        users = [mode for mode in _stack() if not hasattr(mode, "_mode_key")]
        if (self in users) != bool(bottom):
            for _ in users:
                torch._C._pop_torch_dispatch_stack(None)
            for mode in [*bottom, *(mode for mode in users if mode is not self)]:
                torch._C._push_on_torch_dispatch_stack(mode)
        return self in users


def _stack() -> list[Any]:
    return list(map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())))


def is_capturing() -> bool:
    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # there is no CUDA
        return False


def unobserved(function: Callable[..., Any], /, *args: Any) -> Any:
    """Out of sight of the script's modes: a selective checkpoint counts the ops that it sees."""
    compiler, tracer = set_eval_frame(None), torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args)
    finally:
        torch._C._set_tracing_state(tracer)
        set_eval_frame(compiler)
