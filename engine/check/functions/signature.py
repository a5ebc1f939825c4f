"""The arguments of a call, and the tensors that are among them or inside its modules."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

from ....kernels.errors import InputError, located, printable, require, unknown
from ..frameworks.plain import Adapter, Tensor, TensorKind
from ..options import Choice
from . import trees

_FRAMEWORKS = {
    "torch": (("Tensor", "nn.Module"), "..frameworks.pytorch", "PyTorch"),
    "jax": (("Array",), "..frameworks.jax", "Jax"),
    "paddle": (("Tensor", "nn.Layer"), "..frameworks.paddle", "Paddle"),
}
"""For each package: the types that call for its adapter, and the adapter's module and class."""


@dataclass(frozen=True)
class Leaf:
    name: str
    position: int
    """Of the input that holds it. Keywords count on from there, and then a module's members."""
    tensor: Tensor
    kind: TensorKind
    is_member: bool
    """Whether the function may reach the object by itself, as it does a module's weight."""
    paths: list[trees.KeyPath] = field(default_factory=list)
    """Where it is passed: 0 for `args` or 1 for `kwargs`, and then the keys."""

    def is_chosen_by(self, choice: Choice) -> bool:
        if isinstance(choice, str):
            return f"{self.name}.".startswith((f"{choice}.", f"{choice}["))
        return choice == self.position or any(path[:2] == (0, choice) for path in self.paths)


@dataclass(frozen=True)
class OpaqueTensor:
    """A tensor that cannot be moved, such as a sparse or a float8 one. It is passed as it is."""

    name: str
    position: int
    is_marked: bool
    refusal: InputError


