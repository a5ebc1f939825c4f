"""Matches what is fed to a network's variables, and settles the sizes left open."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...kernels.arrays import Array
from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, Problems, located, require, unknown
from ...kernels.spec import Shape, Spec
from ...kernels.spelling import Vocabulary
from ...kernels.variable import Variable, cast, check_offsets
from ..graph.backward import RENAME, ZERO
from ..graph.network import Network

OFFSETS = "@OFFSETS"
DEFAULT_BATCH = 32
_DERIVED = re.compile(rf"({GRAD}({RENAME}\d+@\d+)?|{ZERO})?({OFFSETS})?$")


@dataclass(frozen=True)
class Fed:
    array: Array
    source: str = "feed"
    by_name: bool = False
    """The user typed this name, so it cannot be a stray member of an archive."""
    alias: str | None = None
    """The name that it has in a model, if its file has two for it, as Paddle's do."""


@dataclass
class Inputs:
    """A network's variables, with their specs settled but nothing drawn yet."""

    network: Network
    specs: dict[str, Spec] = field(default_factory=dict)
    fed: dict[str, Array] = field(default_factory=dict)

    def values(self, seed: int, without: Collection[str] = ()) -> dict[str, Array]:
        """Host arrays: what was fed, and the rest drawn."""
        values, problems = {k: v for k, v in self.fed.items() if k not in without}, Problems()
        for name, variable in self.network.variables.items():
            if name not in values and name not in without:
                with problems.at(f"{self.network.source}: variable {name!r}"):
                    values[name] = variable.draw(name, self.specs[name], seed)
        problems.raise_any()
        return values


def by_own_names(
    feed: Mapping[str, Fed], known: Collection[str], aliases: Mapping[str, str]
) -> dict[str, Fed]:
    """`feed` with each tensor under the `known` name that it stands for, if there is one."""
    named: dict[str, Fed] = {}
    given_as: dict[str, str] = {}
    for name, fed in feed.items():
        own = next((v for v in (name, aliases.get(name), fed.alias) if v and v in known), name)
        if (other := named.get(own)) and other.source == fed.source:
            is_same = np.array_equal(other.array, fed.array, equal_nan=True)
            problem = f"{given_as[own]!r} and {name!r} differ, but the net has them tied"
            require(is_same, f"{fed.source}: {problem}")
        named[own], given_as[own] = fed, name
    return named


def settle_inputs(
    network: Network,
    feed: Mapping[str, Fed],
    dtype: str | None = None,
    batch: int | None = None,
    shapes: Mapping[str, Shape] | None = None,
) -> Inputs:
    """`dtype` replaces every float type. `shapes`, then `batch`, settle what the feed does not."""
    inputs, problems = Inputs(network), Problems()
    shapes, variables = dict(shapes or {}), network.variables
    feed = by_own_names(feed, variables, network.aliases)
    for name, shape in shapes.items():
        with problems.at(f"{network.source}: --shape"):
            if name not in variables:
                raise InputError(unknown("variable", name, variables))
            _require_fit(name, shape, variables[name])
    offsets = {name: variable.offsets for name, variable in variables.items()}
    dtypes = {
        k: np.dtype(dtype or v.dtype if v.is_float else v.dtype) for k, v in variables.items()
    }
    for name, variable in variables.items():
        if fed := feed.get(name):
            with problems.at(fed.source):
                _require_fit(name, fed.array.shape, variable)
                shapes[name] = fed.array.shape
                with located(repr(name)):
                    inputs.fed[name] = cast(fed.array, dtypes[name])
        if (fed := feed.get(name + OFFSETS)) and name + OFFSETS in variables:
            with problems.at(fed.source):
                require_room_for_offsets([name] if variable.offsets else [], variables)
        elif fed:
            with problems.at(f"{fed.source}: {name + OFFSETS!r}"):
                offsets[name] = read_offsets(fed.array)
    problems.raise_any()

    open_sizes = _open_sizes(variables, shapes, offsets)
    for name, variable in variables.items():
        sizes = dict(open_sizes)
        if starts := offsets[name]:
            sizes[0] = starts[-1]
        shape = shapes.get(name) or tuple(
            sizes.get(axis, batch or network.batch or DEFAULT_BATCH) if size is None else size
            for axis, size in enumerate(variable.shape or ())
        )
        if starts is not None:
            fed = feed.get(name + OFFSETS) or feed.get(name)
            with problems.at(f"{fed.source if fed else network.source}: {name + OFFSETS!r}"):
                check_offsets(starts, shape)
        inputs.specs[name] = Spec(shape, dtypes[name], starts)
    problems.raise_any()
    return inputs


