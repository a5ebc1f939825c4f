"""Running a kernel's programs one after another."""

import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from ...patching import patched_on_this_thread
from . import libdevice, reductions, shortcuts
from .arithmetic import Arithmetic, TritonBlock
from .builder import TritonBuilder, itemsize
from .memory import TensorArgument
from .source import loop, runnable

_TYPES = {
    **{"bool": tl.int1, "float8_e4m3fn": tl.float8e4nv, "float8_e5m2": tl.float8e5},
    **{"float8_e4m3fnuz": tl.float8e4b8, "float8_e5m2fnuz": tl.float8e5b16},
}
"""Those that PyTorch and Triton name differently."""
_one_at_a_time = threading.RLock()  # the interpreter changes `triton.language` itself


@dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor that was made on the host."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]
    padding: str


def run_programs(
    kernel: FunctionType,
    arguments: Mapping[str, Any],
    grid: tuple[int, ...],
    arithmetic: Arithmetic,
) -> Mapping[str, str]:
    """Returns the contracts that they broke. Tensors are given as `TensorArgument`s."""
    builder, size = TritonBuilder(arithmetic), (*grid, 1, 1)[:3]
    annotations = inspect.get_annotations(kernel)
    with _one_at_a_time, _interpreted_by(builder), np.errstate(all="ignore"):
        given = {
            name: x if "constexpr" in str(annotations.get(name)) else _as_argument(builder, x)
            for name, x in arguments.items()
        }
        builder.set_grid_dim(*size)
        for number, index in enumerate(itertools.product(*map(range, size[::-1])), 1):
            builder.set_grid_idx(*index[::-1])
            builder.memory.program, builder.memory.holds_a_lock = number, False
            runnable(kernel)(**given)
    return builder.memory.breaches


def _as_argument(builder: TritonBuilder, value: Any) -> Any:
    if isinstance(value, TensorArgument):
        element = _TYPES.get(value.dtype) or getattr(tl, value.dtype)
        address = np.array([builder.memory.address_of(value, itemsize(element))], np.uint64)
        return tl.tensor(TritonBlock(address, pointer := tl.pointer_type(element)), pointer)
    if isinstance(value, Descriptor):
        base, shape, strides = (
            _as_argument(builder, x) for x in (value.base, value.shape, value.strides)
        )
        blocks = list(map(tl.constexpr, value.block_shape))
        strides = [*strides[:-1], tl.constexpr(1)]
        return tl.make_tensor_descriptor(base, list(shape), strides, blocks, value.padding)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_as_argument(builder, x) for x in value)
    if isinstance(value, float):
        return tl.tensor(builder.get_fp32(value), tl.float32)
    return interpreter.interpreter_semantic.to_tensor(value) if isinstance(value, int) else value


@contextmanager
def _interpreted_by(builder: TritonBuilder) -> Iterator[None]:
    semantic, arithmetic = interpreter.interpreter_semantic, builder.arithmetic

    def call(_original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runnable(function.fn)(*args, **kwargs)

    def atomic(op: str, original: Any, pointer: Any, value: Any, mask: Any, *rest: Any) -> Any:
        """On floats, Triton's own goes by way of their bits."""
        if not pointer.dtype.element_ty.is_floating():
            return original(pointer, value, mask, *rest)
        given = semantic.atom_red_typechecking_impl(pointer, value, mask, op.lower())
        return tl.tensor(builder.atomic(op, *(x.handle for x in given)), given[1].type)

    with ExitStack() as stack:
        # It patches the modules that it finds among a function's globals.
        scope = interpreter._patch_lang(FunctionType(call.__code__, {"tl": tl, "core": core}))
        stack.callback(scope.restore)
        scope.set_attr(semantic, "builder", builder)
        for kind in JITFunction, interpreter.InterpretedFunction:
            stack.enter_context(patched_on_this_thread(kind, "__call__", call))
        for op in "MAX", "MIN":
            name = f"atomic_{op.lower()}"
            scope.set_attr(semantic, name, partial(atomic, op, getattr(semantic, name)))
        for language in tl, core:
            scope.set_attr(language, "range", loop)
            scope.set_attr(language, "reduce", partial(reductions.reduce, arithmetic))
            scope.set_attr(language, "associative_scan", partial(reductions.scan, arithmetic))
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction | interpreter.InterpretedFunction):
                scope.set_attr(tl.tensor, name, _as_method(member))
        for name, method in shortcuts.operators(builder):
            scope.set_attr(tl.tensor, name, method)
        scope.set_attr(tl.tensor, "T", property(tl.trans))
        for module in filter(None, map(sys.modules.get, libdevice.MODULES)):
            for name, function in list(vars(module).items()):
                if inspect.isfunction(function):
                    scope.set_attr(module, name, partial(libdevice.call, name))
        yield


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)