@dataclass(frozen=True)
class CallSignature:
    adapter: Adapter
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Leaf]
    opaque: Sequence[OpaqueTensor] = ()

    @classmethod
    def of(
        cls, forward: object, args: tuple[Any, ...], kwargs: dict[str, Any], merge: bool
    ) -> "CallSignature":
        """With `merge`, a tensor that is passed twice is one leaf, with one gradient."""
        values = list(trees.leaves((args, kwargs)))
        adapter = _adapter_for([owner(forward), *(value for _, value in values)])
        found: dict[object, Leaf] = {}
        opaque = []

        def add(name: str, position: int, tensor: Tensor, path: trees.KeyPath = ()) -> None:
            is_member = not path or adapter.is_parameter(tensor)
            key = id(tensor) if merge or is_member else path
            if key not in found:
                try:
                    kind = checked_kind(adapter, tensor, name)
                except InputError as refusal:
                    is_marked = adapter.is_marked(tensor)
                    opaque.append(OpaqueTensor(printable(name), position, is_marked, refusal))
                    return
                found[key] = Leaf(printable(name), position, tensor, kind, is_member)
            found[key] = replace(found[key], is_member=is_member or found[key].is_member)
            found[key].paths.extend([path] if path else [])

        positions = {key: k for k, key in enumerate([*range(len(args)), *kwargs])}
        for path, value in values:
            name = name_of(path)
            if adapter.is_tensor(value):
                add(name, positions[path[1]], value, path)
            for member, tensor in adapter.members(value).items():
                add(f"{name}.{member}", positions[path[1]], tensor)
        members = [
            (prefix + member, tensor)
            for prefix, value in within_reach(forward).items()
            for member, tensor in adapter.members(value).items()
        ]
        for position, (member, tensor) in enumerate(members, len(positions)):
            add(member, position, tensor)
        return cls(adapter, args, kwargs, list(found.values()), opaque)

    @property
    def values(self) -> list[Any]:
        return [value for _, value in trees.leaves((self.args, self.kwargs))]

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs`, with one of `tensors` in place of each leaf."""
        placed: dict[trees.KeyPath, Tensor] = {}
        for leaf, tensor in zip(self.leaves, tensors):
            tensor = tensor if leaf.is_member else self.adapter.as_class_of(tensor, leaf.tensor)
            placed |= dict.fromkeys(leaf.paths, tensor)
        args, kwargs = trees.replaced((self.args, self.kwargs), placed)
        return args, kwargs

    def chosen(self, wrt: Choice | Sequence[Choice] | None) -> list[int]:
        """The leaves that `wrt` names. By default, those marked for gradients, or else all."""
        floats = {k: leaf for k, leaf in enumerate(self.leaves) if leaf.kind.is_float}
        for tensor in self.opaque:
            if wrt is None:
                is_wanted = tensor.is_marked or not floats
            else:
                is_wanted = bool({tensor.name, tensor.position} & set(trees.spread(wrt)))
            if is_wanted:
                raise tensor.refusal
        if wrt is None:
            passed = [k for k, leaf in floats.items() if not leaf.is_member]
            marked = [k for k, leaf in floats.items() if self.adapter.is_marked(leaf.tensor)]
            return marked if set(marked) & set(passed) else sorted({*passed, *marked})
        chosen: set[int] = set()
        for choice in trees.spread(wrt):
            named = [k for k, leaf in floats.items() if leaf.is_chosen_by(choice)]
            name = choice if isinstance(choice, str) else f"input {choice}"
            problem = unknown("floating-point tensor", name, (x.name for x in floats.values()))
            require(named, f"wrt: {problem}")
            # A module's name stands for its trainable parameters, and not for its statistics.
            free = [k for k in named if not floats[k].is_member or self._is_marked(k)]
            chosen.update(free or named)
        return sorted(chosen)

    def moved_to(self, theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> "CallSignature":
        """The same call on another module, whose members are named as `ours` are."""
        odd = ", ".join(map(repr, sorted(theirs.keys() ^ ours.keys())))
        require(not odd, f"only one of forward and reference has the parameters or buffers {odd}")
        twins = {id(tensor): theirs[name] for name, tensor in ours.items()}
        moved = [replace(x, tensor=twins.get(id(x.tensor), x.tensor)) for x in self.leaves]
        return replace(self, leaves=moved)

    def flat(self, leaves: Sequence[Leaf]) -> "CallSignature":
        """That of a function which takes one list, of the tensors of these leaves."""
        listed = [replace(leaf, paths=[(0, 0, k)]) for k, leaf in enumerate(leaves)]
        return CallSignature(self.adapter, ([leaf.tensor for leaf in leaves],), {}, listed)

    def _is_marked(self, k: int) -> bool:
        return self.adapter.is_marked(self.leaves[k].tensor)


def name_of(path: trees.KeyPath) -> str:
    is_keyword, key, *inner = path
    return (str(key) if is_keyword else f"input {key}") + trees.subscripts(tuple(inner))


def owner(function: object) -> object:
    """The module behind `module.forward` or a `partial`; anything else stands for itself."""
    if isinstance(function, partial):
        return owner(function.func)
    return getattr(function, "__self__", function)


def within_reach(function: object) -> dict[str, object]:
    """What may be a module that `function` runs, as in `lambda x: model(x)`, by name prefix."""
    found = {"": owner(function)}
    if inspect.isfunction(found[""]):
        with suppress(ValueError):  # a variable that is not assigned yet
            named = inspect.getclosurevars(found[""])
            found |= {f"{k}.": v for k, v in {**named.globals, **named.nonlocals}.items()}
    return found


def checked_kind(adapter: Adapter, tensor: Tensor, name: str) -> TensorKind:
    with located(name):
        kind = adapter.kind(tensor)
    require(kind.dtype != "complex32", f"{name} is complex32; its parts need at least 32 bits")
    require("_e" not in kind.dtype, f"{name} is {kind.dtype}; floats need at least 16 bits")
    return kind


def _adapter_for(values: Sequence[object]) -> Adapter:
    # Whoever holds a framework's tensor has imported it.
    used = [
        package
        for package, (types, _, _) in _FRAMEWORKS.items()
        if (module := sys.modules.get(package))
        and any(isinstance(value, attrgetter(*types)(module)) for value in values)
    ]
    require(len(used) < 2, f"the inputs mix tensors of {' and '.join(used)}")
    if not used:
        return Adapter()
    _, file, name = _FRAMEWORKS[used[0]]
    adapter: Adapter = getattr(import_module(file, __package__), name)()
    return adapter
