"""A sample at other sizes. What is not given is found by trial, and the shape rule is the judge."""

import itertools
import math
import traceback
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from ....kernels.attributes import checked_attributes
from ....kernels.declaration import Composite, Operator
from ....kernels.devices import CPU
from ....kernels.errors import InputError, Problems, UserCodeError, located, require, unknown
from ....kernels.spec import Shape, Spec
from ....kernels.variable import Variable
from ...graph.infer import infer_op, legal_ids
from ...graph.network import Network
from ...runtime.memory import require_room
from ..sweep import refitted, resized
from .cases import Case, sample_cases

_MAX_TRIALS = 4000
_SMALL_SIZES = range(1, 65)


def requested_cases(
    declared: Operator | Composite, shapes: Mapping[str, Shape], attrs: Mapping[str, Any]
) -> list[Case]:
    """The samples, with these shapes and attributes. Those made for such attributes come alone."""
    cases = sample_cases(declared)
    if not shapes and not attrs:
        return cases
    with located(declared.type):
        checked_attributes(declared.attributes, {**cases[0].attrs, **attrs})
        known = dict.fromkeys(name for case in cases for name in _positions(case))
        for name in shapes:
            require(name in known, f"--shape: {unknown('input', name, known)}")
        cases = [case for case in cases if shapes.keys() <= _positions(case).keys()]
        require(cases, f"--shape: no sample has all of {', '.join(shapes)}")
    cases.sort(key=lambda case: _distance(case, attrs))
    problems = Problems()
    for _, closest in itertools.groupby(cases, lambda case: _distance(case, attrs)):
        fitted = []
        for case in closest:
            given = {_positions(case)[name]: shape for name, shape in shapes.items()}
            with problems.at():
                fitted.append(fit(replace(case, attrs={**case.attrs, **attrs}), given, attrs))
        if fitted:
            return fitted
    raise InputError(problems.found[0])


def fit(
    case: Case,
    given: Mapping[int, Shape],
    fixed_attrs: Collection[str] = (),
    guess: Sequence[Shape] | None = None,
    max_elements: float = math.inf,
) -> Case:
    """`case` with the `given` shapes at their positions, and all else made to suit them.

    The search starts from `guess`, or else from equal sizes staying equal. It makes one change at
    a time, and builds on a change only if the shape rule then refuses at a new place.
    """
    shapes = list(guess or resized(case.shapes, _changed_sizes(case.shapes, given)))
    start = _Candidate(tuple(given.get(k, shape) for k, shape in enumerate(shapes)), case.attrs)
    queue, networks = deque([iter([start])]), dict[str, Network]()
    refusals: dict[object, str] = {}
    for trial in itertools.islice(_drained(queue), _MAX_TRIALS):
        try:
            specs, legal = _accepted(case, trial, networks)
        except (InputError, UserCodeError) as error:
            if (place := _raised_at(error)) not in refusals:
                refusals[place] = str(error)
                queue.append(_changes(case, trial, given, fixed_attrs))
            continue
        require(sum(spec.size for spec in specs.values()) <= max_elements, "it is too large")
        require_room(sum(spec.nbytes for spec in specs.values()), specs, CPU)
        filled = [
            _filled(v, specs[name], legal.get(name)) for name, v in zip(specs, case.variables)
        ]
        return replace(case.with_variables(filled), attrs=trial.attrs)
    raise InputError(next(iter(refusals.values())))


@dataclass(frozen=True)
class _Candidate:
    shapes: tuple[Shape, ...]
    attrs: Mapping[str, Any]


class _OpRefusal(InputError):
    """By the op at `position`, which tells the parts of a composite apart."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def _raised_at(error: Exception) -> object:
    """Which of the conditions in the shape rules was not met."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    position = error.position if isinstance(error, _OpRefusal) else None
    return position, *((frame.f_code, line) for frame, line in frames)


def _accepted(
    case: Case, trial: _Candidate, networks: dict[str, Network]
) -> tuple[dict[str, Spec], dict[str, range]]:
    """Every spec, inputs first, and the legal ids. `networks` keeps one for each set of attrs."""
    bare = [
        Variable(shape, dtype=old.dtype, offsets=_stretched(old.offsets, shape))
        for old, shape in zip(case.variables, trial.shapes)
    ]
    if (key := repr(trial.attrs)) not in networks:
        networks[key] = replace(case.with_variables(bare), attrs=trial.attrs).network()
    ops = list(networks[key].net.leaves())
    inputs = {
        name: Spec(shape, np.dtype(variable.dtype), variable.offsets)
        for name, shape, variable in zip(networks[key].variables, trial.shapes, bare)
    }
    specs = dict(inputs)
    for position, op in enumerate(ops):
        try:
            specs |= infer_op(op, specs)
        except InputError as error:
            raise _OpRefusal(position, f"{op}: {error}") from error
    legal = dict(pair for op in ops for pair in legal_ids(op, specs))
    for name, ids in legal.items():
        require(ids or not specs[name].size, f"there is nothing for {name} to point at")
    return specs, legal