def read_offsets(array: Array) -> tuple[int, ...]:
    require(array.ndim == 1, f"must be a vector, not {list(array.shape)}")
    return tuple(cast(array, np.dtype("int64")).tolist())


def require_room_for_offsets(sequences: Iterable[str], taken: Collection[str]) -> None:
    """Offsets are found by their name, so that one cannot give way to a user's."""
    for name in sequences:
        problem = f"{name + OFFSETS!r} is a variable, and the name of the offsets of {name!r} too"
        require(name + OFFSETS not in taken, problem)


def unused_notes(
    network: Network, feed: Mapping[str, Fed], used: Collection[str] = ()
) -> list[str]:
    """Notes on fed tensors that nothing takes. One that looks like a slip is refused instead."""
    takes = [*network.variables, *used]
    feed = by_own_names(feed, set(takes), network.aliases)
    taken = {*takes, *(name + OFFSETS for name in network.variables)}
    unfed = [name for name in takes if name not in feed]
    unfed += (
        k + OFFSETS for k, v in network.variables.items() if v.offsets and k + OFFSETS not in feed
    )
    unused: dict[str, list[str]] = {}
    problems, known, missing = Problems(), Vocabulary(takes), Vocabulary(unfed)
    results = {*network.tensors, *network.net.outputs}
    for name, fed in feed.items():
        if name in taken:
            continue
        with problems.at(fed.source):
            if fed.by_name:
                raise InputError(known.unknown("variable", name))
            if fed.alias:
                _require_same_numbering(network, name, fed, unfed)
            # What an earlier run saved is no slip, however close its name.
            is_result = _DERIVED.sub("", name) in results or name in results
            if not is_result and (close := missing.nearest(name, cutoff=0.75)):
                raise InputError(f"the net has no variable {name!r}; did you mean {close!r}?")
            unused.setdefault(fed.source, []).append(repr(name))
    problems.raise_any()
    return [f"{source}: not used by the net: {listed(names)}" for source, names in unused.items()]


def _require_same_numbering(network: Network, name: str, fed: Fed, unfed: list[str]) -> None:
    """Paddle numbers layers as a process creates them, so two copies of a model differ in names."""
    for other in unfed:
        variable = network.variables.get(other)
        is_twin = re.sub(r"_\d+\.", ".", other) == re.sub(r"_\d+\.", ".", fed.alias or "")
        require(
            not (is_twin and variable and variable.shape == fed.array.shape),
            f"holds {name!r} as {fed.alias!r}, which the net lacks, and nothing for {other!r}; "
            "save the model and its weights from layers that were created in the same order",
        )


def _require_fit(name: str, shape: Shape, variable: Variable) -> None:
    declared = variable.shape or ()
    if len(shape) != len(declared) or any(d not in (None, n) for n, d in zip(shape, declared)):
        expected = str(list(declared)).replace("None", "null")
        raise InputError(f"{name!r} has shape {list(shape)}, but the net declares {expected}")


def _open_sizes(
    variables: Mapping[str, Variable],
    shapes: Mapping[str, Shape],
    offsets: Mapping[str, tuple[int, ...] | None],
) -> dict[int, int]:
    """For each axis, the size that a `null` there has in the variables that are settled."""
    sizes: dict[int, int] = {}
    for name, variable in variables.items():
        if starts := offsets[name]:
            sizes.setdefault(0, len(starts) - 1)  # a batch of sequences counts sequences, not rows
        for axis, (size, declared) in enumerate(zip(shapes.get(name, ()), variable.shape or ())):
            if declared is None:
                sizes.setdefault(axis, size)
    return sizes


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
