"""More cases than the samples: drawn shapes, attributes and values, with failures made small."""

import itertools
import typing
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np

from ....kernels.errors import InputError
from ....kernels.spec import Spec
from ....kernels.variable import Variable, name_seed
from ..findings import Check
from ..sweep import STRESSES, drawn_shapes, smaller_shapes, swept
from .cases import Case, check_case
from .fitting import fit
from .operator import Plan

_ATTEMPTS = 10
_MAX_ELEMENTS = 1 << 19
"""In all of a drawn case's inputs and outputs: enough to reach the fast kernels."""


@dataclass(frozen=True)
class _DrawnCase:
    case: Case
    plan: Plan
    notes: tuple[str, ...] = ()

    def checks(self) -> list[Check]:
        checks = check_case(self.case, self.plan)
        return [replace(check, notes=check.notes + self.notes) for check in checks]


def check_drawn(
    samples: Sequence[Case], count: int, plan: Plan, fixed_attrs: Collection[str] = ()
) -> Iterator[list[Check]]:
    """The checks of `count` drawn cases. The first failure is shrunk, and ends the sweep."""

    def smaller(trial: _DrawnCase, checks: list[Check]) -> Iterator[_DrawnCase]:
        case, plan = trial.case, trial.plan
        if any(check.failed and check.fast for check in checks):  # auto would leave it when small
            plan = replace(plan, settings=replace(plan.settings, kernels="fast"))
        shapes = ", ".join(str(list(shape)) for shape in case.shapes)
        for small in _smaller_cases(case, fixed_attrs):
            yield _DrawnCase(small, plan, trial.notes or (f"shrunk from {shapes}",))

    cases = drawn_cases(samples, count, plan.settings.seed, fixed_attrs)
    trials = (_DrawnCase(case, plan) for case in cases)
    for _, checks in swept(trials, _DrawnCase.checks, _any_failed, smaller):
        yield checks


def drawn_cases(
    samples: Sequence[Case], count: int, seed: int, fixed_attrs: Collection[str] = ()
) -> Iterator[Case]:
    """`count` cases, made from the samples in turn."""
    for number, sample in zip(range(1, count + 1), itertools.cycle(samples)):
        rng = np.random.default_rng([seed, name_seed(sample.declared.type), number])
        case = _reshaped(sample, rng, fixed_attrs)
        stress = str(rng.choice(list(STRESSES)))
        variables = [_with_values(variable, stress, rng) for variable in case.variables]
        yield replace(case.with_variables(variables), name=f"draw {number}, {stress}")


def _any_failed(checks: list[Check]) -> bool:
    return any(check.failed for check in checks)


def _smaller_cases(case: Case, fixed_attrs: Collection[str]) -> Iterator[Case]:
    for shapes in smaller_shapes(case.shapes):
        with suppress(InputError):
            fitted = fit(case, {0: shapes[0]}, fixed_attrs, shapes)
            if _size(fitted) < _size(case):
                yield fitted


def _size(case: Case) -> int:
    return sum(int(np.prod(shape)) for shape in case.shapes)


def _reshaped(sample: Case, rng: np.random.Generator, fixed_attrs: Collection[str]) -> Case:
    """The sample with other sizes and attributes that the operator accepts, or else as it is."""
    for _ in range(_ATTEMPTS):
        attrs = dict(sample.attrs)
        for name, attribute in sample.declared.attributes.items():
            if name not in fixed_attrs and rng.random() < 0.4:
                attrs[name] = _varied(attrs.get(name, attribute.default), attribute.type, rng)
        shapes = drawn_shapes(sample.shapes, rng)
        with suppress(InputError):
            case = fit(
                replace(sample, attrs=attrs), {0: shapes[0]}, fixed_attrs, shapes, _MAX_ELEMENTS
            )
            return _resplit(case, rng)
    return sample


def _varied(value: Any, declared_type: Any, rng: np.random.Generator) -> Any:
    if typing.get_origin(declared_type) is Literal:
        choices = typing.get_args(declared_type)
        return choices[rng.integers(len(choices))]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + int(rng.integers(-2, 3))
    if isinstance(value, float):
        return value * float(rng.choice([0.5, 2]))
    if isinstance(value, list | tuple):
        return [_varied(entry, None, rng) if rng.random() < 0.5 else entry for entry in value]
    return value


def _resplit(case: Case, rng: np.random.Generator) -> Case:
    """New sequence lengths. Inputs that shared their offsets still do."""
    redrawn: dict[tuple[int, ...] | None, tuple[int, ...] | None] = {}
    for offsets in dict.fromkeys(variable.offsets for variable in case.variables):
        cuts = offsets and sorted(rng.integers(offsets[-1] + 1, size=len(offsets) - 2).tolist())
        redrawn[offsets] = offsets and (0, *(cuts or ()), offsets[-1])
    return case.with_variables(
        [msgspec.structs.replace(v, offsets=redrawn[v.offsets]) for v in case.variables]
    )


def _with_values(variable: Variable, stress: str, rng: np.random.Generator) -> Variable:
    """Literal values, so that shrinking can crop them. Only unconstrained ones are stressed."""
    spec = Spec(
        tuple(size or 0 for size in variable.shape or ()),
        np.dtype(np.float64 if variable.is_float else np.int64),
    )
    values = variable.draw("", spec, int(rng.integers(2**31)))
    if variable.range is None and variable.value is None and variable.fill is None:
        values = np.asarray(STRESSES[stress](values, rng))
    return msgspec.structs.replace(variable, value=values, range=None, fill=None)
