"""The releases of each framework that the hooks are known to work on, and how they differ.

A watched script's child processes load this file on its own, so it imports only the standard
library. Differences that one mechanism spans need no entry. For those:

- From PyTorch 2.14, `Function.apply` is compiled, and no Python runs between it and `forward`.
- JAX 0.8 takes a key's `impl`, and only later ones its `dtype` too.
- Paddle 3.2 cannot be told which device's generator to set. Its `grad` crashes if an output of a
  `PyLayer` leads nowhere, so we give such an output zeros.
"""

from operator import attrgetter
from types import ModuleType
from typing import Any

SUPPORTED = {
    "torch": ("PyTorch", "2.7", "2.16"),
    "jax": ("JAX", "0.8", "0.12"),
    "paddle": ("Paddle", "3.2", "3.3"),
}
"""Each package's name, and its oldest and newest tested release."""
_BACKWARDS = {
    "torch": [("autograd", "_engine_run_backward")],
    # In 0.8 a pullback is a partial application, and from 0.9 a class.
    "jax": [("_src.api", "_vjp_pullback_wrapper"), ("_src.api.VJP", "__call__")],
    "paddle": [("base.core.eager", "run_backward"), ("base.core.eager", "run_partial_grad")],
}


def backward_entries(package: ModuleType) -> list[tuple[Any, str]]:
    """The owner and the name of each function by which a backward pass starts."""
    owners = ((attrgetter(path)(package), name) for path, name in _BACKWARDS[package.__name__])
    return [(owner, name) for owner, name in owners if hasattr(owner, name)]


def storage_users(torch: ModuleType, tensor: Any) -> int:
    """How many hold a tensor's storage. CPU builds of PyTorch 2.7 do not tell, and give 0."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return count(tensor.untyped_storage()._cdata) if count else 0


def guards_ignore_modes(torch: ModuleType) -> bool:
    """Older releases of Dynamo compile again when a dispatch mode comes or goes."""
    return hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")


def metaclass_vetoes(dynamo: ModuleType) -> list[tuple[str, str]]:
    """From 2.16, it will not trace a bound `apply` if our hook is on its metaclass."""
    name = "has_custom_metaclass_accessor"
    return [(dynamo.utils.__name__, name)] * hasattr(dynamo.utils, name)


def can_interpret(triton: ModuleType) -> bool:
    """Its interpreter is laid out as we know it from 3.8 on."""
    return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)


def unsupported(package: ModuleType, why: str) -> str:
    name, oldest, newest = SUPPORTED[package.__name__]
    return (
        f"{name} {package.__version__} cannot be watched: {why}. "
        f"The supported versions are {oldest} to {newest}"
    )
