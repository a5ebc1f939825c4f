"""Hooks for `torch.autograd.Function`, and for `custom_op`, which generates one.

`apply` may be compiled, or bound already, as in `swiglu = SwiGLU.apply`. But every version makes
a context and then looks `forward` up on the class, and both of those can be seen.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch._functorch.autograd_function import custom_function_call
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction, FunctionMeta
from torch.utils._python_dispatch import _disable_current_modes

from ..definitions import Definition
from ..frameworks.versions import backward_entries, metaclass_vetoes
from ..functions import trees
from ..patching import once_imported, patched, patched_on_this_thread, taken_over
from ..steps.pytorch.mode import unobserved
from . import torch_functions as functions
from .gaps import Gap
from .recorder import Recorder, Stop
from .torch_backwards import Backwards
from .torch_steps import Steps


@dataclass(frozen=True)
class _Begun:
    """A call whose context has been made, and whose forward is yet to run."""

    context: Any
    is_taping: bool
    has_tangents: bool


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    watcher = _Watcher(recorder, functions.definition_of)
    with ExitStack() as stack:
        stack.callback(watcher.backwards.settle)
        stack.enter_context(watcher.on_calls())
        for owner, name in backward_entries(torch):
            stack.enter_context(patched(owner, name, watcher.run_backward))
        stack.enter_context(once_imported("torch._dynamo", watcher.under_dynamo))
        if recorder.ledger:
            watcher.steps = Steps(recorder, recorder.ledger)
            stack.enter_context(watcher.steps.hooks())
        yield


def are_working() -> bool:
    recorder, passes = Recorder.listener(), list[None]()
    watcher = _Watcher(recorder, Definition.of_class)
    ((owner, name),) = backward_entries(torch)
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        watcher.on_calls(),
        patched_on_this_thread(owner, name, lambda *_, **__: passes.append(None)),
    ):
        x = torch.ones((), device="cpu", requires_grad=True)
        _WithSetup.apply(_WithContext.apply(x)).backward()
    seen = {definition.name for definition in recorder.differentiated}
    return bool(passes) and seen >= {_WithContext.__name__, _WithSetup.__name__}


class _WithContext(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_ctx: Any, x: Any) -> Any:
        return x + 0


class _WithSetup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(x: Any) -> Any:
        return x + 0

    setup_context = staticmethod(lambda *_: None)


class _Watcher:
    def __init__(self, recorder: Recorder, definition_of: Callable[[Any], Definition | None]):
        self.recorder, self._definition_of = recorder, definition_of
        self.backwards = Backwards(recorder, lambda hook: partial(unobserved, hook))
        self.steps: Steps | None = None
        self._local = threading.local()

    @contextmanager
    def on_calls(self) -> Iterator[None]:
        with (
            patched(BackwardCFunction, "__init__", self._begin),
            patched(FunctionMeta, "__getattribute__", self._attribute),
            patched(type(custom_function_call), "__call__", self._transformed),
        ):
            yield

    @contextmanager
    def under_dynamo(self, dynamo: ModuleType) -> Iterator[None]:
        """It traces a function in place of calling it, and would compile the hooks themselves."""

        def call_apply(trace: Any, variable: Any, tracer: Any, /, *args: Any, **kw: Any) -> Any:
            known = set(tracer.output.nn_modules)
            result = trace(variable, tracer, *args, **kw)
            graphs = [x for name, x in tracer.output.nn_modules.items() if name not in known]
            if torch.is_grad_enabled() and (definition := self._definition(variable.fn_cls)):
                self.recorder.miss(definition, Gap.COMPILED)
                for graph in graphs:
                    if self.steps and isinstance(graph, torch.fx.GraphModule):
                        self.steps.traced.setdefault(graph, definition)
            return result

        dynamo.trace_rules.add(__name__.rpartition(".check.")[0])
        with ExitStack() as stack:
            variable = dynamo.variables.misc.AutogradFunctionVariable
            stack.enter_context(patched(variable, "call_apply", call_apply))
            for module, name in metaclass_vetoes(dynamo):
                stack.enter_context(taken_over(module, name, _unless_ours))
            yield

    def run_backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if Steps.is_judging():
            return run(*args, **kwargs)
        if self.recorder.is_recording:
            unobserved(self.backwards.begin, *args[:2])
        # A checkpoint's inner pass may begin on a device's thread, so the engine is asked.
        steps, is_inner = self.steps, torch._C._current_graph_task_id() >= 0
        if _is_tracing():
            return run(*args, **kwargs)
        with self.recorder.nested() as is_outermost:
            if is_inner or not is_outermost:
                if steps:
                    accumulates = bool(kwargs.get("accumulate_grad"))
                    unobserved(steps.stepper.before_inner_backward, args[0], accumulates)
                return run(*args, **kwargs)
            result = steps.around_backward(run, *args, **kwargs) if steps else run(*args, **kwargs)
        if self.recorder.count_pass(waits=bool(steps and steps.waits)):
            raise Stop
        return result

    def _begin(self, initialise: Callable[..., None], context: Any, /, *args: Any) -> None:
        initialise(context, *args)
        has_tangents = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        is_taping = torch.is_grad_enabled()
        self._local.begun = _Begun(context, is_taping, has_tangents)

    def _attribute(self, lookup: Callable[[Any, str], Any], kind: Any, name: str) -> Any:
        found = lookup(kind, name)
        begun = getattr(self._local, "begun", None) if name == "forward" else None
        if begun and begun.context._forward_cls is kind:
            self._local.begun = None
            return partial(self._forward, kind, begun, found)
        return found

    def _forward(self, kind: Any, begun: _Begun, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        definition, run = None, partial(own, *args, **kwargs)
        given = args[1:] if args and args[0] is begun.context else args
        if self.steps and not _is_tracing():
            written = (
                getattr(self._local, "transformed", None) if functions.is_transform(kind) else None
            )
            run = partial(
                self.steps.around_call, kind, self._definition(written or kind), begun, given, run
            )
        if begun.is_taping or begun.has_tangents:
            definition = unobserved(self._notice, kind, begun, _is_tracing(), given, kwargs)
        with self.recorder.nested():
            result = run()
        if definition and self.recorder.is_recording:
            unobserved(self._follow, begun.context, definition, result)
        return result

    def _transformed(self, call: Any, op: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each transform hands the call on to the next, and only the first counts."""
        outer = getattr(self._local, "transformed", None)
        if outer is not kind:
            unobserved(self._notice, kind, None, _is_tracing(), args, kwargs)
        self._local.transformed = kind
        try:
            return call(op, kind, *args, **kwargs)
        finally:
            self._local.transformed = outer

    def _definition(self, kind: Any) -> Definition | None:
        try:
            return self._definition_of(kind)
        except Exception:  # it is generated in a way that we do not know
            self.recorder.miss(Definition(kind.__name__, "", 0), Gap.UNREADABLE)
            return None

    def _notice(
        self, kind: Any, begun: _Begun | None, is_tracing: bool, args: Any, kwargs: Any
    ) -> Definition | None:
        """Returns the definition, if it is a user's and is differentiated."""
        if not (definition := self._definition(kind)):
            return None
        try:
            arguments = functions.as_written(kind, args, kwargs)
            if begun:
                tensors = functions.tensors_in(arguments).items()
                taken = begun.is_taping, begun.has_tangents
                modes: functions.Modes = {p: functions.modes_of(x, *taken) for p, x in tensors}
            else:
                arguments, modes = functions.untransformed(arguments)
            if not (any(modes.values()) and self.recorder.record_of(definition)):
                return None
            if is_tracing:
                self.recorder.miss(definition, Gap.COMPILED)
                return definition
            with torch._C._DisableFuncTorch():
                is_over = self.recorder.notice(
                    functions.call_of(kind, definition, arguments, modes)
                )
        except Exception:
            self.recorder.miss(definition, Gap.UNREADABLE)
            return definition
        if is_over:
            raise Stop
        if not begun:  # its backward runs in a class that the transform makes
            self.recorder.records[definition].usage.has_run = True
        return definition

    def _follow(self, node: Any, definition: Definition, result: Any) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        paths = (path for path, y in trees.leaves(outputs) if isinstance(y, torch.Tensor))
        slots = {path[0]: k for k, path in enumerate(paths) if len(path) == 1}
        self.backwards.follow(node, definition, slots)  # type: ignore[arg-type]


def _unless_ours(is_custom: Callable[[Any, str], bool], kind: Any, name: str) -> bool:
    return type(kind) is not FunctionMeta and is_custom(kind, name)


def _is_tracing() -> bool:
    return bool(torch._guards.detect_fake_mode() or torch.compiler.is_compiling())
