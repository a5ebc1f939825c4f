"""A user's functions as bytes, for a process that has not run their script."""

import io
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from ....kernels.errors import is_ours


def pickled(value: object) -> bytes:
    with _own_modules_by_value(), io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        jax, triton = map(sys.modules.get, ["jax", "triton"])
        if jax and type(value) is jax.custom_vjp:  # whose `__new__` may want arguments
            return object.__new__, (type(value),), vars(value)
        if triton and type(value) is triton.JITFunction:  # which holds locks and compiled code
            return triton.jit, (value.fn,)
        return super().reducer_override(value)


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Importing the user's files again would repeat what they do, such as emptying a log."""
    libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    registered, own = cloudpickle.list_registry_pickle_by_value(), []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        is_library = file.startswith(libraries) or "-packages" in file or is_ours(file)
        is_own = file.endswith(".py") and Path(file).is_absolute() and not is_library
        if is_own and name == module.__name__ and name not in registered:
            own.append(module)
            cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