def _filled(old: Variable, spec: Spec, legal: range | None) -> Variable:
    """`old` in a new shape. A range marks a domain, so it stays unless it is one of ids."""
    new = msgspec.structs.replace(old, shape=spec.shape, offsets=spec.offsets)
    if old.value is not None:
        value = refitted(old.value, spec.shape)
        if legal:
            value = legal.start + (value - legal.start) % (legal.stop - legal.start)
        return msgspec.structs.replace(new, value=value)
    if legal and old.range:
        return msgspec.structs.replace(new, range=(legal.start, legal.stop))
    return new


def _stretched(offsets: tuple[int, ...] | None, shape: Shape) -> tuple[int, ...] | None:
    if offsets is None or not shape:
        return None
    return (*(start * shape[0] // max(offsets[-1], 1) for start in offsets[:-1]), shape[0])


def _positions(case: Case) -> dict[str, int]:
    """Where each name that --shape may use is among the variables. X also means X0."""
    variadic = {slot.name for slot in case.declared.inputs if slot.variadic}
    positions, start = {}, 0
    for slot, entries in case.slots.items():
        positions[slot] = start
        if slot in variadic:
            positions |= {f"{slot}{index}": start + index for index in range(len(entries))}
        start += len(entries)
    return positions


def _distance(case: Case, attrs: Mapping[str, Any]) -> int:
    """How many of the attributes asked for the sample was not made for."""
    own = {name: attribute.default for name, attribute in case.declared.attributes.items()}
    own |= case.attrs
    return sum(
        (list(own[name]) if isinstance(own[name], tuple) else own[name]) != value
        for name, value in attrs.items()
    )


def _changed_sizes(old: Sequence[Shape], given: Mapping[int, Shape]) -> dict[int, int]:
    pairs = (zip(old[k][::-1], new[::-1]) for k, new in given.items() if len(new) == len(old[k]))
    return {before: after for before, after in itertools.chain(*pairs) if before > 1}


def _drained(queue: deque[Iterator[_Candidate]]) -> Iterator[_Candidate]:
    while queue:
        yield from queue.popleft()


def _changes(
    case: Case, trial: _Candidate, given: Mapping[int, Shape], fixed_attrs: Collection[str]
) -> Iterator[_Candidate]:
    """The trials one change away, the likeliest first."""
    free = [k for k in range(len(trial.shapes)) if k not in given]
    runs = [run for shape in given.values() for run in _runs(shape)]
    sizes = _likely_sizes(case, trial, given)

    def changed(new: Mapping[int, Shape]) -> _Candidate:
        return replace(trial, shapes=tuple(new.get(k, old) for k, old in enumerate(trial.shapes)))

    alike = [[k for k in free if trial.shapes[k] == trial.shapes[first]] for first in free]
    for same_rank, group in itertools.product((True, False), dict.fromkeys(map(tuple, alike))):
        for shape in dict.fromkeys(runs):
            if (len(shape) == len(trial.shapes[group[0]])) == same_rank:
                yield changed(dict.fromkeys(group, shape))
        for old, size in itertools.product(trial.shapes[group[0]] if same_rank else (), sizes):
            yield changed({k: resized([trial.shapes[k]], {old: size})[0] for k in free})
    for k, size in itertools.product(free, sizes):
        shape = trial.shapes[k]
        yield from (changed({k: (*shape[:a], size, *shape[a + 1 :])}) for a in range(len(shape)))
    for name, value in trial.attrs.items():
        if name not in fixed_attrs:
            for other in _other_values(value, sizes):
                yield replace(trial, attrs={**trial.attrs, name: other})


def _runs(shape: Shape) -> Iterator[Shape]:
    """Every stretch of neighbouring axes, the longest first."""
    for length in range(len(shape), 0, -1):
        yield from (shape[start : start + length] for start in range(len(shape) - length + 1))


def _likely_sizes(case: Case, trial: _Candidate, given: Mapping[int, Shape]) -> list[int]:
    """Given sizes and their products, what they imply by the sample's ratios, then small ones."""
    settings = [abs(n) for value in trial.attrs.values() for n in _whole_numbers(value) if n]
    products = [math.prod(run) for shape in given.values() for run in _runs(shape)]
    sizes = [*products, *(size // n for size in products for n in settings if size % n == 0)]
    others = {size for k, shape in enumerate(case.shapes) if k not in given for size in shape}
    for k, shape in given.items():
        if len(shape) == len(case.shapes[k]):
            changes = zip(map(math.prod, _runs(case.shapes[k])), map(math.prod, _runs(shape)))
            for (old, new), other in itertools.product(changes, sorted(others)):
                sizes += (other + slope * (new - old) for slope in (other // (old or 1), 1))
                sizes.append(other * new // (old or 1))
    sizes += (n + offset for n in settings for offset in (0, -1, 1))
    sizes += (size * n for size in products for n in settings)
    return [size for size in dict.fromkeys([*sizes, *_SMALL_SIZES]) if size > 0]


def _whole_numbers(value: Any) -> list[int]:
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry for entry in entries if type(entry) is int]


def _other_values(value: Any, sizes: Sequence[int]) -> Iterator[Any]:
    """Whole numbers may be sizes, alone or in a list, where they may have to add up to one."""
    if type(value) is int:
        yield from sizes
    elif isinstance(value, list | tuple) and all(type(entry) is int for entry in value):
        for size, index in itertools.product(sizes, reversed(range(len(value)))):
            for entry in (size - sum(value) + value[index], size):
                yield [*value[:index], entry, *value[index + 1 :]]
