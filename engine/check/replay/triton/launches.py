"""Hooks on Triton's launches: those on CPU tensors are interpreted, and any can be recorded."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from .....kernels.arrays import Array
from ...frameworks.layout import extent
from ...patching import patched
from ..kernels import listeners, state
from .arithmetic import Arithmetic
from .memory import Storage, TensorArgument
from .programs import Descriptor, run_programs

REMEMBERED = 2**25
"""How many elements a check keeps of earlier launches."""


@dataclass(frozen=True)
class Launch:
    kernel: FunctionType
    arguments: Mapping[str, Any]
    """By name, with the chosen configuration's."""
    grid: tuple[int, ...]

    def mapped(self, kind: type, convert: Callable[[str, Any], Any]) -> "Launch":
        """With each argument of that kind converted, also inside tuples and descriptors."""

        def each(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(each(name, x) for x in value)
            if isinstance(value, Descriptor):
                return replace(value, base=each(name, value.base))
            return convert(name, value) if isinstance(value, kind) else value

        return replace(self, arguments={name: each(name, x) for name, x in self.arguments.items()})

    def found(self, kind: type) -> list[Any]:
        values: list[Any] = []
        self.mapped(kind, lambda _, value: values.append(value))
        return values

    def run(self, arithmetic: Arithmetic) -> Mapping[str, str]:
        return run_programs(self.kernel, self.arguments, self.grid, arithmetic)


@dataclass(frozen=True)
class _Effect:
    """What a launch did to one storage."""

    is_read: Array
    read: bytes
    is_written: Array
    written: Array


@contextmanager
def hooks() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in JITFunction, InterpretedFunction:
            stack.enter_context(patched(kind, "run", _launch))
        stack.enter_context(patched(Autotuner, "run", _tuned))
        yield


def _launch(run: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    as_given = partial(run, kernel, *args, grid=grid, warmup=warmup, **kwargs)
    is_on_host = _is_on_host([*args, *kwargs.values()])
    # A script that has chosen the stock interpreter keeps it, outside the checks.
    is_its_own = isinstance(kernel, InterpretedFunction) and state.remembered is None
    on_launch = state.on_launch or next(iter(listeners), None)
    if state.is_launching or not (on_launch or (is_on_host and not is_its_own)):
        return as_given()
    is_on_host &= not is_its_own
    if warmup:
        return None if is_on_host else as_given()
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{k: x for k, x in kwargs.items() if k in signature.parameters})
    bound.apply_defaults()
    size = tuple(map(int, grid(bound.arguments) if callable(grid) else grid))
    launch = Launch(kernel.fn, bound.arguments, size).mapped(TensorDescriptor, _described)
    for hook in kernel.pre_run_hooks if is_on_host else ():
        hook(*args, **kwargs)
    action = partial(_on_host, launch) if is_on_host else as_given
    state.is_launching = True
    try:
        return on_launch(launch, action) if on_launch else action()
    finally:
        state.is_launching = False


def _tuned(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Timing the interpreter would say nothing, so one configuration is simply taken."""
    if state.configuration is None and not _is_on_host([*args, *kwargs.values()]):
        return run(tuner, *args, **kwargs)
    configs, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args))
    allowed = tuner.prune_configs(kwargs) if len(configs) > 1 else configs
    state.configurations = max(state.configurations, len(allowed))
    tuner.configs = [allowed[(state.configuration or 0) % len(allowed)]]
    if len(allowed) > 1:
        state.chosen[tuner.base_fn.__name__] = str(tuner.configs[0].kwargs)
    try:
        return run(tuner, *args, **kwargs)
    finally:
        tuner.configs = configs


def _is_on_host(arguments: Iterable[Any]) -> bool:
    return next(_tensors_in(arguments), None) is not None and all(
        x.is_cpu for x in _tensors_in(arguments)
    )


def _tensors_in(arguments: Iterable[Any]) -> Iterator[Any]:
    for value in arguments:
        if isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor | TensorDescriptor):
            yield value if isinstance(value, torch.Tensor) else value.base


def _described(_name: str, given: Any) -> Descriptor:
    sizes = map(tuple, [given.shape, given.strides, given.block_shape])
    return Descriptor(given.base, *sizes, given.padding)  # type: ignore[arg-type,call-arg]


def _on_host(launch: Launch) -> None:
    """In the kernel's own types, on a float64 copy of each storage."""
    storages: dict[tuple[int, Any], tuple[Any, Storage]] = {}

    def operand(name: str, tensor: Any) -> TensorArgument:
        key = tensor.untyped_storage()._cdata, tensor.dtype
        if key not in storages:
            flat = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())
            held = torch.float64 if flat.is_floating_point() else flat.dtype
            storages[key] = flat, Storage(flat.to(held, copy=True).numpy())
        size = extent(tensor.shape, tensor.stride()) if tensor.numel() else 0
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorArgument(name, storages[key][1], tensor.storage_offset(), size, dtype)

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        launch = launch.mapped(torch.Tensor, operand)
        effects = _effects(launch, [storage for _, storage in storages.values()])
        for (flat, _), effect in zip(storages.values(), effects):
            written = torch.from_numpy(effect.written).to(flat.dtype)
            as_bits = getattr(torch, f"int{8 * flat.itemsize}")  # float8 has no indexing
            flat.view(as_bits)[torch.from_numpy(effect.is_written)] = written.view(as_bits)


def _effects(launch: Launch, storages: list[Storage]) -> list[_Effect]:
    """A check repeats most launches many times. One that would read the same is not run again."""

    def outline(_name: str, x: TensorArgument) -> object:
        return storages.index(x.storage), x.storage.values.size, x.start, x.extent, x.dtype

    key = launch.kernel, launch.grid, repr(launch.mapped(TensorArgument, outline).arguments)
    memory = state.remembered
    for effects in memory.get(key, []) if memory is not None else ():
        if all(x.values[e.is_read].tobytes() == e.read for x, e in zip(storages, effects)):
            return list(effects)
    before = [x.values.copy() for x in storages]
    launch.run(Arithmetic(rounds=None))
    effects = [
        _Effect(x.is_read, old[x.is_read].tobytes(), x.writers > 0, x.values[x.writers > 0])
        for x, old in zip(storages, before)
    ]
    if memory is not None and state.remembered_size < REMEMBERED:
        memory.setdefault(key, []).append(effects)
        state.remembered_size += sum(x.values.size for x in storages)
    return effects
