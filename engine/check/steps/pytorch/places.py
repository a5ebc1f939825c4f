"""Where in the user's code an op runs, and what the user calls a parameter."""

import contextlib
import dis
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from .....kernels.errors import is_ours
from ...definitions import Definition, callers
from ...frameworks.plain import Tensor
from ...replay.tape import Line
from .record import NOWHERE

_TORCH = torch.__path__[0] + os.sep
_SHARDING = tuple(
    f"{_TORCH}distributed{os.sep}{name}" for name in ("fsdp", "_composable", "pipelining")
)
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ESCAPES = frozenset({"tolist", "data_ptr"})
_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_\w+_wrapped_module|_forward_module)(?=\.|$)")


@dataclass(frozen=True)
class CodeLocation:
    line: Line = NOWHERE
    module: str = ""
    code: CodeType | None = None
    is_sharding: bool = False
    """Whether FSDP or a pipeline is at work. Their stop-gradients are not the user's."""
    depth: int = 0
    """How many modules are running."""

    @property
    def function(self) -> Definition:
        assert self.code
        return Definition(self.code.co_name, self.code.co_filename, self.code.co_firstlineno)

    @property
    def lets_values_out(self) -> bool:
        """These calls pass no dispatcher, so only the code shows them."""
        if not self.code:
            return False
        return bool(_ESCAPES.intersection(self.code.co_names)) or self.line[1] in _numpy_lines(
            self.code
        )


class Places:
    def __init__(self) -> None:
        self._paths: dict[int, dict[int, str]] = {}
        """For each outermost module, the path of every module in it."""
        self._roots: dict[int, Any] = {}
        self._asked = 0

    def here(self) -> CodeLocation:
        """Inside a backward pass, only the frames within it count."""
        frame, users, is_sharding = inspect.currentframe(), None, False
        modules: list[FrameType] = []
        while frame and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            if code is _MODULE_CALL:
                modules.append(frame)
            elif not users:
                is_sharding |= code.co_filename.startswith(_SHARDING)
                users = frame if _is_users(code.co_filename) else None
            frame = frame.f_back
        ends = [each.f_locals["self"] for each in modules[:1] + modules[-1:]]
        module = self.path_of(*ends) if ends else ""
        if not users:
            return CodeLocation(NOWHERE, module, None, is_sharding, len(modules))
        return CodeLocation(
            (users.f_code.co_filename, users.f_lineno),
            module,
            users.f_code,
            is_sharding,
            len(modules),
        )

    def path_of(self, module: Any, root: Any) -> str:
        """A bare index, or no path at all, needs the class."""
        if id(root) not in self._paths:
            root_id, root = id(root), _unwrapped(root)
            self._roots[id(root)] = root
            self._paths[root_id] = {id(x): _plain(path) for path, x in root.named_modules()}
            for key, path in self._paths[root_id].items():
                if not path[:1].isidentifier():
                    self._paths[root_id][key] = f"{type(root).__name__}.{path}".rstrip(".")
            return self._paths[root_id].get(id(module), type(module).__name__)
        return self._paths[id(root)].get(id(module), type(module).__name__)

    def new_parameters(self) -> list[Tensor]:
        """Of the outermost modules that have run for the first time since this was last asked."""
        roots, self._asked = list(self._roots.values())[self._asked :], len(self._roots)
        return [x for root in roots for _, x in _members(root) if x is not None and x.requires_grad]

    def names_of(self, tensors: Iterable[Tensor]) -> dict[int, str]:
        """By `id`. A parameter of a lone model goes by its path, and any other by its variable."""
        wanted = set(map(id, tensors))
        variables = list(_variables())
        modules = {id(x): (type(x).__name__, x) for x in self._roots.values()}
        for name, value in reversed(variables):
            if issubclass(type(value), torch.nn.Module) and "_modules" in vars(value):
                modules[id(_unwrapped(value))] = name, _unwrapped(value)
        members = [(name, list(_members(module))) for name, module in modules.values()]
        found = [
            (name, {id(x): _plain(path) for path, x in each[::-1] if id(x) in wanted})
            for name, each in sorted(members, key=lambda pair: -len(pair[1]))
        ]
        owners: list[tuple[str, dict[int, str]]] = []
        for name, paths in found:
            if paths.keys() - {key for _, each in owners for key in each}:
                owners.append((name, paths))
        names = {id(x): name for name, x in reversed(variables) if id(x) in wanted}
        for owner, paths in reversed(owners):
            is_clear = len(paths) == len(wanted) and all(
                path[0].isidentifier() for path in paths.values()
            )
            names |= {key: path if is_clear else f"{owner}.{path}" for key, path in paths.items()}
        return names


def _variables() -> Iterator[tuple[str, Any]]:
    """Of the running code, from the innermost out."""
    for frame in callers():
        if _is_users(frame.f_code.co_filename):
            scopes = frame.f_locals, frame.f_globals
            for name, value in (item for scope in scopes for item in list(scope.items())):
                yield name, value
                if type(value) is dict and len(value) < 10_000:
                    yield from ((f"{name}[{key!r}]", x) for key, x in list(value.items()))


def _members(module: Any) -> Iterable[tuple[str, Tensor]]:
    """Not by `named_parameters`, which a wrapper may override."""
    for path, each in torch.nn.Module.named_modules(module):
        yield from ((f"{path}.{name}".lstrip("."), x) for name, x in each._parameters.items())


def _unwrapped(module: Any) -> Any:
    is_wrapper = type(module).__module__.startswith(
        ("torch.nn.parallel", "torch._dynamo", "torch.distributed")
    )
    inner = list(module._modules.values())
    return (
        _unwrapped(inner[0])
        if is_wrapper and len(inner) == 1 and not module._parameters
        else module
    )


def _plain(path: str) -> str:
    return _WRAPPERS.sub("", path).lstrip(".")


@cache
def _numpy_lines(code: CodeType) -> set[int | None]:
    """`numpy()` detaches first, which is an op, so its very line shows."""
    calls = (x for x in dis.get_instructions(code) if x.argval in ("numpy", "asarray", "array"))
    return {x.positions.lineno for x in calls if x.positions}


@cache
def _is_users(file: str) -> bool:
    generated = "<eval_with_key>", "<frozen "
    return not (is_ours(file) or file.startswith((_TORCH, contextlib.__file__, *generated)))
