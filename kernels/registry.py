"""Operators by type name: the built-in ones, and those of plugins."""

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections import ChainMap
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
_STANDARD = "builtin."
"""Before a type, this asks for the operator that a plugin's hides."""
_built_in: dict[str, Operator] = {}
_registered: dict[str, Operator | Composite] = {}
_hiding: dict[str, Operator | Composite] = {}
"""Plugins' operators that share a name with one of ours. They may do another job than it does."""
_preferred = ChainMap(_hiding, _registered)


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
    rule and samples, but none of its kernels. Without it, a built-in operator of that name is only
    hidden: models, composites and generated ops still use that one.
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
    bare = name.removeprefix(_STANDARD)
    known = _preferred if name == bare else _registered
    if bare in known:
        return known[bare]
    forward = known.get(bare.removesuffix("_grad"))
    if isinstance(forward, Operator) and forward.grad:
        return forward.grad
    raise InputError(unknown("operator", name, [*known, "net"]))


def registered() -> dict[str, Operator | Composite]:
    """Every forward operator by name, aliases included."""
    _load_built_in()
    return dict(sorted(_preferred.items()))


def built_in(name: str) -> Operator:
    """Our own operator of this name, whatever a plugin has put in its place."""
    _load_built_in()
    return _built_in[name]


def standard_name(name: str) -> str:
    """The type that finds the operator which does the job of our `name`."""
    return _STANDARD + name if name in _hiding else name


def name_of(declared: Operator | Composite) -> str:
    """The type that finds this operator."""
    forward = (declared.forward or declared) if isinstance(declared, Operator) else declared
    is_hidden = _hiding.get(forward.type, forward) is not forward
    return _STANDARD + declared.type if is_hidden else declared.type


def hidden_names() -> list[str]:
    return list(_hiding)


def as_built_in() -> dict[Operator, str]:
    """The names of our operators that have no kernel of a plugin's."""

    def is_untouched(declared: Operator | None) -> bool:
        kernels = (declared.plain, declared.rule, *declared.variants) if declared else ()
        functions = (getattr(kernel.function, "func", kernel.function) for kernel in kernels)
        return all(function.__module__.startswith(f"{__package__}.") for function in functions)

    return {
        op: name for name, op in _built_in.items() if is_untouched(op) and is_untouched(op.grad)
    }


def fast_kernels(declared: Operator, device: str) -> list[Kernel]:
    """The operator's variants for a device, best first.

    Those of `ops/NAME.py` are in `cpu/NAME.py` and `cuda/NAME.py`, which load only here,
    because importing numba takes longer than a small run. With numba's switch for debugging they
    cannot be compiled, and the plain ones serve.
    """
    package, _, family = declared.plain.function.__module__.rpartition(".")
    compiles = device != "cpu" or os.environ.get("NUMBA_DISABLE_JIT", "") in ("", "0")
    if package == _BUILT_IN and compiles:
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
    name, is_plugin = declared.type, not _is_ours(declared)
    if is_plugin:
        _load_built_in()  # first, so that a clash is blamed on the newcomer
    elif isinstance(declared, Operator):
        _built_in[name] = declared
    require(name != "net" and not name.endswith("_grad"), f"the type {name!r} is reserved")
    slots = [slot.name for slot in declared.inputs + declared.outputs]
    require(len(set(slots)) == len(slots), f"{name}: two slots have the same name")
    require(
        replace or name not in _preferred or (is_plugin and _is_ours(_preferred[name])),
        f"operator {name!r} is already registered; pass replace=True to take its place",
    )
    inherited = [alias for alias, other in _preferred.items() if replace and other.type == name]
    for key in name, *aliases, *inherited:
        hides = key in _hiding or (key in _registered and not replace)
        (_hiding if hides else _registered)[key] = declared


def _is_ours(declared: Operator | Composite) -> bool:
    return declared.plain.function.__module__.startswith(_BUILT_IN)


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
