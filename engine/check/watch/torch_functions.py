"""From a `torch.autograd.Function` as PyTorch runs it to the function that its author wrote."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch._C import _functorch
from torch._library import autograd as generator
from torch.autograd import forward_ad

from ..definitions import Definition, calling_function, calling_module
from ..frameworks.plain import Tensor
from ..frameworks.pytorch import PyTorch
from ..functions import trees
from ..report import Mode
from ..steps.pytorch.mode import is_capturing
from .calls import Callee, WatchedCall

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
Autocast = tuple[tuple[str, Any], ...]
Modes = Mapping[trees.KeyPath, set[Mode]]
"""How each tensor among the arguments is differentiated."""


@lru_cache(1024)
def definition_of(kind: Any) -> Definition | None:
    """None for PyTorch's own."""
    if not _is_generated(kind):
        definition = Definition.of_class(kind, behind=torch)
        return None if definition.is_within(torch) else definition
    op, info = _operator_of(kind)
    if not info._backward_fn:
        return None
    # `triton_op` wraps the user's function, and keeps it bare only as the fake kernel.
    parts = (getattr(info, name, None) for name in ("_init_fn", "_abstract_fn", "_backward_fn"))
    definitions = (Definition.of_function(part, op.name()) for part in parts if part)
    return next((each for each in definitions if not each.is_within(torch)), None)


def is_transform(kind: Any) -> bool:
    """Whether `torch.func` has made it, to run a function at one of its levels."""
    return not issubclass(kind, torch.autograd.Function)


def as_written(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
    """The class of a `custom_op` gets its lists flattened, and its keywords in a last argument."""
    if not _is_generated(kind):
        return args, kwargs
    if spec := getattr(args[-1], "input_spec", None):
        args = spec.unflatten(args[:-1])
    return tuple(args[:-1]), args[-1].keyword_only_args


def call_of(
    kind: Any, definition: Definition, arguments: CallArguments, modes: Modes
) -> WatchedCall:
    function: Callable[..., Any] = partial(_apply, kind)
    if _is_generated(kind):
        op, info = _operator_of(kind)
        function = partial(_call_operator, getattr(info._backward_fn, "__module__", ""), str(op))
    autocast = _autocast()
    callee = Callee(definition, PyTorch(), partial(_under, autocast, function), (kind, autocast))
    marked, taken = [path for path in modes if modes[path]], set[Mode]().union(*modes.values())
    module = torch.nn.Module
    caller = calling_module(module, module.named_modules) or calling_function(torch)
    return WatchedCall(callee, arguments, caller, marked, taken, may_be_read=not is_capturing())


def tensors_in(tree: Any) -> dict[trees.KeyPath, Tensor]:
    return {path: x for path, x in trees.leaves(tree) if isinstance(x, torch.Tensor)}


def modes_of(tensor: Tensor, is_taping: bool, has_tangents: bool) -> set[Mode]:
    modes = {Mode.REVERSE} if is_taping and tensor.requires_grad else set()
    if has_tangents:
        with forward_ad._set_fwd_grad_enabled(True):  # it is off inside a forward
            modes |= set() if forward_ad.unpack_dual(tensor).tangent is None else {Mode.FORWARD}
    return modes


def untransformed(arguments: CallArguments) -> tuple[CallArguments, Modes]:
    """Under `torch.func`, tensors come wrapped, once for each transform."""
    stack = _functorch.get_interpreter_stack() or ()
    jvp_levels = {each.level() for each in stack if each.key() == _functorch.TransformType.Jvp}
    with torch._C._DisableFuncTorch():
        found = {path: _unwrapped(x, jvp_levels) for path, x in tensors_in(arguments).items()}
    plain = trees.replaced(arguments, {path: x for path, (x, _) in found.items()})
    return plain, {path: modes for path, (_, modes) in found.items()}


def _unwrapped(tensor: Tensor, jvp_levels: Collection[int]) -> tuple[Tensor, set[Mode]]:
    """Of a batch, the first example. Also how the levels differentiate it."""
    own = {Mode.REVERSE} if tensor.requires_grad else set()
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, own
    inner, modes = _unwrapped(_functorch.get_unwrapped(tensor), jvp_levels)
    if _functorch.is_batchedtensor(tensor):
        inner = inner.select(_functorch.maybe_get_bdim(tensor), 0)
    elif _functorch.maybe_get_level(tensor) in jvp_levels:
        own |= {Mode.FORWARD} if inner.is_floating_point() or inner.is_complex() else set()
    return inner, own | modes


def _is_generated(kind: Any) -> bool:
    return bool(getattr(kind.backward, "__module__", None) == generator.__name__)


@lru_cache(1024)
def _operator_of(kind: Any) -> tuple[Any, Any]:
    """The overload, and what its author has registered for it."""
    found = inspect.getclosurevars(kind.backward).nonlocals
    if "orig_backward" in found:  # it takes or returns lists
        found = inspect.getclosurevars(found["orig_backward"]).nonlocals
    return found["op"], found["info"]


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Below any `apply` of the class's own, since the arguments were seen there."""
    return vars(torch.autograd.Function)["apply"].__get__(None, kind)(*args, **kwargs)


def _call_operator(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """By name, so that another process can find it, once its module has registered it there."""
    try:
        op = attrgetter(name)(torch.ops)
    except AttributeError:
        import_module(module)
        op = attrgetter(name)(torch.ops)
    return op(*args, **kwargs)


def _autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def _under(autocast: Autocast, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        return function(*args, **kwargs)
