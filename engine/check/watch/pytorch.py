"""Hooks for `torch.autograd.Function`, and for `custom_op`, which generates one."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..frameworks.plain import Tensor
from ..frameworks.pytorch import PyTorch
from ..functions import trees
from ..report import Mode
from .calls import Call, Callee
from .definitions import Definition, callers, calling_function, calling_module
from .hooks import counted
from .imports import once_imported, patched
from .recorder import Recorder, Stop

COMPILED = "torch.compile hides its tensors; run the script with TORCH_COMPILE_DISABLE=1"
_GENERATED = "GeneratedBackwardFor_"
_ADAPTER = PyTorch()
Autocast = tuple[tuple[str, Any], ...]
Modes = Mapping[trees.Path, set[Mode]]
"""How each tensor among the arguments is differentiated."""


@contextmanager
def hooks(recorder: Recorder) -> Iterator[None]:
    watcher, module = _Watcher(recorder), torch.autograd.function
    # `Function.apply` may be bound already, as in `swiglu = SwiGLU.apply`, but it ends up here.
    below = vars(_SingleLevelFunction).get("apply") or vars(torch._C._FunctionBase)["apply"]
    transformed = module.custom_function_call

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_differentiated = torch.is_grad_enabled() or _has_tangents()
        definition = watcher.notice(kind, args, kwargs) if is_differentiated else None
        result = below.__get__(None, kind)(*args, **kwargs)
        if definition and recorder.is_recording:
            watcher.follow(definition, result)
        return result

    def apply_transformed(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        watcher.notice_transformed(kind, args, kwargs)
        return transformed(kind, *args, **kwargs)

    @contextmanager
    def under_dynamo(dynamo: ModuleType) -> Iterator[None]:
        variable = dynamo.variables.misc.AutogradFunctionVariable
        trace = variable.call_apply

        def call_apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = trace(self, *args, **kwargs)
            watcher.miss(self.fn_cls)
            return result

        dynamo.eval_frame.skip_code(apply.__code__)
        with (
            patched(watcher, "notice", dynamo.disable(watcher.notice)),
            patched(watcher, "follow", dynamo.disable(watcher.follow)),
            patched(variable, "call_apply", call_apply),
        ):
            yield

    backward = counted(recorder, torch.autograd._engine_run_backward)
    with (
        patched(_SingleLevelFunction, "apply", classmethod(apply)),
        patched(module, "custom_function_call", apply_transformed),
        patched(torch.autograd, "_engine_run_backward", backward),
        once_imported("torch._dynamo", under_dynamo),
    ):
        yield


class _Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._definition = lru_cache(1024)(_definition)

    def notice(
        self, kind: Any, args: Any, kwargs: Any, modes: Modes | None = None
    ) -> Definition | None:
        """Returns the definition, if it is a user's and its tensors are real."""
        if not (definition := self._definition(kind)):
            return None
        function = kind.apply
        if kind.__name__.startswith(_GENERATED):
            given = next(f for f in callers() if f.f_code.co_name == "autograd_impl").f_locals
            function, args, kwargs = given["op"], given["args"], given["keyword_only_args"]
        if torch._guards.detect_fake_mode() or torch.compiler.is_compiling():
            self.recorder.miss(definition, COMPILED)
            return None
        autocast = _autocast()
        callee = Callee(definition, _ADAPTER, partial(_under, autocast, function), (kind, autocast))
        modes = modes or {path: _modes(x) for path, x in _tensors((args, kwargs)).items()}
        marked, taken = [path for path in modes if modes[path]], set[Mode]().union(*modes.values())
        if self.recorder.notice(Call(callee, (args, kwargs), _caller, marked, taken)):
            raise Stop
        return definition

    def notice_transformed(self, kind: Any, args: Any, kwargs: Any) -> None:
        """Under `torch.func`, tensors come wrapped, once for each transform."""
        stack = _functorch.get_interpreter_stack() or ()
        jvp_levels = {each.level() for each in stack if each.key() == _functorch.TransformType.Jvp}
        with torch._C._DisableFuncTorch():
            found = {p: _unwrapped(x, jvp_levels) for p, x in _tensors((args, kwargs)).items()}
            args, kwargs = trees.replaced((args, kwargs), {p: x for p, (x, _) in found.items()})
            self.notice(kind, args, kwargs, {path: modes for path, (_, modes) in found.items()})

    def follow(self, definition: Definition, result: Any) -> None:
        """To learn which outputs get a dy."""

        def before_backward(position: int, slot: int, dys: Sequence[Tensor | None]) -> None:
            weighted = [] if dys[slot] is None else [position]
            self.recorder.notice_backward(definition, weighted, torch.is_grad_enabled())

        for position, y in enumerate(_tensors(result).values()):
            if y.grad_fn:
                y.grad_fn.register_prehook(partial(before_backward, position, y.output_nr))

    def miss(self, kind: Any) -> None:
        if torch.is_grad_enabled() and (definition := self._definition(kind)):
            self.recorder.miss(definition, COMPILED)


def _definition(kind: Any) -> Definition | None:
    """None for PyTorch's own."""
    if not kind.__name__.startswith(_GENERATED):
        definition = Definition.of_class(kind)
        return None if definition.is_within(torch) else definition
    found = inspect.getclosurevars(kind.backward).nonlocals
    if "orig_backward" in found:  # it takes or returns lists
        found = inspect.getclosurevars(found["orig_backward"]).nonlocals
    info = found["info"]
    if not info._backward_fn:
        return None
    # `triton_op` wraps the user's function, and keeps it bare only as the fake kernel.
    parts = (getattr(info, name, None) for name in ("_init_fn", "_abstract_fn", "_backward_fn"))
    definitions = (Definition.of_function(part, found["op"].name()) for part in parts if part)
    return next((each for each in definitions if not each.is_within(torch)), None)


def _tensors(tree: Any) -> dict[trees.Path, Tensor]:
    return {path: x for path, x in trees.leaves(tree) if isinstance(x, torch.Tensor)}


def _has_tangents() -> bool:
    return bool(forward_ad._current_level >= 0)


def _modes(tensor: Tensor) -> set[Mode]:
    is_dual = _has_tangents() and forward_ad.unpack_dual(tensor).tangent is not None
    is_taped = tensor.requires_grad and torch.is_grad_enabled()
    taken = {Mode.REVERSE: is_taped, Mode.FORWARD: is_dual}
    return {mode for mode, is_taken in taken.items() if is_taken}


def _unwrapped(tensor: Tensor, jvp_levels: Collection[int]) -> tuple[Tensor, set[Mode]]:
    """Of a batch, the first example. Also how the levels differentiate it."""
    own = {Mode.REVERSE} if tensor.requires_grad else set()
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, own
    inner, modes = _unwrapped(_functorch.get_unwrapped(tensor), jvp_levels)
    if _functorch.is_batchedtensor(tensor):
        inner = inner.select(_functorch.maybe_get_bdim(tensor), 0)
    elif _functorch.maybe_get_level(tensor) in jvp_levels and _ADAPTER.kind(inner).is_float:
        own.add(Mode.FORWARD)
    return inner, own | modes


def _autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def _under(autocast: Autocast, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        return function(*args, **kwargs)


def _caller() -> str:
    return calling_module(torch.nn.Module, torch.nn.Module.named_modules) or calling_function(torch)
