"""Operators by type name: the built-in ones, and those of plugins."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .concurrency import loading
from .declaration import Composite, Operator, Slot
from .errors import InputError, located, require, unknown, user_code
from .kernel import Function, Kernel
from .samples import Sample

Slots = Sequence[str | Slot]
_BUILT_IN = f"{__package__}.ops"
_FAST_PACKAGES = {"cpu": f"{__package__}.cpu", "gpu": f"{__package__}.cuda"}
_registered: dict[str, Operator | Composite] = {}


def operator(
    inputs: Slots = ("X",),
    outputs: Slots = ("Out",),
    *,
    type: str | None = None,
    aliases: Sequence[str] = (),
    samples: Sequence[Sample] = (),
    overwrites: str | None = None,
    replace: bool = False,
) -> Callable[[Function], Operator]:
    """Register the decorated function as the plain forward of an operator of the same name.

    Its docstring is the formula, and its keyword-only parameters are the attributes.
    With `replace`, it takes over from a registered operator, and starts with that one's shape
    rule and samples, but none of its kernels.
    """

    def declare(function: Function) -> Operator:
        name, plain = type or function.__name__, Kernel(function, overwrites=overwrites)
        declared = Operator(name, _slots(inputs), _slots(outputs), plain, samples)
        if replace and isinstance(previous := find(name), Operator):
            declared.rule, declared.samples = previous.rule, samples or previous.samples
        _register(declared, aliases, replace)
        return declared

    return declare


def composite(
    inputs: Slots, outputs: Slots = ("Out",), *, samples: Sequence[Sample] = ()
) -> Callable[[Function], Composite]:
    """Register a function from variable names (inputs, then outputs) to op descriptions."""

    def declare(function: Function) -> Composite:
        name, expand = function.__name__, Kernel(function)
        declared = Composite(name, _slots(inputs), _slots(outputs), expand, samples)
        _register(declared, (), replace=False)
        return declared

    return declare


def find(name: str) -> Operator | Composite:
    _load_built_in()
    if name in _registered:
        return _registered[name]
    forward = _registered.get(name.removesuffix("_grad"))
    if isinstance(forward, Operator) and forward.grad:
        return forward.grad
    raise InputError(unknown("operator", name, [*_registered, "net"]))


def registered() -> dict[str, Operator | Composite]:
    """Every forward operator by name, aliases included."""
    _load_built_in()
    return dict(sorted(_registered.items()))


def fast_kernels(declared: Operator, device: str) -> list[Kernel]:
    """The operator's variants for a device, best first.

    Those of `ops/NAME.py` are in `cpu/NAME.py` and `cuda/NAME.py`, which load only here,
    because importing numba takes longer than a small run.
    """
    package, _, family = declared.plain.function.__module__.rpartition(".")
    if package == _BUILT_IN:
        _import_if_present(f"{_FAST_PACKAGES[device]}.{family}")
    return [kernel for kernel in declared.variants if kernel.device == device]


def load_plugin(path: Path) -> None:
    _load_built_in()
    with located(path):
        run_python_file(path)


def run_python_file(path: Path) -> dict[str, object]:
    """Import a user's file, which may import its neighbours, and return its globals."""
    require(path.is_file(), "no such file")
    name = f"_paddle_netop_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError("not a Python file: its name must end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    with user_code(str(path)):
        spec.loader.exec_module(module)
    return vars(module)


def _slots(slots: Slots) -> tuple[Slot, ...]:
    require(not isinstance(slots, str) and slots, f"slots must be a non-empty list, not {slots!r}")
    return tuple(Slot(slot) if isinstance(slot, str) else slot for slot in slots)


def _register(declared: Operator | Composite, aliases: Sequence[str], replace: bool) -> None:
    if not declared.plain.function.__module__.startswith(_BUILT_IN):
        _load_built_in()  # first, so that a clash is blamed on the newcomer
    name = declared.type
    require(name != "net" and not name.endswith("_grad"), f"the type {name!r} is reserved")
    slots = [slot.name for slot in declared.inputs + declared.outputs]
    require(len(set(slots)) == len(slots), f"{name}: two slots have the same name")
    require(
        replace or name not in _registered,
        f"operator {name!r} is already registered; pass replace=True to take its place",
    )
    inherited = [alias for alias, other in _registered.items() if other.type == name]
    _registered.update(dict.fromkeys([name, *aliases, *inherited], declared))


@functools.cache
def _load_built_in() -> None:
    with loading:
        for family in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
            importlib.import_module(f"{_BUILT_IN}.{family.name}")


@functools.cache
def _import_if_present(module: str) -> None:
    with loading:
        if importlib.util.find_spec(module):
            importlib.import_module(module)
